"""Spells out each projection as the products, sums and row maps that the kernels have.

Products that do not depend on each other share a step, whichever matrix they belong to: the first factors of Q, K and
V run together, and so do all the blocks of a block-diagonal matrix.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from taut.formats.composite import Blocks, Chain, RowMap
from taut.formats.lossless import ArchivedMatrix
from taut.formats.matrix import Matrix
from taut.graph.plan import Add, Linear, Project, Step, Value
from taut.graph.weights import Weights


@dataclass(frozen=True)
class Products(Step):
    """Each matrix takes its input to its output."""

    matrices: tuple[Matrix, ...]
    biases: tuple[np.ndarray | None, ...]


@dataclass(frozen=True)
class Remap(Step):
    matrix: RowMap


class Expansion:
    def __init__(self, steps: Sequence[Step], weights: Weights, threads: int) -> None:
        self._weights, self._threads = weights, threads
        self._buffers = itertools.count(1 + max(value.buffer for step in steps for value in step.inputs + step.outputs))
        self._matrices: dict[str, Matrix] = {}
        # Of the projection in hand, by the number of product steps that must come first.
        self._row_steps: dict[int, list[Step]] = defaultdict(list)
        self._products: dict[int, list[tuple[Value, Value, Matrix, np.ndarray | None]]] = defaultdict(list)

    def matrix(self, linear: Linear) -> Matrix:
        """In a form that runs, and the same object for both uses of a tied one."""
        if linear.name not in self._matrices:
            matrix = self._weights.matrix(linear)
            if isinstance(matrix, ArchivedMatrix):
                matrix = matrix.to_lossless(self._threads)
                self._weights.checkpoint.release()
            self._matrices[linear.name] = matrix
        return self._matrices[linear.name]

    def expand(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if not isinstance(step, Project):
                yield step
                continue
            stages = max(
                self._place(self.matrix(linear), step.inputs[0], output, self._weights.bias(linear), 0)
                for linear, output in zip(step.linears, step.outputs, strict=True)
            )
            for stage in range(stages + 1):
                yield from self._row_steps.pop(stage, [])
                if products := self._products.pop(stage, []):
                    yield Products(*zip(*products, strict=True))

    def _new(self, width: int) -> Value:
        return Value(next(self._buffers), width)

    def _place(self, matrix: Matrix, x: Value, y: Value, bias: np.ndarray | None, stage: int) -> int:
        """Schedules y = matrix x + bias, given that x is there at `stage`. Returns the stage at which y is."""
        match matrix:
            case RowMap():
                self._row_steps[stage].append(Remap((x,), (y,), matrix))
                return stage
            case Chain(parts=[*factors, last]):
                for factor in factors:
                    stage = self._place(factor, x, x := self._new(factor.outputs), None, stage)
                return self._place(last, x, y, bias, stage)
            case Blocks():
                ends = []
                for first, terms in matrix.bands().items():
                    height = terms[0][1].outputs
                    band_bias = None if bias is None else bias[first : first + height]
                    ends.append(self._place_sum(terms, x, y.columns(first, height), band_bias, stage))
                return max(ends)
        self._products[stage].append((x, y, matrix, bias))
        return stage + 1

    def _place_sum(
        self, terms: list[tuple[int, Matrix]], x: Value, y: Value, bias: np.ndarray | None, stage: int
    ) -> int:
        (first_input, first), *others = terms
        if not others:
            return self._place(first, x.columns(first_input, first.inputs), y, bias, stage)
        total = self._new(y.width)
        end = self._place(first, x.columns(first_input, first.inputs), total, bias, stage)
        for number, (at, term) in enumerate(others, 1):
            share, result = self._new(y.width), y if number == len(others) else self._new(y.width)
            end = max(end, self._place(term, x.columns(at, term.inputs), share, None, stage))
            self._row_steps[end].append(Add((total, share), (result,)))
            total = result
        return end
