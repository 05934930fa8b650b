"""Define how a family of models is described. One description serves both the import and the export of GGUF files."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from taut.errors import OutputError
from taut.graph.attention import Angles, Attend, Heads, Rope
from taut.graph.plan import Plan
from taut.graph.steps import Embed, Normalize, Step
from taut.graph.values import Role
from taut.lm.models.config import Config
from taut.lm.models.gguf.metadata import Metadata

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class PlannedModel:
    """This holds a model's config and plan, with the steps that descriptions often ask for."""

    def __init__(self, name: str, config: Config, plan: Plan) -> None:
        self.name, self.config, self.plan = name, config, plan
        self.attention = [step for step in plan.steps if isinstance(step, Attend)]
        self.norms = [step for step in plan.steps if isinstance(step, Normalize)]
        self.layer_count = 1 + max(int(found[0]) for name in plan.linears() if (found := _NUMBER.search(name)))
        self._ropes = {step.outputs[0]: step.rope for step in plan.steps if isinstance(step, Angles)}

    @property
    def embed(self) -> Embed:
        return next(step for step in self.plan.steps if isinstance(step, Embed))

    @property
    def heads(self) -> Heads:
        return self.attention[0].heads

    def layers_with(self, role: Role) -> list[bool]:
        """Return for each layer whether it has a matrix of this role."""
        found = {linear.layer for linear in self.plan.linears().values() if linear.role == role}
        return [number in found for number in range(self.layer_count)]

    def rope_of(self, step: Attend) -> Rope | None:
        return self._ropes.get(step.inputs[-1])

    def refuse(self, feature: str) -> OutputError:
        """Return the error for an export that llama.cpp would run differently."""
        return OutputError(
            f"Cannot export {self.name} to GGUF: it has {feature}, which llama.cpp does not do for this "
            "architecture. Run it with taut, or export it with --to hf."
        )


@dataclass
class Written:
    """Settings write tensors, and keys without the architecture's name. A key's type follows from its value."""

    keys: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, np.ndarray] = field(default_factory=dict)


class Setting(ABC):
    """A setting is one aspect of a model, as a file's keys and as a config have it."""

    @abstractmethod
    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        """Add to the contents of config.json. The family's earlier settings are already in it."""

    @abstractmethod
    def write(self, model: PlannedModel, file: Written) -> None:
        """Add to the file, or raise `model.refuse` if llama.cpp would compute something else."""


# Given the number of rows or columns, an order returns the indices of those that the file has.
Order = Callable[[PlannedModel, int], np.ndarray]
Change = Callable[[PlannedModel, np.ndarray], np.ndarray]
Factors = Callable[[PlannedModel], float | np.ndarray]


@dataclass(frozen=True)
class Tensor:
    """This gives the name and form that a tensor of the checkpoint has in a file.

    A module's bias follows its weight. A file always has a matrix as [output][input], experts in one stack, and any
    offset of a norm added to its weights.
    """

    name: str
    rows: Order | None = None  # Several of these may each take some rows of one tensor.
    columns: Order | None = None
    # These convert values, after the rows are chosen. They apply only to tensors that are never compressed.
    to_file: Change | None = None
    from_file: Change | None = None
    shape: Callable[[PlannedModel, tuple[int, ...]], tuple[int, ...]] | None = None  # It reshapes such a tensor.
    bias: Literal["optional", "required", "refused"] = "optional"  # This says what llama.cpp accepts.
    # An export multiplies a matrix's rows and its bias by these. A file is read as a model that has no such factors.
    factors: Factors | None = None


Names = Mapping[str, str | Tensor | Sequence[Tensor]]


def _as_tensors(entry: str | Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [Tensor(entry)] if isinstance(entry, str) else [entry] if isinstance(entry, Tensor) else entry


def in_layers(names: Names, layers: str = "model.layers") -> dict[str, Sequence[Tensor]]:
    """Put each layer's prefix before both names. {expert} stands for an expert's number."""
    return {
        f"{layers}.{{layer}}.{own}": [replace(each, name=f"blk.{{layer}}.{each.name}") for each in _as_tensors(entry)]
        for own, entry in names.items()
    }


@dataclass(frozen=True)
class Family:
    """A family describes one of llama.cpp's architectures."""

    architecture: str
    # Gives transformers' class for each model_type that is exported as this. A file is read as the first.
    model_types: Mapping[str, str]
    settings: Sequence[Setting]
    tensors: Names  # The keys are the plan's names, of a module or of a whole tensor.
    steps: tuple[type[Step], ...] = ()  # llama.cpp also runs these, besides those of a plain decoder.
    ties_head: bool = True  # llama.cpp takes the embedding for a missing output head.
    other_names: tuple[str, ...] = ()  # A file with one of these architectures is read in the same way.
    mend: Callable[[Metadata], None] | None = None  # It edits a file of another converter into llama.cpp's form.
    pre_tokenizer: str | None = None  # This is taken for a file that names none.
    any_pre_tokenizer: bool = False  # An export also takes it, with a warning, for a tokenizer that matches none.
    # Families may share an architecture or a model_type. One whose condition holds is chosen before one without any.
    fits_file: Callable[[Metadata], bool] | None = None
    fits_model: Callable[[PlannedModel], bool] | None = None

    def find(self, name: str) -> list[Tensor]:
        """Return the file's tensors, under their full names, that hold a tensor of the plan."""
        marks, numbers = iter(("{layer}", "{expert}")), _NUMBER.findall(name)
        general = _NUMBER.sub(lambda number: next(marks, number[0]), name)
        module, _, part = general.rpartition(".")
        key, suffix = (
            (general, "") if general in self.tensors or part not in ("weight", "bias") else (module, f".{part}")
        )
        found = _as_tensors(self.tensors.get(key, ()))
        return [replace(each, name=each.name.format(layer=numbers[0] if numbers else "") + suffix) for each in found]
