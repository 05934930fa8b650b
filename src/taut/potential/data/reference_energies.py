"""Fit one reference energy (E0) for each element, robustly, so that a few wrong energies do not move them."""

from collections.abc import Sequence

import numpy as np

_PRECISION = 1e-4  # eV/atom.
_HUBER_WIDTH = 5.0  # The loss is linear for errors above this multiple of the median error.
_MAX_ROUNDS = 200


def element_shares(numbers: Sequence[np.ndarray]) -> np.ndarray:
    """Return each frame's atomic fractions as [frame][element], for the elements that occur in any frame."""
    counts = np.array([np.bincount(own, minlength=119) for own in numbers])
    return np.asarray(counts[:, counts.any(axis=0)] / counts.sum(axis=1, keepdims=True))


def fit_constants(
    shares: np.ndarray, energies: np.ndarray, weights: np.ndarray | float = 1.0, least_width: float = 0.0
) -> np.ndarray:
    """Return the constants that best fit the per-atom `energies`, under the Huber loss.

    This is least squares if no error stands out. The width of the loss comes from a fit of least absolute errors,
    and is at least `least_width`, in eV/atom.
    """
    basis, sizes, directions = np.linalg.svd(shares, full_matrices=False)
    kept = sizes > 1e-6 * sizes[0]  # Elements that always come in one ratio cannot be told apart.
    basis = basis[:, kept]

    def refined(solution: np.ndarray, width: float) -> np.ndarray:
        for _ in range(_MAX_ROUNDS):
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
