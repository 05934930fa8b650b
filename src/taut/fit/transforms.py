"""Choosing an input transform that makes a matrix easy to round."""

import numpy as np

from taut.formats.transform import Transform
from taut.store.tensor_file import BF16


def balancing_transform(weight_energy: np.ndarray, input_energy: np.ndarray | None, block: int) -> Transform:
    """Scales each channel so that its weights and its inputs are equally large, then mixes channels.

    After mixing, rounding error grows with (total weight energy) x (total input energy), and these scales make
    that product least. Their signs are random, so that no regular pattern survives the Hadamard transform.
    """
    if input_energy is None:
        input_energy = np.ones_like(weight_energy)
    scales = (_relative(weight_energy) / _relative(input_energy)) ** 0.25
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(scales))
    return Transform((scales * signs).astype(BF16).astype(np.float32), block)


def _relative(energy: np.ndarray) -> np.ndarray:
    """A channel that calibration found silent may speak later, so none counts as much quieter than the rest."""
    energy = energy.astype(np.float64)
    typical = np.median(energy) or energy.mean() or 1.0
    return np.asarray(energy / typical + 0.01)


def transform_moment(moment: np.ndarray, transform: Transform) -> np.ndarray:
    """The second moment of the transformed inputs."""
    return transform.apply(transform.apply(moment).T)
