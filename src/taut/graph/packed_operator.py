"""Compute with one packed matrix on the kernels, with no model around it."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from taut.formats.composite import Composite
from taut.formats.masked import ListedMatrix
from taut.formats.matrix import Matrix
from taut.graph.executor import Executor
from taut.graph.lowering import link, lower_product
from taut.graph.operations import look_up, runnable
from taut.graph.steps import embed_record
from taut.graph.values import Value
from taut.kernels.device import Device
from taut.kernels.program import floats

_SLAB_WEIGHTS = 1 << 21  # A transposed product decodes this many weights at a time.


def allows_look_up(matrix: Matrix) -> bool:
    """Say whether a kernel decodes single rows of this matrix."""
    return not isinstance(matrix, Composite | ListedMatrix)


def row_slabs(matrix: Matrix) -> Iterator[slice]:
    """Yield the runs of rows that a transposed product decodes together."""
    step = max(64, _SLAB_WEIGHTS // matrix.inputs) if allows_look_up(matrix) else matrix.outputs
    return (slice(start, min(start + step, matrix.outputs)) for start in range(0, matrix.outputs, step))


def check_row_indices(matrix: Matrix, indices: list[int]) -> None:
    if indices and not 0 <= min(indices) <= max(indices) < matrix.outputs:
        raise IndexError(f"A packed embedding of {matrix.outputs} rows got ids from {min(indices)} to {max(indices)}.")


def _add_product(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    total += left @ right


class PackedOperator:
    """This is a matrix W of [output][input], in any stored format, on a device. On a CPU any thread may call it.

    Rows come and go as float32 arrays. Their twins are `Matrix.multiply` and `Matrix.decode`.
    """

    def __init__(self, matrix: Matrix, device: Device) -> None:
        self.matrix, self._device = runnable(matrix, device.threads), device
        self.outputs, self.inputs = matrix.outputs, matrix.inputs

    @cached_property
    def _map(self) -> Callable[[np.ndarray, np.ndarray, np.ndarray | None], None]:
        records = lower_product(self.matrix)
        if compile_map := getattr(self._device, "compile_map", None):  # It saves building a batch for each call.
            return compile_map(records)  # type: ignore[no-any-return]
        executor = Executor(records, self._device)

        def in_batches(rows: np.ndarray, result: np.ndarray, bias: np.ndarray | None) -> None:
            executor.map([rows.reshape(-1, self.inputs)], [result.reshape(-1, self.outputs)])
            if bias is not None:
                result += bias

        return in_batches

    @cached_property
    def _table(self) -> Executor:
        rows = Value(0, self.inputs)
        return Executor(link([look_up(self.matrix, embed_record(), rows)], [rows]), self._device)

    def multiply(self, rows: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        """Return rows W^T + bias, for rows of [...][input]. A format with integer arithmetic rounds the rows first."""
        _check_width(rows, self.inputs)
        result = np.empty((*rows.shape[:-1], self.outputs), np.float32)
        self.multiply_into(floats(rows), result, None if bias is None else floats(bias))
        return result

    def multiply_into(self, rows: np.ndarray, result: np.ndarray, bias: np.ndarray | None) -> None:
        """Do the same for a caller that already has contiguous float32 arrays. The kernels check their sizes."""
        self._map(rows, result, bias)

    def multiply_transposed(
        self, rows: np.ndarray, add_product: Callable[[np.ndarray, np.ndarray, np.ndarray], None] = _add_product
    ) -> np.ndarray:
        """Return rows W, for rows of [...][output]. Only a slab of W is decoded at a time, if it allows look-ups.

        `add_product(total, left, right)` adds left @ right to the total. PyTorch supplies its own, to use its threads.
        """
        _check_width(rows, self.outputs)
        flat = floats(rows).reshape(-1, self.outputs)
        total = np.zeros((len(flat), self.inputs), np.float32)
        for slab in row_slabs(self.matrix):
            add_product(total, flat[:, slab], self.decode_rows(np.arange(slab.start, slab.stop)))
        return total.reshape(*rows.shape[:-1], self.inputs)

    def decode_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return these rows of W, as [...][input]."""
        listed = indices.ravel().tolist()
        check_row_indices(self.matrix, listed)
        if not allows_look_up(self.matrix):
            return floats(self.matrix.decode()[indices])
        rows = np.empty((len(listed), self.inputs), np.float32)
        self._table.map([], [rows], listed)
        return rows.reshape(*indices.shape, self.inputs)


def _check_width(rows: np.ndarray, width: int) -> None:
    if rows.shape[-1:] != (width,):
        raise ValueError(f"The rows have the shape {rows.shape}; expected {width} in the last dimension.")
