"""Compute the ZBL (Ziegler-Biersack-Littmark) repulsion, which taut adds to the models that it trains.

It is switched on smoothly inside a radius below every distance in the training data, so it changes no fitted energy.
The model's `floor` keeps the learned energy bounded there, so the repulsion dominates.
"""

import numpy as np
from ase.data import atomic_numbers, covalent_radii

from taut.potential.model import Model

_WEIGHTS, _RATES = np.array([[0.18175, 0.50986, 0.28022, 0.028171], [3.1998, 0.94229, 0.4029, 0.20162]])
_ONSET = 0.25  # The repulsion is switched on over this fraction of the radius.


def zbl_parameters(model: Model, rows: np.ndarray) -> np.ndarray | None:
    """Return four numbers for each [centre][neighbour] pair of elements, or None for a model without ZBL.

    They are the closest distance in training, the switching radius, the strength and the inverse screening length.
    """
    if "closest" not in model.weights:
        return None
    closest = model["closest"][np.ix_(rows, rows)] * (
        1 - 1e-6
    )  # Rounding must not make a training pair look too close.
    numbers = np.array([atomic_numbers[model.architecture.elements[row]] for row in rows])
    radius = np.minimum(0.97 * closest, 0.8 * np.add.outer(covalent_radii[numbers], covalent_radii[numbers]))
    inverse_screening = np.add.outer(numbers**0.23, numbers**0.23) / (0.88534 * 0.5291772109)
    return np.stack([closest, radius, 14.3996 * np.outer(numbers, numbers), inverse_screening], axis=-1)


def repulsion(parameters: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the energy of each pair and its derivative."""
    _, radius, strength, inverse_screening = parameters.T
    rates = np.outer(inverse_screening, _RATES)
    terms = (strength / distances)[:, None] * _WEIGHTS * np.exp(-rates * distances[:, None])
    energy, slope = terms.sum(axis=1), -(terms * (rates + 1 / distances[:, None])).sum(axis=1)
    t = np.clip((1 - distances / radius) / _ONSET, 0, 1)
    switch, switch_slope = t**3 * (10 - 15 * t + 6 * t**2), -30 * t**2 * (1 - t) ** 2 / (_ONSET * radius)
    return energy * switch, slope * switch + energy * switch_slope
