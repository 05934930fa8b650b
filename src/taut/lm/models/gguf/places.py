"""Pair the tensors of a plan with those of a GGUF file, by a family's description."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import numpy as np

from taut.graph.attention import ProjectHeads
from taut.graph.steps import Embed
from taut.graph.values import Linear
from taut.lm.models.gguf.family import Family, PlannedModel, Tensor

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Part:
    """This is a tensor of the file, and the rows of a tensor of the plan that it holds."""

    tensor: Tensor
    rows: np.ndarray

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def bias_name(self) -> str:
        return f"{self.name.removesuffix('.weight')}.bias"


@dataclass(frozen=True)
class MatrixPlace:
    """This says where a matrix lies, with its bias. The same matrix of a layer's experts or heads lies in one stack."""

    linears: tuple[Linear, ...]
    parts: list[Part]
    is_stack: bool = False

    @property
    def name(self) -> str:
        return self.linears[0].name


@dataclass(frozen=True)
class PlainPlace:
    """This says where a tensor that is never compressed lies."""

    name: str
    shape: tuple[int, ...]
    parts: list[Part]
    offset: float | None  # The file adds this to a norm's weights.

    def shape_in_file(self, model: PlannedModel, part: Part) -> tuple[int, ...]:
        shape = (len(part.rows), *self.shape[1:])
        return part.tensor.shape(model, shape) if part.tensor.shape else shape


def find_places(family: Family, model: PlannedModel, stored: Container[str] = ()) -> Iterator[MatrixPlace | PlainPlace]:
    """Yield a place for all that the plan reads, in the order of an export. One that the family lacks has no parts.

    `stored` names the tensors of a file that is read. An older one has the heads' matrices as a checkpoint does.
    """
    plan = model.plan
    linears, plain = plan.linears(), dict(plan.plain_tensors())
    embedding = next((step.table.name for step in plan.steps if isinstance(step, Embed)), None)  # A head has none.
    offsets = {f"{norm.name}.weight": norm.weight_offset for norm in model.norms}

    def parts(name: str, count: int) -> list[Part]:
        return [Part(each, each.rows(model, count) if each.rows else np.arange(count)) for each in family.find(name)]

    def matrix_place(same: tuple[Linear, ...], is_stack: bool = False) -> MatrixPlace:
        found = parts(f"{same[0].name}.weight", same[0].outputs)
        if same[0].name == embedding:  # A tied table may be stored under the head's name.
            found = [replace(part, tensor=replace(part.tensor, name=EMBEDDING)) for part in found]
        return MatrixPlace(same, found, is_stack)

    def plain_place(name: str) -> PlainPlace:
        return PlainPlace(name, plain[name], parts(name, (*plain[name], 1)[0]), offsets.get(name))

    in_experts = {linear.name for step in plan.mixtures for linear in step.expert_linears()}
    by_head = [step.linears for step in plan.steps if isinstance(step, ProjectHeads)]
    in_stacks = in_experts | {linear.name for same in by_head for linear in same}
    yield from (matrix_place((linear,)) for name, linear in linears.items() if name not in in_stacks)
    for same in by_head:
        if any(each.name in stored for each in family.find(same[0].tensor)):
            plain[same[0].tensor] = same[0].shape
        else:
            yield matrix_place(same, is_stack=True)
    placed = {linear.bias_tensor[0] for linear in linears.values() if linear.bias}
    placed |= {name for step in plan.mixtures for name in step.plain_tensors}
    yield from (plain_place(name) for name in plain if name not in placed)
    for step in plan.mixtures:
        yield from map(plain_place, step.plain_tensors)
        for same in zip(*(expert.linears().values() for expert in step.experts), strict=True):
            yield matrix_place(same, is_stack=True)
