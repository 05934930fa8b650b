"""Define what a kind of model provides to the compression pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from taut.formats.matrix import Matrix
from taut.kernels.device import Device
from taut.recipes.allocator import WIDTHS, Widths
from taut.recipes.assignment import Assignment, Inventory
from taut.recipes.choice import Budget
from taut.recipes.recipe import Recipe
from taut.recipes.rewrites import Rewrite
from taut.report.reports import ModuleReport, Report


@dataclass(frozen=True)
class Fitted:
    """The packed matrices that an assignment gave."""

    assignment: Assignment
    matrices: Mapping[str, Matrix]
    folder: Path  # They are saved here, so that a killed run can resume.

    @property
    def other_bytes(self) -> int:
        """Return the size of what was fitted besides the matrices, which `folder_bytes` does not count."""
        return 0


_Fitted = TypeVar("_Fitted", bound=Fitted)


class Compressor(ABC, Generic[_Fitted]):
    """One model with its calibration data. `taut.recipes.pipeline` calls these methods, roughly in this order.

    `work` is always the run's workspace. Whatever is saved there is found again by a run that resumes.
    """

    name: str  # Errors call the model this.
    device: Device
    weight_count: int
    source_bytes: int  # The original weights take this many bytes.
    default_recipe: Recipe
    widths: Widths = WIDTHS  # A budget chooses among these.

    @abstractmethod
    def check_recipe(self, recipe: Recipe) -> None:
        """Raise an error if this model cannot take the recipe."""

    def warn_of_unused_calibration(self) -> None:
        """Warn if calibration data was given that a lossless recipe has no use for."""

    def warn_of_unused_effort(self, assignment: Assignment) -> None:
        """Warn if an effort was chosen that makes no difference to a recipe's methods."""

    @abstractmethod
    def check_budget(self, budget: Budget) -> None:
        """Raise an error if this model cannot take the budget."""

    @abstractmethod
    def inventory(self, rewrite: Rewrite | None = None) -> Inventory:
        """List the matrices that the model has after the rewrite."""

    @abstractmethod
    def check_weights(self, packed_bytes: int | None) -> int:
        """Raise an error if the weights cannot be quantized. Return roughly the bytes of disk that the run needs.

        `packed_bytes` estimates the result. It is None for a lossless recipe.
        """

    @abstractmethod
    def key(self) -> str:
        """Return a hash of everything that saved work depends on, other than the assignment."""

    def prepare(self, work: Path) -> None:
        """Make the other files that the folder will hold, so that a budget can count them."""

    @abstractmethod
    def folder_bytes(self, matrices: Mapping[str, Matrix], *, exact: bool = False) -> int:
        """Return an upper bound on a size budget's folder with these matrices. `exact` says that they are lossless."""

    def other_bytes(self, limit: int) -> int:
        """Return an upper bound on `Fitted.other_bytes` under a budget of `limit` bytes."""
        return 0

    @abstractmethod
    def probe_losses(self, work: Path) -> dict[str, float]:
        """Measure the loss that each matrix causes when it alone is quantized with the probe of `widths`."""

    def importances(self, work: Path) -> Mapping[str, np.ndarray]:
        """Return how much each row of a matrix matters beside its others, for those where that is measured."""
        return {}

    @abstractmethod
    def fit(self, assignment: Assignment, work: Path, suffix: str = "") -> _Fitted:
        """Fit the matrices, except those that are saved already. `suffix` is added to the name of the stage."""

    @abstractmethod
    def measure_kl(self, fitted: _Fitted, stage: str) -> float:
        """Return the KL divergence that the report would show."""

    @abstractmethod
    def write(self, fitted: _Fitted, folder: Path) -> dict[str, dict[str, Any]]:
        """Write the model's files, and return their entries for the manifest."""

    @abstractmethod
    def measure(self, fitted: _Fitted, folder: Path) -> Report | ModuleReport:
        """Run the written files and compare them with the original. The pipeline fills in the folder's size."""
