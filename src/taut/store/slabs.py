"""Widen a large matrix to float32 a few rows at a time, so that it is never widened whole."""

from collections.abc import Iterator

import numpy as np

from taut.store.dtypes import widen
from taut.system.memory import page_out_array

_RESIDENT_BYTES = 1 << 27  # A mapped matrix that is larger than this is paged out as it is read.
_SLAB_BYTES = 1 << 24


def slab_rows(outputs: int, inputs: int) -> list[slice]:
    """Cut a matrix into runs of rows, each a multiple of 512 of them."""
    count = max(1, _SLAB_BYTES // (4 * inputs) // 512) * 512
    return [slice(start, start + count) for start in range(0, outputs, count)]


def slabs(matrix: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each run of rows with its float32 copy."""
    for rows in slab_rows(*matrix.shape):
        slab = widen(matrix[rows])
        if matrix.nbytes > _RESIDENT_BYTES and matrix.flags.c_contiguous:
            page_out_array(matrix[rows])
        yield rows, slab
