"""Lower steps to the records that a device runs: bind their weights, then assign their buffers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from taut.formats.dense import DenseMatrix
from taut.formats.matrix import Matrix
from taut.graph.attention import ProjectHeads
from taut.graph.operations import Expansion, Operation, Product, look_up, runnable
from taut.graph.plan import Experts
from taut.graph.steps import Embed, PlainProject, Project, Properties, Step
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.kernels.program import Record, matrix_record

# A cache gives each step with state the numbers, arrays and names that describe that state to the kernels.
StateFields = Mapping[Step, tuple[Mapping[str, float], Mapping[str, np.ndarray], Mapping[str, str]]]


@dataclass(frozen=True)
class Select(Step):
    """This step keeps only the wanted rows of its inputs."""

    properties = Properties("own")

    def record(self, weights: Weights) -> Record:
        return Record("select")


def with_selection(steps: Sequence[Step]) -> list[Step]:
    """Drop the rows whose output is not wanted, after the last step that needs every row."""
    cut = 1 + max(index for index, step in enumerate(steps) if step.needs_all_rows)
    written = {value.buffer: value for step in steps[:cut] for value in step.outputs}
    live = dict.fromkeys(written[v.buffer] for step in steps[cut:] for v in step.inputs if v.buffer in written)
    return [*steps[:cut], Select(tuple(live), ()), *steps[cut:]]


def lower(
    steps: Sequence[Step],
    weights: Weights,
    external: Sequence[Value],
    threads: int = 1,
    states: StateFields | None = None,
) -> list[Record]:
    """Return the program that runs these steps. The caller supplies the `external` buffers with each batch."""
    return link([*_bind(steps, weights, threads, states or {})], external, weights.checkpoint.release)


def lower_product(matrix: Matrix, bias: np.ndarray | None = None) -> list[Record]:
    """Return the program that maps each row of its first buffer through one matrix into its second."""
    x, y = Value(0, matrix.inputs), Value(1, matrix.outputs)
    return link([*Expansion([x, y]).expand([Product(matrix, x, y, bias)])], [x, y])


def _bind(steps: Sequence[Step], weights: Weights, threads: int, states: StateFields) -> Iterator[Operation]:
    expansion = Expansion(value for step in steps for value in step.inputs + step.outputs)
    found: dict[str, Matrix] = {}

    def matrix_of(linear: Linear) -> Matrix:
        """Return the same object for both uses of a tied matrix, so that it gets one record."""
        if linear.name not in found:
            stored = weights.matrix(linear)
            found[linear.name] = runnable(stored, threads)
            if found[linear.name] is not stored:
                weights.checkpoint.release()
        return found[linear.name]

    for step in steps:
        if isinstance(step, Project | PlainProject):
            pairs = zip(step.linears, step.outputs, strict=True)
            yield from expansion.expand([Product(matrix_of(w), step.inputs[0], y, weights.bias(w)) for w, y in pairs])
            continue
        if isinstance(step, ProjectHeads):
            (x,), (y,) = step.inputs, step.outputs
            heads = [
                (w, x.columns(read.start, w.inputs), y.columns(to.start, w.outputs)) for w, read, to in step.heads()
            ]
            yield from expansion.expand([Product(matrix_of(w), source, target) for w, source, target in heads])
            continue
        record, parts = step.record(weights), []
        if isinstance(step, Embed):
            yield look_up(matrix_of(step.table), record, step.outputs[0], weights.bias(step.table))
            continue
        if step.properties.has_state:
            if step not in states:
                raise TypeError(f"The step {type(step).__name__} has state, and no cache keeps it.")
            record.numbers |= states[step][0]
            record.arrays |= states[step][1]
            record.names |= states[step][2]
        if isinstance(step, Experts):
            parts.append(lower_product(matrix_of(step.router), weights.bias(step.router)))
            parts += [lower(own.steps, weights, [own.buffers[0], own.result], threads) for own in step.experts]
        matrices = [(matrix_of(linear), weights.bias(linear)) for linear in step.matrices]
        yield Operation(record, step.properties, step.inputs, step.outputs, matrices, parts)


def link(
    operations: Sequence[Operation], external: Sequence[Value], after_copy: Callable[[], None] = lambda: None
) -> list[Record]:
    """Number the buffers and matrices, the external buffers first. `after_copy` follows each copy of a whole matrix."""
    records, buffers = _assign_buffers(operations, external)
    matrices: dict[tuple[Matrix, int], int] = {}  # The uses of a tied matrix share a record if they share a bias.
    for operation in operations:
        for matrix, bias in operation.matrices:
            if (matrix, id(bias)) not in matrices:
                matrices[matrix, id(bias)] = len(matrices)
                records.append(matrix_record(matrix, bias))
                if isinstance(matrix, DenseMatrix) and not matrix.values.flags.c_contiguous:
                    after_copy()
        for part in operation.parts:
            records += [Record("part", {"records": len(part)}), *part]
        record = operation.record
        record.views = [(buffers[v.buffer], v.offset, v.width) for v in (*operation.inputs, *operation.outputs)]
        record.matrices = [matrices[matrix, id(bias)] for matrix, bias in operation.matrices]
        records.append(record)
    return records


def _assign_buffers(operations: Sequence[Operation], external: Sequence[Value]) -> tuple[list[Record], dict[int, int]]:
    """Reuse a buffer once its value is dead. A value that never leaves its row phase needs only one row a thread."""
    last_read = {value.buffer: index for index, operation in enumerate(operations) for value in operation.inputs}
    records = [Record("buffer", {"width": value.width, "external": 1, "per_worker": 0}) for value in external]
    numbers = {value.buffer: number for number, value in enumerate(external)}
    free: dict[tuple[int, bool], list[int]] = defaultdict(list)
    kinds: dict[int, tuple[int, bool]] = {}
    # The bands of a stacked matrix each write some columns of one buffer, and its reader may add padding.
    views = (value for each in operations for value in (*each.inputs, *each.outputs))
    widths = {buffer: width for width, buffer in sorted((value.offset + value.width, value.buffer) for value in views)}
    phases = [operation.properties.phase for operation in operations]

    def stays_in_phase(start: int, end: int) -> bool:
        return end > start and all(phase == "row" for phase in phases[start:end]) and phases[end] != "own"

    def release(values: Sequence[Value], index: int) -> None:
        for value in values:
            if last_read.get(value.buffer) == index and value.buffer in kinds:
                free[kinds.pop(value.buffer)].append(numbers[value.buffer])

    for index, operation in enumerate(operations):
        if operation.properties.in_place:
            release(operation.inputs[::-1], index)  # The output then lands on the first input, which is in cache.
        for value in operation.outputs:
            if value.buffer in numbers:
                continue
            per_worker = stays_in_phase(index, last_read.get(value.buffer, index))
            kind = kinds[value.buffer] = widths[value.buffer], per_worker
            if not free[kind]:
                free[kind].append(len(records))
                records.append(Record("buffer", {"width": kind[0], "external": 0, "per_worker": int(per_worker)}))
            numbers[value.buffer] = free[kind].pop()
        release(operation.inputs, index)
    return records, numbers
