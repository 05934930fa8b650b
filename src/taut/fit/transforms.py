"""Choose and apply an input transform that makes a matrix easy to quantize."""

import numpy as np

from taut.formats.transform import Transform, padded
from taut.kernels.device import Device
from taut.kernels.program import Record, floats
from taut.store.dtypes import to_bf16, widen


def balancing_transform(weight_energy: np.ndarray, input_energy: np.ndarray | None, block: int) -> Transform:
    """Return a transform that scales each channel so that its weights and inputs are equally large, then rotates.

    After the rotation, rounding error grows with (total weight energy) x (total input energy), and these scales
    minimize that product. Their signs are random, so that no regular pattern survives the Hadamard transform.
    """
    if input_energy is None:
        input_energy = np.ones_like(weight_energy)
    scales = (relative_energy(weight_energy) / relative_energy(input_energy)) ** 0.25
    return Transform(widen(to_bf16(scales * random_signs(len(scales)))), block)


def random_signs(count: int) -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], count).astype(np.float32)


def relative_energy(energy: np.ndarray) -> np.ndarray:
    """Return each channel's energy over the median, with a floor: one that calibration left idle may be used later."""
    energy = energy.astype(np.float64)
    typical = np.median(energy) or energy.mean() or 1.0
    return np.asarray(energy / typical + 0.01)


def transform_rows(rows: np.ndarray, transform: Transform, device: Device) -> np.ndarray:
    """Apply the transform to each row. Twin: Transform.apply."""
    result = np.empty((len(rows), padded(rows.shape[1])), np.float32)
    numbers = {"rows": float(len(rows)), "columns": rows.shape[1], "block": transform.block}
    arrays = {"values": floats(rows), "channel_scales": floats(transform.channel_scales)}
    device.run_job(Record("transform", numbers, arrays, {"transformed": result}))
    return result


def transform_moment(moment: np.ndarray, transform: Transform, device: Device) -> np.ndarray:
    """Return the Hessian of the transformed inputs."""
    half = transform_rows(moment, transform, device)
    transposed = np.empty(half.shape[::-1], np.float32)
    for start in range(0, len(half), 32):  # Transposing in strips is several times as fast as in one copy.
        transposed[:, start : start + 32] = half[start : start + 32].T
    del half
    return transform_rows(transposed, transform, device)
