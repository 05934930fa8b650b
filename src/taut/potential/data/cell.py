"""Prepare a cell for the neighbour search, which needs a full basis with as little skew as possible."""

import numpy as np
from ase import Atoms

from taut.errors import InputError


def volume_of(atoms: Atoms) -> float:
    """Return the cell's volume, or zero if it lacks three independent vectors."""
    volume = abs(float(np.linalg.det(np.nan_to_num(atoms.cell.array, posinf=0, neginf=0))))
    return volume if volume > 1e-9 else 0.0


def _complete(vectors: np.ndarray, periodic: np.ndarray) -> np.ndarray:
    """Give each non-periodic direction a unit vector at right angles to the periodic ones, ignoring the cell's."""
    if periodic.all():
        return vectors
    basis = np.eye(3)
    if periodic.any():
        basis[periodic] = vectors[periodic]
        basis[~periodic] = np.linalg.svd(vectors[periodic])[2][periodic.sum() :]
    return basis


class SearchBasis:
    """A reduced cell. It keeps its choice of lattice vectors under small changes, so the neighbour list stays valid."""

    def __init__(self) -> None:
        self._key = b""
        self._basis = np.eye(3)
        self._chosen_for = np.full((3, 3), np.inf)
        self._change = np.eye(3)

    def of(self, cell: np.ndarray, periodic: np.ndarray) -> np.ndarray:
        key = cell.tobytes() + periodic.tobytes()
        if key != self._key:
            vectors = np.where(periodic[:, None], cell, 0.0)
            _check(vectors, periodic)
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            if (np.abs(vectors - self._chosen_for) > 0.05 * lengths).any():
                self._chosen_for, self._change = vectors, _reduction(vectors, periodic)
            self._key, self._basis = key, np.ascontiguousarray(_complete(self._change @ vectors, periodic))
        return self._basis


def _check(vectors: np.ndarray, periodic: np.ndarray) -> None:
    if not (np.abs(vectors) < 1e8).all():
        raise InputError(f"The cell is {vectors.tolist()}; expected finite lengths. Check the structure.")
    if periodic.any() and np.linalg.svd(vectors[periodic], compute_uv=False)[-1] < 1e-6:
        axes = ", ".join(np.array(["a", "b", "c"])[periodic])
        raise InputError(
            f"The structure is periodic along {axes}, but those cell "
            "vectors are zero or lie in one plane or line. Give it a cell, or set pbc to False."
        )


def _reduction(vectors: np.ndarray, periodic: np.ndarray) -> np.ndarray:
    """Return the integer combinations of the vectors that are short and nearly at right angles."""
    change, axes = np.eye(3), np.flatnonzero(periodic)
    while True:
        before = change.copy()
        for axis in axes if len(axes) > 1 else ():
            current, others = change @ vectors, axes[axes != axis]
            steps = [np.linalg.lstsq(current[others].T, current[axis])[0].round() @ change[others]]
            steps += [np.round(current[axis] @ current[k] / (current[k] @ current[k])) * change[k] for k in others]
            lengths = np.linalg.norm((change[axis] - steps) @ vectors, axis=1)
            if lengths.min() < 0.999 * np.linalg.norm(current[axis]):
                change[axis] -= steps[lengths.argmin()]
        if (change == before).all():
            return change
