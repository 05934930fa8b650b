"""Define `Method`, which compresses one matrix, and `Site`, which is all that a method knows of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from taut.fit.statistics import column_energy, row_factors, second_moment
from taut.formats.matrix import Matrix
from taut.interrupts import interruptible
from taut.kernels.device import Device

TOKEN_CAP = 3.0
_FEW_TOKENS_DAMPING = 0.7
_Shared = TypeVar("_Shared")


@dataclass(eq=False)
class Site:
    """One activation of a model: the matrices that multiply it, and a row of its values for each calibration token."""

    name: str
    readers: Sequence[np.ndarray]
    inputs: np.ndarray | None
    device: Device
    looked_up: bool = False  # The matrix is also used as an embedding.
    sections: int = 1  # The matrix is a stack of this many, one above the other.
    # If they were measured, each reader has the loss that a squared error of one in each of its rows would cause.
    importances: Sequence[np.ndarray | None] = ()
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def share(self, key: Hashable, make: Callable[[], _Shared]) -> _Shared:
        """Return `make()`, computed once for all the matrices of this site."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]

    def importance_of(self, weights: np.ndarray) -> np.ndarray | None:
        return next(
            (own for reader, own in zip(self.readers, self.importances, strict=False) if reader is weights), None
        )

    @cached_property
    def weight_energy(self) -> np.ndarray:
        return np.asarray(np.sum([column_energy(weights) for weights in self.readers], axis=0))

    @cached_property
    def moment(self) -> np.ndarray:
        """Return GPTQ's Hessian, the second moment X^T X, up to a factor. Without calibration it is the identity."""
        if self.inputs is None:
            return np.eye(self.readers[0].shape[1], dtype=np.float32)
        return second_moment(self.inputs, row_factors(self.inputs, TOKEN_CAP), self.device)

    @cached_property
    def input_sizes(self) -> np.ndarray:
        """Return each channel's RMS, relative to the median one. It is never zero."""
        energy = self.moment.diagonal().astype(np.float64)
        return np.asarray(np.sqrt(energy / (np.median(energy) or energy.mean() or 1.0) + 1e-8), np.float32)

    def damping(self, least: float, columns: int) -> float:
        """Return the damping. It grows with the channels for each token, since GPTQ would fit the Hessian's noise."""
        return least if self.inputs is None else least + min(1, _FEW_TOKENS_DAMPING * columns / len(self.inputs))


@dataclass(frozen=True)
class Method(ABC):
    """A way to compress a matrix.

    Its fields are its settings, which a recipe file may change. The constructor raises ValueError on bad ones. The
    names of a method and of its fields are hashed into the keys of saved work, so a run cannot resume across a
    renaming.
    """

    def __init_subclass__(cls) -> None:
        """Make `fit` interruptible by Ctrl-C, since a large matrix takes minutes."""
        if "fit" in vars(cls):
            cls.fit = interruptible(cls.fit)  # type: ignore[method-assign]

    @abstractmethod
    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        """Compress `weights`, which are [output][input], in the type that their checkpoint holds."""

    @property
    def needs_inputs(self) -> bool:
        return False

    @property
    def needs_importance(self) -> bool:
        """Return whether the method gains from knowing how much each row matters, which takes a backward pass."""
        return False

    @property
    def only_rounds(self) -> bool:
        """Return whether the method is GPTQ on some grid, which takes any weights and any weighting of the tokens."""
        return False

    @property
    def allows_look_up(self) -> bool:
        """Return whether a single row of the result can be read, as an embedding needs."""
        return False

    @property
    def is_exact(self) -> bool:
        return False

    @property
    def rough_bits(self) -> float:
        """Estimate the bits of each stored weight, for checking the free space beforehand."""
        return float(getattr(self, "bits", 11))

    def for_inputs(self, inputs: int) -> "Method":
        """Return the method for rows of this length: this one, or a fallback if its blocks do not fit."""
        return self

    def require(self, setting: str, allowed: Sequence[object]) -> None:
        if getattr(self, setting) not in allowed:
            shown = allowed if len(allowed) <= 8 else [*allowed[:3], "...", allowed[-1]]
            raise ValueError(f"{setting} is {getattr(self, setting)!r}; expected one of {', '.join(map(str, shown))}")

    def require_between(self, setting: str, least: float, most: float) -> None:
        if not least <= getattr(self, setting) <= most:
            raise ValueError(f"{setting} is {getattr(self, setting)!r}; expected a number from {least} to {most}")


class Quantizer(Method):
    """A method that only rounds the weights: by GPTQ if its setting `calibrated` is true, and plainly otherwise."""

    calibrated: bool

    @property
    def needs_inputs(self) -> bool:
        return self.calibrated

    @property
    def only_rounds(self) -> bool:
        return self.calibrated

    @property
    def allows_look_up(self) -> bool:
        return True
