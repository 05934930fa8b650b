"""The repulsive core of a model that taut trained.

It is the ZBL potential, switched on smoothly inside a radius that lies below every distance in the training data. So
it changes no fitted energy. The model's `floor` keeps the learned part bounded there, which lets the core win.
"""

import numpy as np
from ase.data import atomic_numbers, covalent_radii

from taut.potential.model import Model

_WEIGHTS, _RATES = np.array([[0.18175, 0.50986, 0.28022, 0.028171], [3.1998, 0.94229, 0.4029, 0.20162]])
_ONSET = 0.25  # The share of the radius over which the core is switched on.


def guards_of(model: Model, rows: np.ndarray) -> np.ndarray | None:
    """[centre][neighbour][closest distance in training, radius, strength, inverse screening length]"""
    if "closest" not in model.weights:
        return None
    closest = model["closest"][np.ix_(rows, rows)] * (1 - 1e-6)  # Rounding must not put a training frame outside.
    numbers = np.array([atomic_numbers[model.architecture.elements[row]] for row in rows])
    radius = np.minimum(0.97 * closest, 0.8 * np.add.outer(covalent_radii[numbers], covalent_radii[numbers]))
    inverse_screening = np.add.outer(numbers**0.23, numbers**0.23) / (0.88534 * 0.5291772109)
    return np.stack([closest, radius, 14.3996 * np.outer(numbers, numbers), inverse_screening], axis=-1)


def repulsion(guards: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The energy of each pair, and its derivative."""
    _, radius, strength, inverse_screening = guards.T
    rates = np.outer(inverse_screening, _RATES)
    terms = (strength / distances)[:, None] * _WEIGHTS * np.exp(-rates * distances[:, None])
    energy, slope = terms.sum(axis=1), -(terms * (rates + 1 / distances[:, None])).sum(axis=1)
    t = np.clip((1 - distances / radius) / _ONSET, 0, 1)
    on, on_slope = t**3 * (10 - 15 * t + 6 * t**2), -30 * t**2 * (1 - t) ** 2 / (_ONSET * radius)
    return energy * on, slope * on + energy * on_slope
