"""Make large random tensors quickly, for models that are only timed."""

import functools
import math
import zlib

import numpy as np

from taut.store.dtypes import BF16, to_bf16
from taut.store.tensor_file import Deferred

_POOL = 1 << 24  # Each tensor is a run of this many random numbers, repeated, from a random place on.


@functools.cache
def _pool(deviation: float) -> np.ndarray:
    """Return normal numbers as the bits of BF16. Their count is odd, so no row of a matrix repeats."""
    return to_bf16(deviation * np.random.default_rng(0).standard_normal(_POOL + 1, np.float32)).view(np.uint16)


def random_tensor(name: str, shape: tuple[int, ...], deviation: float = 0.02) -> Deferred:
    """Return a BF16 tensor that is made when it is written. A vector is all ones."""

    def make() -> np.ndarray:
        if len(shape) == 1:
            return to_bf16(np.ones(shape))
        pool, start, count = _pool(deviation), zlib.crc32(name.encode()) % _POOL, math.prod(shape)
        run = pool[start : start + count] if start + count <= _POOL else np.resize(np.roll(pool, -start), count)
        return run.view(BF16).reshape(shape)

    return Deferred(BF16, shape, make)
