"""Build sample structures on which to measure a model."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from taut.potential.model import Model

COPPER_SPACING = 3.615
_FCC = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2


def usual_elements(model: Model, count: int) -> list[str]:
    """Pick elements to test with, common ones first. Skip those that the model was probably not trained on."""
    trained = [symbol for symbol in model.architecture.elements if symbol not in model.unfitted_elements]
    common = [symbol for symbol in ("Cu", "O", "Si", "H", "Fe", "C", "Li", "Al") if symbol in trained]
    return list(dict.fromkeys(common + trained))[:count]


def rattled_crystal(
    symbols: Sequence[str], atoms: int, spacing: float = COPPER_SPACING, rattle: float = 0.08, seed: int = 0
) -> Atoms:
    """Build an fcc solid solution of about this many atoms. The default rattle matches copper at room temperature."""
    side = max(1, round((atoms / 4) ** (1 / 3)))
    counts = np.array([side, side, max(1, round(atoms / 4 / side**2))])
    random = np.random.default_rng(seed)
    positions = (np.indices(tuple(counts)).reshape(3, -1).T[:, None] + _FCC).reshape(-1, 3) * spacing
    positions += random.normal(0, rattle, positions.shape)
    numbers = random.permutation(np.resize([atomic_numbers[symbol] for symbol in symbols], len(positions)))
    return Atoms(numbers=numbers, positions=positions, cell=counts * spacing, pbc=True)
