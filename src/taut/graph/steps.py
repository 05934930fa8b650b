"""Define the steps of a plan. Each declares its properties and the weights that it reads, and builds its record."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from taut.errors import ModelError
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.kernels.program import Record

Function = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh"]


@dataclass(frozen=True)
class Properties:
    """Lowering decides from these alone where a step runs, and on which rows.

    Consecutive steps of the "row" phase are fused, so that one row passes through all of them while it is in L1. A
    "product" reads its input in the row phase before it, and then multiplies all rows. Any other step has a phase of
    its "own", and finds its inputs whole.
    """

    phase: Literal["row", "product", "own"]
    reads_tokens: bool = False  # It reads the batch's token ids or positions.
    has_state: bool = False  # A row depends on earlier tokens, which a cache remembers for each sequence.
    in_place: bool = False  # Its output may overwrite an input.

    @property
    def needs_all_rows(self) -> bool:
        """Say whether the step must also run on rows whose output nobody wants."""
        return self.reads_tokens or self.has_state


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
class Rope:
    """These are the frequencies of a rotary position embedding."""

    frequencies: tuple[float, ...]
    factor: float = 1.0  # It multiplies both the cosine and the sine.
    # LongRoPE changes every position's angles once the sequence is longer than `long_after`.
    long_frequencies: tuple[float, ...] | None = None
    long_after: int | None = None
    # An export needs the base of the unscaled frequencies, and the factor and trained length of a YaRN with defaults.
    base: float = field(default=0.0, compare=False)
    yarn: tuple[float, int] | None = field(default=None, compare=False)
    context: int = field(default=0, compare=False)  # It is meant for at most this many positions.
    is_dynamic: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Angles(Step):
    """This step computes the RoPE cosines, then the sines, of each row's position."""

    rope: Rope

    properties = Properties("row", reads_tokens=True)

    def record(self, weights: Weights) -> Record:
        rope = self.rope
        usual, long = np.array([rope.frequencies, rope.long_frequencies or rope.frequencies], np.float32)
        return Record("angles", {"factor": rope.factor}, {"frequencies": usual, "long_frequencies": long})


@dataclass(frozen=True)
class Normalize(Step):
    """This step is a layer norm with a bias if it is `centered`, and an RMS norm otherwise."""

    name: str
    size: int  # Each run of this many columns is normalized on its own.
    epsilon: float
    centered: bool
    weight_offset: float
    factor: float = 1.0

    properties = Properties("row")

    def gain(self, weights: Weights) -> np.ndarray:
        """Return the vector that multiplies the normalized row."""
        gain = weights.vector(f"{self.name}.weight", self.size) + np.float32(self.weight_offset)
        return np.asarray(gain * np.float32(self.factor))

    def record(self, weights: Weights) -> Record:
        arrays = {"weight": self.gain(weights)}
        if self.centered:
            arrays["bias"] = weights.vector(f"{self.name}.bias", self.size)
        return Record("normalize", {"size": self.size, "centered": int(self.centered), "epsilon": self.epsilon}, arrays)

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        return {f"{self.name}.{part}": (self.size,) for part in ("weight", "bias")[: 1 + self.centered]}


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
class Activate(Step):
    """This step applies a function to its first input, and multiplies by the second input if there is one."""

    function: Function
    limit: float  # The function "tanh" is limit * tanh(x / limit).

    properties = Properties("row")

    def record(self, weights: Weights) -> Record:
        return Record("activate", {"limit": self.limit}, names={"function": self.function})


@dataclass(frozen=True)
class Add(Step):
    factor: float = 1.0  # It multiplies the right input.

    properties = Properties("row", in_place=True)

    def record(self, weights: Weights) -> Record:
        return add_record(self.factor)


def add_record(factor: float = 1.0) -> Record:
    return Record("add", {"factor": factor})


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    size: int


@dataclass(frozen=True)
class Attend(Step):
    """This step is causal attention. Its inputs are the queries, keys and values, and the angles if it uses RoPE."""

    heads: Heads
    head_stride: int
    window: int | None
    scale: float

    properties = Properties("own", has_state=True)

    def record(self, weights: Weights) -> Record:
        numbers = {"heads": self.heads.queries, "kv_heads": self.heads.kv, "head_stride": self.head_stride}
        return Record("attend", numbers | {"window": self.window or 0, "scale": self.scale})
