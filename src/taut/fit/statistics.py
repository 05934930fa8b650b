"""Compute GPTQ's Hessian, and the other statistics of weights and activations that the methods need."""

import numpy as np

from taut.kernels.device import Device
from taut.kernels.program import Record, floats
from taut.store.slabs import slabs

_USUAL_LENGTH = 4096.0  # Rows are scaled to about this, which keeps their int8 scales inside fp16's range.


def largest_size(weights: np.ndarray) -> float:
    return max(float(max(slab.max(), -slab.min())) for _, slab in slabs(weights))


def column_energy(weights: np.ndarray) -> np.ndarray:
    """Return the sum of squares of each column, in float64."""
    energy = np.zeros(weights.shape[1])
    for _, slab in slabs(weights):
        peak = max(slab.max(), -slab.min(), np.float32(1e-30))
        slab /= peak
        energy += np.einsum("ij,ij->j", slab, slab).astype(np.float64) * float(peak) ** 2
    return energy


def row_factors(inputs: np.ndarray, cap: float) -> np.ndarray:
    """Return a factor for each row. All are equal, except that no row may exceed `cap` times the median length.

    A few tokens carry activations hundreds of times the usual size. At full weight they would set the damping and
    the channel scales alone. Rows that are not finite get zero.
    """
    lengths = np.sqrt(np.einsum("ij,ij->i", inputs, inputs))
    usable = np.isfinite(lengths) & (lengths > 0)
    factors = np.zeros(len(inputs), np.float32)
    if usable.any():
        factors[usable] = _USUAL_LENGTH * np.minimum(1 / np.median(lengths[usable]), cap / lengths[usable])
    return factors


def second_moment(inputs: np.ndarray, factors: np.ndarray, device: Device) -> np.ndarray:
    """Return the Hessian X^T X, where X is the rows times their factors.

    X is rounded to int8, which adds far less noise than damping does. Twin: taut.fit.reference.second_moment.
    """
    rows, columns = inputs.shape
    moment = np.zeros((columns, columns), np.float32)
    arrays = {"values": floats(inputs), "factors": floats(factors)}
    device.run_job(Record("moment", {"rows": rows, "columns": columns}, arrays, {"moment": moment}))
    return moment
