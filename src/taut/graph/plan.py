"""Describe a model as data: a list of steps that name their weights and mention no device, format or batch size."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from taut.graph.attention import Angles, Attend, Heads, ProjectHeads, QueryGrowth, Rope
from taut.graph.steps import (
    Activate,
    Add,
    Embed,
    Function,
    Gate,
    Gather,
    Normalize,
    PlainProject,
    Project,
    Properties,
    Scale,
    Step,
    UnknownStepError,
)
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.kernels.program import Record


@dataclass(frozen=True)
class RouterRule:
    """This rule turns a router's logits into a choice of experts, and into their shares of the output."""

    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # The scores of the chosen experts are divided by their sum.
    factor: float = 1.0  # It multiplies every share.
    expert_factors: str | None = None  # This tensor has a further factor for each expert.
    selection_bias: str | None = None  # This tensor is added to the scores for the choice, but not for the shares.
    # The experts form equal groups, and are chosen from the groups whose two best scores have the largest sums.
    groups: int = 1
    chosen_groups: int = 1
    scales_input: bool = False  # A share multiplies the expert's input, not its output.


@dataclass(frozen=True)
class Experts(Step):
    """This step sends each row through the `chosen` experts that the router scores highest, and mixes their outputs.

    The experts read the first input, and the router reads the last one.
    """

    name: str
    router: Linear
    experts: tuple["Plan", ...]  # Each maps the rows of its first buffer.
    chosen: int
    rule: RouterRule

    properties = Properties("own")

    def record(self, weights: Weights) -> Record:
        rule, count = self.rule, len(self.experts)
        numbers = {"chosen": self.chosen, "groups": rule.groups, "chosen_groups": rule.chosen_groups}
        flags = {"sigmoid": rule.scores == "sigmoid", "normalized": rule.normalized, "scales_input": rule.scales_input}
        arrays = {"factors": np.full(count, rule.factor, np.float32)}
        if rule.expert_factors:
            arrays["factors"] *= weights.vector(rule.expert_factors, count)
        if rule.selection_bias:
            arrays["selection_bias"] = weights.vector(rule.selection_bias, count)
        return Record("experts", {**numbers, **{name: int(flag) for name, flag in flags.items()}}, arrays)

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        vectors = filter(None, [self.rule.expert_factors, self.rule.selection_bias])
        return self.router.tensors | dict.fromkeys(vectors, (len(self.experts),))

    def expert_linears(self) -> list[Linear]:
        return [linear for expert in self.experts for linear in expert.linears().values()]


class Plan:
    """An architecture builds a plan by calling its methods in the order of the forward pass.

    The last step gives the result.
    """

    def __init__(self, context: int = 0) -> None:
        self.context = context
        self.steps: list[Step] = []
        self.buffers: list[Value] = []
        self.unused_prefixes: list[str] = []  # Published checkpoints have such tensors, which the model does not need.
        self.prediction_prefixes: list[str] = []  # Such tensors are those of layers that only draft tokens.
        self._angles: dict[Rope, Value] = {}

    @classmethod
    def mapping(cls, width: int, build: Callable[["Plan", Value], object]) -> "Plan":
        """Return a plan that reads no tokens, but maps rows of this width from its first buffer."""
        plan = cls()
        build(plan, plan.new_value(width))
        return plan

    def new_value(self, width: int) -> Value:
        self.buffers.append(Value(len(self.buffers), width))
        return self.buffers[-1]

    def apply(self, kind: type[Step], inputs: Sequence[Value], width: int, *fields: Any) -> Value:
        """Append a step of any kind with one output, and return that output. The methods below are shorthands."""
        self.steps.append(kind(tuple(inputs), (self.new_value(width),), *fields))
        return self.result

    def embed(self, table: Linear, factor: float = 1.0) -> Value:
        return self.apply(Embed, [], table.inputs, table, factor)

    def rms_norm(
        self,
        x: Value,
        name: str,
        epsilon: float,
        *,
        size: int | None = None,
        offset: float = 0.0,
        factor: float = 1.0,
        separate: bool = False,
    ) -> Value:
        return self.apply(Normalize, [x], x.width, name, size or x.width, epsilon, False, offset, factor, separate)

    def layer_norm(self, x: Value, name: str, epsilon: float) -> Value:
        return self.apply(Normalize, [x], x.width, name, x.width, epsilon, True, 0.0)

    def project(self, x: Value, *linears: Linear) -> tuple[Value, ...]:
        """Multiply one input by several matrices. Those with the role "router" get a step of their own."""
        outputs = {linear: self.new_value(linear.outputs) for linear in linears}
        for kind, is_plain in ((Project, False), (PlainProject, True)):
            if own := tuple(linear for linear in linears if (linear.role == "router") == is_plain):
                self.steps.append(kind((x,), tuple(outputs[linear] for linear in own), own))
        return tuple(outputs.values())

    def linear(self, x: Value, linear: Linear) -> Value:
        return self.project(x, linear)[0]

    def activate(self, function: Function, *inputs: Value, limit: float = 1.0) -> Value:
        return self.apply(Activate, inputs, inputs[0].width, function, limit)

    def add(self, left: Value, right: Value, factor: float = 1.0) -> Value:
        return self.apply(Add, [left, right], left.width, factor)

    def scale(self, x: Value, factor: float | tuple[float, ...], tensor: tuple[str, int] | None = None) -> Value:
        return x if factor == 1 and not tensor else self.apply(Scale, [x], x.width, factor, tensor)

    def gather(self, x: Value, columns: Iterable[int]) -> Value:
        listed = columns if isinstance(columns, tuple) else tuple(map(int, columns))
        return self.apply(Gather, [x], len(listed), listed)

    def gate(self, x: Value, score: Value) -> Value:
        return self.apply(Gate, [x, score], x.width)

    def mix(
        self,
        inputs: Sequence[Value],
        name: str,
        router: Linear,
        experts: Sequence["Plan"],
        chosen: int,
        rule: RouterRule,
    ) -> Value:
        return self.apply(Experts, inputs, inputs[0].width, name, router, tuple(experts), chosen, rule)

    def attend(
        self,
        qkv: Sequence[Value],
        heads: Heads,
        *,
        rope: Rope | None = None,
        window: int | None = None,
        scale: float | None = None,
        head_stride: int | None = None,
        cap: float | None = None,
        sinks: str | None = None,
        chunk: int | None = None,
        query_growth: QueryGrowth | None = None,
        shared: Attend | None = None,
    ) -> Value:
        """Append causal attention. With `shared`, an earlier step with the same RoPE, give only the queries."""
        if shared:
            qkv = (*qkv, *shared.inputs[1:3])
        if rope and rope not in self._angles:
            self.context = max(self.context, rope.context)
            self._angles[rope] = self.apply(Angles, [], 2 * len(rope.frequencies), rope)
        inputs = (*qkv, self._angles[rope]) if rope else tuple(qkv)
        width = heads.queries * heads.value_size
        fields = (heads, head_stride or heads.size, window, scale or heads.size**-0.5)
        return self.apply(Attend, inputs, width, *fields, cap, sinks, chunk, query_growth, shared)

    @property
    def result(self) -> Value:
        return self.steps[-1].outputs[0]

    @property
    def context_note(self) -> str:
        """Return a sentence to add when a text exceeds the context, if the model's config promises a longer one."""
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
        """Yield every step, the experts' own steps included."""
        for step in self.steps:
            yield step
            for expert in step.experts if isinstance(step, Experts) else ():
                yield from expert.steps

    def linears(self) -> dict[str, Linear]:
        """Return every matrix that may be compressed, once. A tied embedding has the role of its last use, the head."""
        return {linear.name: linear for step in self.all_steps() for linear in step.matrices}

    def families(self) -> list[list[Linear]]:
        """Group the matrices that must get one format: a layer's experts or heads share one, others stand alone."""
        kin = [
            [*same]
            for step in self.mixtures
            for same in zip(*(e.linears().values() for e in step.experts), strict=True)
        ]
        kin += [[*step.linears] for step in self.steps if isinstance(step, ProjectHeads)]
        homes = {linear.name: family for family in kin for linear in family}
        found = (homes.get(name, [linear]) for name, linear in self.linears().items())
        return list({family[0].name: family for family in found}.values())

    def plain_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and shape of every tensor that is never compressed."""
        for step in self.all_steps():
            yield from () if isinstance(step, Experts) else step.plain_tensors.items()
        yield from dict(linear.bias_tensor for linear in self.linears().values() if linear.bias).items()
        for step in self.mixtures:  # The routers come last in a weights file.
            yield from step.plain_tensors.items()

    def tensor_names(self) -> list[str]:
        """Return the name of every tensor that the plan reads from an uncompressed checkpoint, the matrices first."""
        return [*(linear.tensor for linear in self.linears().values()), *(name for name, _ in self.plain_tensors())]

    def check(self, weights: Weights) -> None:
        """Raise ModelError unless the weights hold everything that the plan names, in the right shape."""
        for linear in self.linears().values():
            weights.matrix(linear)
        for name, shape in self.plain_tensors():
            weights.tensor(name, *shape)

    def require_steps(self, task: str, *known: type[Step]) -> None:
        """Raise unless every step is of a known kind. Code that picks some kinds out of a plan calls this first."""
        for step in self.all_steps():
            if type(step) not in known:
                raise UnknownStepError(step, task)

    def weight_count(self) -> int:
        matrices = sum(linear.outputs * linear.inputs for linear in self.linears().values())
        return matrices + sum(math.prod(shape) for _, shape in self.plain_tensors())

    def live_before(self, index: int) -> list[Value]:
        """Return the buffers that are written before step `index`, and read by it or by a later step."""
        written = {value.buffer for step in self.steps[:index] for value in step.outputs}
        read = {value.buffer for step in self.steps[index:] for value in step.inputs}
        return [self.buffers[buffer] for buffer in sorted(written & read)]
