"""Define the steps of a plan. Each declares its properties and the weights that it reads, and builds its record."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from taut.errors import ModelError
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.kernels.program import Record

Function = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity", "tanh"]


@dataclass(frozen=True)
class Properties:
    """Lowering decides from these where a step runs.

    Consecutive steps of the "row" phase are fused, so that one row passes through all of them while it is in L1. A
    "product" reads its input in the row phase before it, and then multiplies all rows. Any other step has a phase of
    its "own", and finds its inputs whole.
    """

    phase: Literal["row", "product", "own"]
    reads_tokens: bool = False  # It reads the batch's token ids or positions.
    has_state: bool = False  # A row depends on earlier tokens, which a cache remembers for each sequence.
    in_place: bool = False  # Its output may overwrite an input.


@dataclass(frozen=True)
class Step(ABC):
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    properties: ClassVar[Properties]

    def __init_subclass__(cls) -> None:
        if "properties" not in vars(cls):
            raise TypeError(f"The step {cls.__name__} must declare its properties.")

    @abstractmethod
    def record(self, weights: Weights) -> Record:
        """Return the step's record. Lowering adds its views and matrices, and a cache adds the shape of its state."""

    @property
    def needs_all_rows(self) -> bool:
        """Say whether the step must also run on rows whose output nobody wants."""
        return self.properties.reads_tokens or self.properties.has_state

    @property
    def matrices(self) -> tuple[Linear, ...]:
        """Return the matrices that the step reads and that may be compressed."""
        return ()

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        """Return the shape of each tensor that the step reads and that is never compressed, except matrix biases."""
        return {}


class UnknownStepError(ModelError):
    """Code that tells the kinds of step apart raises this, so that a new kind is never passed over in silence."""

    def __init__(self, step: Step, task: str) -> None:
        super().__init__(f"{task} does not know this model's step {type(step).__name__}. Use another recipe or format.")


@dataclass(frozen=True)
class Embed(Step):
    """This step looks up each token in a table, or each position if the table has that role."""

    table: Linear
    factor: float

    properties = Properties("row", reads_tokens=True)

    def record(self, weights: Weights) -> Record:
        return embed_record(self.factor, by_position=self.table.role == "position")

    @property
    def matrices(self) -> tuple[Linear, ...]:
        return (self.table,)


def embed_record(factor: float = 1.0, *, by_position: bool = False) -> Record:
    return Record("embed", {"by_position": int(by_position), "factor": factor})


@dataclass(frozen=True)
class Normalize(Step):
    """This step is a layer norm with a bias if it is `centered`, and an RMS norm otherwise."""

    name: str  # An RMS norm without a name has no weights.
    size: int  # Each run of this many columns is normalized on its own.
    epsilon: float
    centered: bool
    weight_offset: float
    factor: float = 1.0
    separate: bool = False  # Each run has weights of its own.

    properties = Properties("row")

    @property
    def weight_size(self) -> int:
        return self.inputs[0].width if self.separate else self.size

    def gain(self, weights: Weights) -> np.ndarray:
        """Return the vector that multiplies the normalized row."""
        if not self.name:
            return np.full(self.size, self.factor, np.float32)
        gain = weights.vector(f"{self.name}.weight", self.weight_size) + np.float32(self.weight_offset)
        return np.asarray(gain * np.float32(self.factor))

    def record(self, weights: Weights) -> Record:
        arrays = {"weight": self.gain(weights)}
        if self.centered:
            arrays["bias"] = weights.vector(f"{self.name}.bias", self.weight_size)
        return Record("normalize", {"size": self.size, "centered": int(self.centered), "epsilon": self.epsilon}, arrays)

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        parts = ("weight", "bias")[: 1 + self.centered] if self.name else ()
        return {f"{self.name}.{part}": (self.weight_size,) for part in parts}


@dataclass(frozen=True)
class Project(Step):
    """This step multiplies one input by several matrices, and has an output for each."""

    linears: tuple[Linear, ...]

    properties = Properties("product")

    def record(self, weights: Weights) -> Record:
        return Record("project")

    @property
    def matrices(self) -> tuple[Linear, ...]:
        return self.linears


@dataclass(frozen=True)
class PlainProject(Step):
    """This step is a Project whose matrices are never compressed, because they are tiny and steer much else."""

    linears: tuple[Linear, ...]

    properties = Properties("product")

    def record(self, weights: Weights) -> Record:
        return Record("project")

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        return {name: shape for linear in self.linears for name, shape in linear.tensors.items()}


@dataclass(frozen=True)
class Activate(Step):
    """This step applies a function to its first input, and multiplies by the second input if there is one."""

    function: Function
    limit: float  # The function "tanh" is limit * tanh(x / limit).

    properties = Properties("row")

    def record(self, weights: Weights) -> Record:
        return Record("activate", {"limit": self.limit}, names={"function": self.function})


@dataclass(frozen=True)
class ClampedSwiglu(Step):
    """This step is g * sigmoid(slope * g) * (u + 1), with g the gate clamped from above and u clamped on both sides."""

    limit: float
    slope: float

    properties = Properties("row")

    def record(self, weights: Weights) -> Record:
        return Record("clamped_swiglu", {"limit": self.limit, "slope": self.slope})


@dataclass(frozen=True)
class Gate(Step):
    """This step multiplies a row by the sigmoid of its second input, which is one number."""

    properties = Properties("row")

    def record(self, weights: Weights) -> Record:
        return Record("gate")


@dataclass(frozen=True)
class Scale(Step):
    """This step multiplies by a constant and by an optional tensor. Each is one number, or one for each column."""

    factor: float | tuple[float, ...]
    tensor: tuple[str, int] | None = None  # These are its name and its length.

    properties = Properties("row")

    def factors(self, weights: Weights) -> np.ndarray:
        factors = np.full(self.inputs[0].width, self.factor, np.float32)
        return factors * weights.vector(*self.tensor) if self.tensor else factors

    def record(self, weights: Weights) -> Record:
        return Record("scale", {}, {"factors": self.factors(weights)})

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        return {self.tensor[0]: (self.tensor[1],)} if self.tensor else {}


@dataclass(frozen=True)
class Gather(Step):
    """This step copies the listed columns of its input."""

    columns: tuple[int, ...] = field(repr=False)

    properties = Properties("row")

    def record(self, weights: Weights) -> Record:
        return Record("gather", {}, {"sources": _column_array(self.columns)})


@functools.lru_cache(16)
def _column_array(columns: tuple[int, ...]) -> np.ndarray:
    """Return one array for all the layers and experts that gather the same columns, so that it stays in cache."""
    return np.array(columns, np.int32)


@dataclass(frozen=True)
class Add(Step):
    factor: float = 1.0  # It multiplies the right input.

    properties = Properties("row", in_place=True)

    def record(self, weights: Weights) -> Record:
        return add_record(self.factor)


def add_record(factor: float = 1.0) -> Record:
    return Record("add", {"factor": factor})
