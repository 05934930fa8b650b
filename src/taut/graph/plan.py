"""A model as data: a list of coarse steps that name their weights and mention no device, format or batch size."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from taut.lm.models.rope import Rope

Role = Literal[
    "embedding",
    "position",
    "query",
    "key",
    "value",
    "qkv",
    "output",
    "gate",
    "up",
    "down",
    "skip",
    "head",
    "router",
    "other",
]
Function = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh"]


@dataclass(frozen=True)
class Value:
    """Some columns of a buffer that has a row for each token. One step writes a buffer, once."""

    buffer: int
    width: int
    offset: int = 0

    def columns(self, start: int, width: int) -> "Value":
        return replace(self, offset=self.offset + start, width=width)

    def split(self, *widths: int) -> list["Value"]:
        return [self.columns(sum(widths[:index]), width) for index, width in enumerate(widths)]


@dataclass(frozen=True)
class Stack:
    """A matrix's place in a tensor that holds one for each expert."""

    tensor: str
    count: int
    index: int


@dataclass(frozen=True)
class Linear:
    name: str  # The checkpoint's, without ".weight"; in a stack, followed by its index.
    role: Role
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # The checkpoint stores it as [input][output].
    sections: int = 1  # Equal parts of its outputs, each with a row for every channel of an MLP.
    stack: Stack | None = None

    @property
    def tensor(self) -> str:
        return self.stack.tensor if self.stack else f"{self.name}.weight"


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    size: int


@dataclass(frozen=True)
class Step:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True)
class Embed(Step):
    table: Linear
    factor: float


@dataclass(frozen=True)
class Angles(Step):
    rope: Rope


@dataclass(frozen=True)
class Normalize(Step):
    name: str
    size: int  # Each run of this many columns is normalized on its own.
    epsilon: float
    centered: bool  # A layer norm, with a bias; otherwise an RMS norm.
    weight_offset: float
    factor: float = 1.0


@dataclass(frozen=True)
class Project(Step):
    linears: tuple[Linear, ...]


@dataclass(frozen=True)
class Activate(Step):
    """function(first input), times the second input if there is one. "tanh" is limit * tanh(x / limit)."""

    function: Function
    limit: float


@dataclass(frozen=True)
class Add(Step):
    factor: float = 1.0  # Of the right side.


@dataclass(frozen=True)
class Attend(Step):
    """Inputs: queries, keys, values, and the angles if it rotates."""

    heads: Heads
    head_stride: int
    window: int | None
    scale: float


@dataclass(frozen=True)
class Experts(Step):
    """Each row goes through the `chosen` experts that the router scores highest, and their outputs are mixed by a
    softmax: over the chosen scores if `normalized`, else over all. The router is never compressed."""

    name: str
    router: Linear
    experts: tuple["Plan", ...]  # Each maps the rows of its first buffer.
    chosen: int
    normalized: bool


class Plan:
    """Built by calling its methods in the order of the forward pass; the last step gives the result."""

    def __init__(self, context: int = 0) -> None:
        self.context = context
        self.steps: list[Step] = []
        self.buffers: list[Value] = []
        self._angles: dict[Rope, Value] = {}

    @classmethod
    def mapping(cls, width: int, build: Callable[["Plan", Value], object]) -> "Plan":
        """A plan that reads no tokens, but rows of this width in its first buffer."""
        plan = cls()
        build(plan, plan._new(width))
        return plan

    def _new(self, width: int) -> Value:
        self.buffers.append(Value(len(self.buffers), width))
        return self.buffers[-1]

    def _emit(self, step: Step) -> Value:
        self.steps.append(step)
        return step.outputs[0]

    def embed(self, table: Linear, factor: float = 1.0) -> Value:
        """Looks up each token, or each position in a table with that role."""
        return self._emit(Embed((), (self._new(table.inputs),), table, factor))

    def rms_norm(
        self, x: Value, name: str, epsilon: float, *, size: int | None = None, offset: float = 0.0, factor: float = 1.0
    ) -> Value:
        output = self._new(x.width)
        return self._emit(Normalize((x,), (output,), name, size or x.width, epsilon, False, offset, factor))

    def layer_norm(self, x: Value, name: str, epsilon: float) -> Value:
        return self._emit(Normalize((x,), (self._new(x.width),), name, x.width, epsilon, True, 0.0))

    def project(self, x: Value, *linears: Linear) -> tuple[Value, ...]:
        self._emit(Project((x,), tuple(self._new(linear.outputs) for linear in linears), linears))
        return self.steps[-1].outputs

    def linear(self, x: Value, linear: Linear) -> Value:
        return self.project(x, linear)[0]

    def activate(self, function: Function, *inputs: Value, limit: float = 1.0) -> Value:
        return self._emit(Activate(inputs, (self._new(inputs[0].width),), function, limit))

    def add(self, left: Value, right: Value, factor: float = 1.0) -> Value:
        return self._emit(Add((left, right), (self._new(left.width),), factor))

    def mix(
        self, x: Value, name: str, router: Linear, experts: Sequence["Plan"], chosen: int, *, normalized: bool
    ) -> Value:
        return self._emit(Experts((x,), (self._new(x.width),), name, router, tuple(experts), chosen, normalized))

    def attend(
        self,
        qkv: Sequence[Value],
        heads: Heads,
        *,
        rope: Rope | None = None,
        window: int | None = None,
        scale: float | None = None,
        head_stride: int | None = None,
    ) -> Value:
        if rope and rope not in self._angles:
            self.context = max(self.context, rope.context)
            self._angles[rope] = self._emit(Angles((), (self._new(2 * len(rope.frequencies)),), rope))
        inputs = (*qkv, self._angles[rope]) if rope else tuple(qkv)
        output = self._new(heads.queries * heads.size)
        return self._emit(
            Attend(inputs, (output,), heads, head_stride or heads.size, window, scale or heads.size**-0.5)
        )

    @property
    def result(self) -> Value:
        return self.steps[-1].outputs[0]

    @property
    def context_note(self) -> str:
        """A sentence to add when a text exceeds the context, if the model's config promises a longer one."""
        if any(isinstance(step, Angles) and step.rope.is_dynamic for step in self.steps):
            return " Its config.json asks for dynamic RoPE scaling beyond that length, which taut does not apply."
        return ""

    @property
    def vocabulary(self) -> int:
        return self.result.width

    @property
    def mixtures(self) -> list[Experts]:
        return [step for step in self.steps if isinstance(step, Experts)]

    def all_steps(self) -> Iterator[Step]:
        """With those of the experts."""
        for step in self.steps:
            yield step
            for expert in step.experts if isinstance(step, Experts) else ():
                yield from expert.steps

    def linears(self) -> dict[str, Linear]:
        """Every matrix that may be compressed, once; a tied one has the role of its last use, the head."""
        found: dict[str, Linear] = {}
        for step in self.all_steps():
            used = step.linears if isinstance(step, Project) else [step.table] if isinstance(step, Embed) else []
            found |= {linear.name: linear for linear in used}
        return found

    def families(self) -> list[list[Linear]]:
        """The matrices that get one format: each on its own, except the same one of all the experts of a layer."""
        kin = [
            [*same]
            for step in self.mixtures
            for same in zip(*(e.linears().values() for e in step.experts), strict=True)
        ]
        homes = {linear.name: family for family in kin for linear in family}
        found = (homes.get(name, [linear]) for name, linear in self.linears().items())
        return list({family[0].name: family for family in found}.values())

    def plain_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and shape of every weight that is kept as it is."""
        for step in self.steps:
            if isinstance(step, Normalize):
                yield from ((f"{step.name}.{part}", (step.size,)) for part in ("weight", "bias")[: 1 + step.centered])
        yield from ((f"{linear.name}.bias", (linear.outputs,)) for linear in self.linears().values() if linear.bias)
        yield from ((step.router.tensor, (step.router.outputs, step.router.inputs)) for step in self.mixtures)

    def weight_count(self) -> int:
        matrices = sum(linear.outputs * linear.inputs for linear in self.linears().values())
        return matrices + sum(math.prod(shape) for _, shape in self.plain_tensors())

    def live_before(self, index: int) -> list[Value]:
        """The buffers written before step `index` and read by it or by a later one."""
        written = {value.buffer for step in self.steps[:index] for value in step.outputs}
        read = {value.buffer for step in self.steps[index:] for value in step.inputs}
        return [self.buffers[buffer] for buffer in sorted(written & read)]
