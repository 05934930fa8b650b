"""Turns steps and their weights into the native executor's records."""

from collections import defaultdict
from collections.abc import Sequence
from typing import get_args

import numpy as np

from taut.formats.composite import Coupling, Gather
from taut.formats.dense import DenseMatrix
from taut.formats.matrix import Matrix
from taut.graph.expansion import Expansion, Products, Remap
from taut.graph.plan import (
    Activate,
    Add,
    Angles,
    Attend,
    Embed,
    Experts,
    Function,
    Linear,
    Normalize,
    Plan,
    Step,
    Value,
)
from taut.graph.weights import Weights
from taut.kernels.program import Record, floats, matrix_record
from taut.lm.state.layout import Layout


class Select(Step):
    """Keeps only the wanted rows of its inputs."""


def with_selection(steps: Sequence[Step]) -> list[Step]:
    """After the last step that needs every token, only the rows whose output is wanted go on."""
    cut = 1 + max(index for index, step in enumerate(steps) if isinstance(step, Attend | Embed | Angles))
    written = {value.buffer: value for step in steps[:cut] for value in step.outputs}
    live = dict.fromkeys(written[v.buffer] for step in steps[cut:] for v in step.inputs if v.buffer in written)
    return [*steps[:cut], Select(tuple(live), ()), *steps[cut:]]


def lower(
    steps: Sequence[Step], weights: Weights, external: Sequence[Value], threads: int = 1, layout: Layout | None = None
) -> list[Record]:
    """The caller supplies the `external` buffers with each batch; they take the first numbers."""
    expansion, layers = Expansion(steps, weights, threads), iter((layout or Layout(steps)).layers)
    steps = [*expansion.expand(steps)]
    records, numbers = _assign_buffers(steps, external)
    matrices: dict[Matrix, int] = {}

    def matrix_number(matrix: Matrix, bias: np.ndarray | None) -> int:
        if matrix not in matrices:
            matrices[matrix] = len(matrices)
            records.append(matrix_record(matrix, bias))
            if isinstance(matrix, DenseMatrix) and not matrix.values.flags.c_contiguous:
                weights.checkpoint.release()  # The record holds a transposed copy.
        return matrices[matrix]

    for step in steps:
        record = _step_record(step, weights)
        record.views = [(numbers[value.buffer], value.offset, value.width) for value in step.inputs + step.outputs]
        if isinstance(step, Products):
            record.matrices = [*map(matrix_number, step.matrices, step.biases)]
        elif isinstance(step, Embed):
            record.matrices = [matrix_number(expansion.matrix(step.table), None)]
        elif isinstance(step, Attend):
            layer = next(layers)
            record.numbers |= layer.numbers
            record.arrays |= layer.arrays
        elif isinstance(step, Experts):
            for part in (product_plan(step.router), *step.experts):
                own = lower_mapping(part, weights, threads)
                records += [Record("part", {"records": len(own)}), *own]
        records.append(record)
    return records


def product_plan(linear: Linear) -> Plan:
    return Plan.mapping(linear.inputs, lambda plan, x: plan.linear(x, linear))


def lower_mapping(plan: Plan, weights: Weights, threads: int) -> list[Record]:
    return lower(plan.steps, weights, [plan.buffers[0], plan.result], threads)


def _assign_buffers(steps: Sequence[Step], external: Sequence[Value]) -> tuple[list[Record], dict[int, int]]:
    """Reuses a buffer once its value is dead. A value that never leaves its row's phase needs one row a thread."""
    last_read = {value.buffer: index for index, step in enumerate(steps) for value in step.inputs}
    records = [Record("buffer", {"width": value.width, "external": 1, "per_worker": 0}) for value in external]
    numbers = {value.buffer: number for number, value in enumerate(external)}
    free: dict[tuple[int, bool], list[int]] = defaultdict(list)
    kinds: dict[int, tuple[int, bool]] = {}
    # The bands of a stacked matrix each write some columns of one buffer.
    written = sorted((value.offset + value.width, value.buffer) for step in steps for value in step.outputs)
    widths = {buffer: width for width, buffer in written}

    def stays_in_phase(start: int, end: int) -> bool:
        # A projection reads its input in the row phase before it; the other phases read theirs later.
        crossed = any(isinstance(step, Products | Attend | Experts | Select) for step in steps[start:end])
        return not crossed and not isinstance(steps[end], Attend | Experts | Select) and end > start

    def release(values: Sequence[Value], index: int) -> None:
        for value in values:
            if last_read.get(value.buffer) == index and value.buffer in kinds:
                free[kinds.pop(value.buffer)].append(numbers[value.buffer])

    for index, step in enumerate(steps):
        if isinstance(step, Add):
            release(step.inputs[::-1], index)  # So that the sum lands on its left side, which is in cache.
        for value in step.outputs:
            if value.buffer in numbers:
                continue
            kind = kinds[value.buffer] = (
                widths[value.buffer],
                stays_in_phase(index, last_read.get(value.buffer, index)),
            )
            if not free[kind]:
                free[kind].append(len(records))
                records.append(Record("buffer", {"width": kind[0], "external": 0, "per_worker": int(kind[1])}))
            numbers[value.buffer] = free[kind].pop()
        release(step.inputs, index)
    return records, numbers


def _step_record(step: Step, weights: Weights) -> Record:
    match step:
        case Embed():
            return Record("embed", {"by_position": int(step.table.role == "position"), "factor": step.factor})
        case Angles(rope=rope):
            usual, long = np.array([rope.frequencies, rope.long_frequencies or rope.frequencies], np.float32)
            return Record("angles", {"factor": rope.factor}, {"frequencies": usual, "long_frequencies": long})
        case Normalize():
            arrays = {"weight": weights.gain(step)}
            if step.centered:
                arrays["bias"] = weights.vector(f"{step.name}.bias", step.size)
            numbers = {"size": step.size, "centered": int(step.centered), "epsilon": step.epsilon}
            return Record("normalize", numbers, arrays)
        case Activate():
            return Record("activate", {"function": get_args(Function).index(step.function), "limit": step.limit})
        case Remap(matrix=Gather(sources=sources)):
            return Record("gather", {}, {"sources": sources})
        case Remap(matrix=Coupling(factors=factors)):
            return Record("couple", {"rank": factors.shape[2]}, {"factors": floats(factors)})
        case Attend(heads=heads):
            numbers = {"heads": heads.queries, "kv_heads": heads.kv}
            numbers |= {"head_stride": step.head_stride, "window": step.window or 0, "scale": step.scale}
            return Record("attend", numbers)
        case Add():
            return Record("add", {"factor": step.factor})
        case Experts():
            return Record("experts", {"chosen": step.chosen, "normalized": int(step.normalized)})
    return Record({Products: "project", Select: "select"}[type(step)])
