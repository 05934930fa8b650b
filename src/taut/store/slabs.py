"""Widen a large matrix to float32 a few rows at a time, so that it is never widened whole."""

from collections.abc import Iterator

import numpy as np

from taut.store.dtypes import widen

_SLAB_BYTES = 1 << 24


def slabs(rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each run of rows, a multiple of 512 of them, with its float32 copy."""
    count = max(1, _SLAB_BYTES // (4 * rows.shape[1]) // 512) * 512
    for start in range(0, len(rows), count):
        yield slice(start, start + count), widen(rows[start : start + count])
