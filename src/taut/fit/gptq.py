"""Prepare GPTQ's error feedback (Frantar et al., 2022), in a form that needs one Cholesky factor and no inverse.

Write the Hessian as H = U D U^T, with U unit upper triangular. The loss e H e^T of a row's error e is then the sum over
columns of D[j] (e[j] + sum over i < j of e[i] U[i, j])^2. So each column in turn is rounded toward the value that
cancels the errors made before it.

The Hessian comes from `Site.moment` in method.py. `search_codes` in rounding.py then runs the feedback, in the kernel
csrc/fitting/kernels/rounding.h.
"""

import warnings
from dataclasses import dataclass

import numpy as np

from taut.errors import TautWarning
from taut.fit import lapack


@dataclass(frozen=True)
class Feedback:
    order: np.ndarray  # Lists the columns in the order in which they are visited.
    weights: np.ndarray | None  # Holds U^T, as [visit][earlier visit].
    importance: np.ndarray  # Holds D, by visit.


def no_feedback(columns: int, order: np.ndarray | None = None) -> Feedback:
    return Feedback(np.arange(columns, dtype=np.int32) if order is None else order, None, np.ones(columns, np.float32))


def error_feedback(moment: np.ndarray, group: int | None, damping: float, name: str) -> Feedback:
    """Return the feedback in activation order. Without a `group`, the columns are visited in their stored order."""
    order = _visiting_order(moment.diagonal(), group) if group else np.arange(len(moment), dtype=np.int32)
    return feedback_in_order(moment, order, damping, name)


def feedback_in_order(moment: np.ndarray, order: np.ndarray, damping: float, name: str) -> Feedback:
    """Factor the Hessian, and raise the damping until that succeeds. Plain rounding is the last resort."""
    mean = float(moment.diagonal().mean(dtype=np.float64))
    if np.isfinite(mean) and mean > 0:
        for raised in (1, 10, 100):
            # LAPACK factors from the other end, hence the reversals.
            reverse = moment[order[::-1]].take(order[::-1], axis=1)
            reverse /= mean
            reverse.flat[:: len(order) + 1] += damping * raised
            factor = reverse.T.astype(np.float32, order="F", copy=False)
            is_factored = lapack.factor_in_place(factor)
            root = factor.diagonal()[::-1].copy()
            if is_factored and np.isfinite(root).all():
                if raised > 1:
                    _warn(f"The inputs of {name} are nearly singular, so its damping was raised {raised}-fold.")
                return Feedback(order, factor.T[::-1, ::-1] / root[:, None], root**2)
    _warn(f"The inputs of {name} gave no usable statistics, so it was rounded without error feedback.")
    return no_feedback(len(moment), order)


def _warn(problem: str) -> None:
    warnings.warn(f"{problem} More varied calibration text may help.", TautWarning, stacklevel=3)


def _visiting_order(energy: np.ndarray, group: int) -> np.ndarray:
    """Return GPTQ's activation order: columns with large inputs go first, while many others can absorb their error.

    A group stays together, so that its scale can be chosen when GPTQ reaches it.
    """
    groups = np.arange(len(energy)) // group
    group_energy = np.bincount(groups, energy) / np.bincount(groups)
    return np.lexsort((-energy, groups, -group_energy[groups])).astype(np.int32)
