"""What fitting needs to know of a matrix and of its inputs."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import blas

SLAB_BYTES = 1 << 25


def slabs(rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Float32 copies of a few rows at a time (a multiple of 128), so that nothing large is ever widened whole."""
    count = max(1, SLAB_BYTES // (4 * rows.shape[1]) // 128) * 128
    for start in range(0, len(rows), count):
        yield slice(start, start + count), rows[start : start + count].astype(np.float32, order="C")


def column_energy(weights: np.ndarray) -> np.ndarray:
    """The sum of squares of each column, in float64."""
    energy = np.zeros(weights.shape[1])
    for _, slab in slabs(weights):
        peak = max(slab.max(), -slab.min(), np.float32(1e-30))
        slab /= peak
        energy += np.einsum("ij,ij->j", slab, slab).astype(np.float64) * float(peak) ** 2
    return energy


def second_moment(inputs: np.ndarray, cap: float) -> np.ndarray:
    """X^T X up to a factor, with no row counting for more than `cap` times the median row's length.

    A few tokens carry activations hundreds of times the usual size. At full weight they would set the damping and
    the channel scales alone. Rows that are not finite are left out.
    """
    lengths = np.sqrt(np.einsum("ij,ij->i", inputs, inputs, dtype=np.float64))
    usable = np.isfinite(lengths) & (lengths > 1e-30)
    factors = np.zeros(len(inputs), np.float32)
    if usable.any():
        factors[usable] = np.minimum(1 / np.median(lengths[usable]), cap / lengths[usable])
    moment = np.zeros((inputs.shape[1],) * 2, np.float32, order="F")
    for rows, slab in slabs(inputs):
        slab[~usable[rows]] = 0
        slab *= factors[rows, None]
        moment = blas.ssyrk(1.0, slab.T, beta=1.0, c=moment, overwrite_c=True)
    _mirror_upper(moment)
    return moment.T


def _mirror_upper(square: np.ndarray, step: int = 256) -> None:
    for start in range(0, len(square), step):
        stop = start + step
        square[start:stop, start:stop] += np.triu(square[start:stop, start:stop], 1).T
        square[stop:, start:stop] = square[start:stop, stop:].T
