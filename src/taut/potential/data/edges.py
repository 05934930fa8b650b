"""Find a structure's edges: the ordered pairs of atoms within the cutoff, counting periodic images."""

import itertools
from typing import NamedTuple

import numpy as np
from ase import Atoms
from scipy.spatial import cKDTree

from taut.errors import InputError
from taut.potential.data.cell import SearchBasis

_MAX_IMAGES = 20_000


class Edges(NamedTuple):
    counts: np.ndarray  # Counts each atom's edges, which are consecutive.
    neighbours: np.ndarray
    offsets: np.ndarray

    @property
    def centres(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.counts)), self.counts)


def search_edges(atoms: Atoms, cutoff: float) -> Edges:
    if bad := np.flatnonzero(~(np.abs(atoms.positions) < 1e8).all(axis=1)).tolist():
        raise InputError(f"The position of atom {bad[0]} is not finite. Remove the frame.")
    basis = SearchBasis().of(atoms.cell.array, atoms.pbc)
    inverse_cell = np.linalg.inv(basis)
    fractions = atoms.positions @ inverse_cell
    fractions -= np.floor(fractions) * atoms.pbc
    margins = cutoff * np.linalg.norm(inverse_cell, axis=0) * atoms.pbc
    if np.prod(2 * np.ceil(margins) + 1) > _MAX_IMAGES:
        raise InputError("Its cell is far smaller than any material's. Check that it is in Å.")
    shifts = np.array(list(itertools.product(*(range(-reach, reach + 1) for reach in np.ceil(margins).astype(int)))))
    images = fractions + shifts[:, None]
    chosen, owners = np.nonzero(((np.abs(images - 0.5) <= 0.5 + margins) | ~atoms.pbc).all(axis=2))
    homes, sites = fractions @ basis, images[chosen, owners] @ basis
    pairs = cKDTree(homes).sparse_distance_matrix(cKDTree(sites), cutoff, output_type="ndarray")
    pairs = pairs[(owners[pairs["j"]] != pairs["i"]) | shifts[chosen[pairs["j"]]].any(axis=1)]
    if len(pairs) and (closest := pairs[pairs["v"].argmin()])["v"] < 0.01:
        raise InputError(f"Atoms {closest['i']} and {owners[closest['j']]} coincide. Remove the frame.")
    pairs = pairs[np.argsort(pairs["i"] * len(sites) + pairs["j"])]
    counts = np.bincount(pairs["i"], minlength=len(atoms)).astype(np.int32)
    return Edges(
        counts, owners[pairs["j"]].astype(np.int32), (sites[pairs["j"]] - homes[pairs["i"]]).astype(np.float32)
    )
