"""Define the steps of attention: RoPE's angles, a product for each head, and causal attention itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from taut.errors import ModelError
from taut.graph.steps import Properties, Step
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.kernels.program import Record, floats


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
class Heads:
    """In latent attention there is one KV head. Its value, the latent, is also the part of its key without RoPE."""

    queries: int
    kv: int
    size: int  # With a latent, this is the size of the rest of the key.
    latent: int = 0

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def sizes(self) -> tuple[int, int]:
        """Return the sizes of a cached key and of a cached value."""
        return self.size, self.value_size


@dataclass(frozen=True)
class ProjectHeads(Step):
    """This step multiplies each head of its input by its own matrix, which may read only the first columns."""

    name: str
    linears: tuple[Linear, ...]

    properties = Properties("product")

    def record(self, weights: Weights) -> Record:
        return Record("project")

    @property
    def matrices(self) -> tuple[Linear, ...]:
        return self.linears

    def heads(self) -> Iterator[tuple[Linear, slice, slice]]:
        """Yield each head's matrix, the columns of the input that it reads, and those of the output that it writes."""
        stride = self.inputs[0].width // len(self.linears)
        for head, linear in enumerate(self.linears):
            read, written = head * stride, head * linear.outputs
            yield linear, slice(read, read + linear.inputs), slice(written, written + linear.outputs)


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by 1 + beta * log(1 + floor((position + offset) / period))."""

    beta: float
    period: int
    offset: int = 0

    def factors(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(1 + self.beta * np.log1p((positions + self.offset) // self.period), np.float32)


@dataclass(frozen=True)
class Attend(Step):
    """This step is causal attention.

    Its inputs are the queries, keys and values, then the queries for the latent if it has one, and then the angles if
    it uses RoPE.
    """

    heads: Heads
    head_stride: int
    window: int | None
    scale: float
    cap: float | None = None  # Scores become cap * tanh(score / cap).
    sinks: str | None = None  # This tensor has a logit for each query head, which joins the softmax's denominator.
    chunk: int | None = None  # A query sees only the keys of its own chunk of positions.
    query_growth: QueryGrowth | None = None
    # The keys and values are those of this earlier step. Where both steps run, this one reads the other's pages.
    shared: "Attend | None" = field(default=None, repr=False)

    properties = Properties("own", has_state=True)

    def record(self, weights: Weights) -> Record:
        numbers = {"heads": self.heads.queries, "kv_heads": self.heads.kv, "head_stride": self.head_stride}
        numbers |= {"window": self.window or 0, "chunk": self.chunk or 0}
        growth = self.query_growth or QueryGrowth(0.0, 1)
        scoring = {"scale": self.scale, "cap": self.cap or 0.0}
        scoring |= {"growth_beta": growth.beta, "growth_period": growth.period, "growth_offset": growth.offset}
        sinks = {"sinks": floats(weights.vector(self.sinks, self.heads.queries))} if self.sinks else {}
        return Record("attend", numbers | scoring, sinks)

    def __post_init__(self) -> None:
        kept = [
            (step.heads.kv, step.heads.size, step.window, step.chunk, step.angles)
            for step in (self, self.shared or self)
        ]
        if kept[0] != kept[1]:
            raise ModelError(
                "A layer shares the keys and values of one with other heads, another window or another RoPE. "
                "Check the layer types in config.json."
            )

    @property
    def needs_all_rows(self) -> bool:
        """Attention over another layer's pages stores nothing, so no later token needs its rows."""
        return not self.shared

    @property
    def angles(self) -> Value | None:
        return self.inputs[-1] if len(self.inputs) > 3 + bool(self.heads.latent) else None

    @property
    def is_local(self) -> bool:
        """Say whether a query sees only recent keys."""
        return bool(self.window or self.chunk)

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        return {self.sinks: (self.heads.queries,)} if self.sinks else {}

    def first_visible(self, positions: np.ndarray) -> np.ndarray:
        """Return the position of the oldest key that a query at each of these positions sees."""
        first = np.maximum(positions - self.window + 1, 0) if self.window else np.zeros_like(positions)
        return np.maximum(first, positions - positions % self.chunk) if self.chunk else first

    def visibility(self, tokens: int) -> np.ndarray:
        """Return which keys each query of a whole text sees, as [query][key]."""
        positions = np.arange(tokens)
        return np.asarray((positions <= positions[:, None]) & (positions >= self.first_visible(positions)[:, None]))
