"""Fitting one constant energy for each element, so that a few wrong energies do not move the constants."""

from collections.abc import Sequence

import numpy as np

_PRECISION = 1e-4  # eV/atom.
_HUBER_WIDTH = 5.0  # In median errors. A larger error pulls on the fit no harder than one of this size.
_MOST_ROUNDS = 200


def element_shares(numbers: Sequence[np.ndarray]) -> np.ndarray:
    """Return [frame][element]: the share of each frame's atoms, for the elements that occur in any of them."""
    counts = np.array([np.bincount(own, minlength=119) for own in numbers])
    return np.asarray(counts[:, counts.any(axis=0)] / counts.sum(axis=1, keepdims=True))


def fit_constants(
    shares: np.ndarray, energies: np.ndarray, weights: np.ndarray | float = 1.0, least_width: float = 0.0
) -> np.ndarray:
    """Return the constants that best give the `energies` for each atom, by Huber's loss.

    This is least squares if no error stands out. The width of the loss comes from a fit of least absolute errors,
    and is at least `least_width`, in eV/atom.
    """
    basis, sizes, directions = np.linalg.svd(shares, full_matrices=False)
    kept = sizes > 1e-6 * sizes[0]  # Elements that always come in one ratio cannot be told apart.
    basis = basis[:, kept]

    def refined(solution: np.ndarray, width: float) -> np.ndarray:
        for _ in range(_MOST_ROUNDS):
            errors = energies - basis @ solution
            weighted = basis.T * (weights / np.maximum(np.abs(errors), width))
            step = np.linalg.lstsq(weighted @ basis, weighted @ errors)[0]
            solution = solution + step
            if np.abs(basis @ step).max() < _PRECISION / 10:
                break
        return solution

    rough = refined(np.zeros(basis.shape[1]), _PRECISION)
    width = max(_HUBER_WIDTH * float(np.median(np.abs(energies - basis @ rough))), least_width, _PRECISION)
    return np.asarray(directions[kept].T @ (refined(rough, width) / sizes[kept]))
