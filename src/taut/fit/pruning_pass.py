"""Run GPTQ's pass over the columns in NumPy, for SparseGPT and SpQR.

They also decide which weights to prune or to keep exact. Plain GPTQ runs in a native kernel instead: see gptq.py.
"""

from collections.abc import Callable

import numpy as np

from taut.fit import lapack
from taut.fit.gptq import error_feedback
from taut.formats.transform import pad_square

BLOCK_COLUMNS = 128
_STRIP = 16


def inverse_factor(moment: np.ndarray, damping: float, name: str) -> np.ndarray:
    """Return the upper Cholesky factor of the damped Hessian's inverse, padded to a multiple of 32."""
    moment = pad_square(moment)
    feedback = error_feedback(moment, None, damping, name)
    if feedback.weights is None:
        return np.eye(len(moment), dtype=np.float32)
    inverse = lapack.invert_unit_upper(feedback.weights.T)
    return np.asarray(inverse / np.sqrt(feedback.importance)[:, None])


def pruning_pass(columns: np.ndarray, factor: np.ndarray, settle: Callable[[int], np.ndarray]) -> None:
    """Replace each column j by `settle(j)`, and let the later columns absorb the difference.

    `columns` is [input][output]. Updates are batched: when j is a multiple of 16, the columns up to the next multiple
    of 128 are up to date.
    """
    errors = np.empty((BLOCK_COLUMNS, columns.shape[1]), np.float32)
    for start in range(0, len(columns), BLOCK_COLUMNS):
        end = min(start + BLOCK_COLUMNS, len(columns))
        for first in range(start, end, _STRIP):
            last = first + _STRIP
            for j in range(first, last):
                errors[j - start] = (columns[j] - settle(j)) / factor[j, j]
                columns[j + 1 : last] -= factor[j, j + 1 : last, None] * errors[j - start]
            columns[last:end] -= factor[first:last, last:end].T @ errors[first - start : last - start]
        columns[end:] -= factor[start:end, end:].T @ errors[: end - start]
