"""Define operations, each of which becomes one record, and expand a product with any matrix into them.

A product expands into the products, sums and row maps that the kernels have. Products that do not depend on each
other share an operation, whichever matrix they belong to: the first factors of Q, K and V run together, and so do all
the blocks of a block-diagonal matrix.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from taut.formats.composite import Blocks, Chain, Coupling, Gather, RowMap
from taut.formats.lossless import ArchivedMatrix
from taut.formats.matrix import Matrix
from taut.formats.trellis import TrellisMatrix, scale_values
from taut.graph.steps import Add, Embed, Project, Properties, add_record
from taut.graph.values import Value
from taut.kernels.program import Record, floats

_UNSORT_PADDING = 16  # The kernel reads whole vectors. The product with a mean row lands in the first of these.


@dataclass(frozen=True)
class Operation:
    record: Record
    properties: Properties
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    matrices: Sequence[tuple[Matrix, np.ndarray | None]] = ()  # Each has its bias, and is not made of other matrices.
    parts: Sequence[list[Record]] = ()  # These are programs that it runs, such as its experts.


class Product(NamedTuple):
    """This stands for y = matrix x + bias."""

    matrix: Matrix
    x: Value
    y: Value
    bias: np.ndarray | None = None


def runnable(matrix: Matrix, threads: int) -> Matrix:
    """Return the matrix in a form that the kernels read. Only an archive has to be unpacked."""
    return matrix.to_lossless(threads) if isinstance(matrix, ArchivedMatrix) else matrix


def look_up(table: Matrix, record: Record, rows: Value, bias: np.ndarray | None = None) -> Operation:
    """Bind an "embed" record to its table. A tied table shares the head's record if it is given the head's bias."""
    if not isinstance(table, TrellisMatrix):
        return Operation(record, Embed.properties, [], [rows], [(table, bias)])
    record.arrays |= {"sources": table.sources, "scales": scale_values(table.row_scales)}
    if table.mean:
        record.arrays["mean"] = table.mean.decode()
    return Operation(record, Embed.properties, [], [rows], [(band, None) for band in table.bands])


class Expansion:
    """An expansion turns products into operations. Its own buffers are numbered after those of `values`."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._buffers = itertools.count(1 + max(value.buffer for value in values))
        # The key of both is the stage: the number of product operations that must come first.
        self._row_operations: dict[int, list[Operation]] = defaultdict(list)
        self._products: dict[int, list[Product]] = defaultdict(list)

    def expand(self, products: Sequence[Product]) -> Iterator[Operation]:
        for stage in range(1 + max(self._place(product, 0) for product in products)):
            yield from self._row_operations.pop(stage, [])
            if ready := self._products.pop(stage, []):
                matrices, inputs, outputs, biases = zip(*ready, strict=True)
                with_biases = [*zip(matrices, biases, strict=True)]
                yield Operation(Record("project"), Project.properties, inputs, outputs, with_biases)

    def _new(self, width: int) -> Value:
        return Value(next(self._buffers), width)

    def _place(self, product: Product, stage: int) -> int:
        """Schedule a product whose input is ready at `stage`, and return the stage at which its output is."""
        matrix, x, y, bias = product
        match matrix:
            case RowMap():
                self._row_operations[stage].append(Operation(_row_map_record(matrix), Properties("row"), [x], [y]))
                return stage
            case Chain(parts=[*factors, last]):
                for factor in factors:
                    between = self._new(factor.outputs)
                    stage, x = self._place(Product(factor, x, between), stage), between
                return self._place(Product(last, x, y, bias), stage)
            case Blocks():
                ends = []
                for first, terms in matrix.bands().items():
                    height = terms[0][1].outputs
                    band_bias = None if bias is None else bias[first : first + height]
                    ends.append(self._place_sum(terms, x, y.columns(first, height), band_bias, stage))
                return max(ends)
            case TrellisMatrix():
                parts = [*matrix.bands, *filter(None, [matrix.mean])]
                stored, first = self._new(matrix.outputs + _UNSORT_PADDING), 0
                for part in parts:
                    self._place(Product(part, x, stored.columns(first, part.outputs)), stage)
                    first += part.outputs
                arrays = {"scales": matrix.row_scales} | ({} if bias is None else {"bias": floats(bias)})
                record = Record("unsort", {"common": int(bool(matrix.mean))}, arrays)
                self._row_operations[stage + 1].append(Operation(record, Properties("row"), [stored], [y]))
                return stage + 1
        self._products[stage].append(product)
        return stage + 1

    def _place_sum(
        self, terms: list[tuple[int, Matrix]], x: Value, y: Value, bias: np.ndarray | None, stage: int
    ) -> int:
        (first_input, first), *others = terms
        total = self._new(y.width) if others else y
        end = self._place(Product(first, x.columns(first_input, first.inputs), total, bias), stage)
        for number, (at, term) in enumerate(others, 1):
            share, result = self._new(y.width), y if number == len(others) else self._new(y.width)
            end = max(end, self._place(Product(term, x.columns(at, term.inputs), share), stage))
            self._row_operations[end].append(Operation(add_record(), Add.properties, [total, share], [result]))
            total = result
        return end


def _row_map_record(matrix: RowMap) -> Record:
    match matrix:
        case Gather(sources=sources):
            return Record("gather", {}, {"sources": sources})
        case Coupling(factors=factors):
            return Record("couple", {"rank": factors.shape[2]}, {"factors": floats(factors)})
    raise TypeError(f"No kernel runs the row map {type(matrix).__name__}.")
