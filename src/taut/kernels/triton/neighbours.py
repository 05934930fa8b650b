"""Build a neighbour list with a skin in GPU memory.

Periodic images are explicit sites (ghost atoms). Twin: ASE's neighbour search.
"""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from taut.kernels.triton.launcher import Launcher

_MAX_IMAGES = 1 << 17
_MAX_CANDIDATES = 1 << 19  # One atom may have this many candidate neighbours.
_CANDIDATES_AT_ONCE = 1 << 24


class TooDenseError(Exception):
    """An atom has too many neighbours. The argument is its index."""


class NeighbourList:
    """A list in which `listed[starts[atom]:starts[atom + 1]]` are an atom's neighbouring sites.

    The first sites are the atoms themselves.
    """

    def __init__(self, launcher: Launcher, cutoff: float) -> None:
        self._launcher, self._cutoff, self.builds = launcher, cutoff, 0
        self._built_for: tuple[Tensor, np.ndarray, np.ndarray, float] | None = None

    def update(self, positions: Tensor, cell: np.ndarray, periodic: np.ndarray, skin: float, rebuild: bool) -> Tensor:
        """Rebuild the list if needed, and return the positions of the sites."""
        if rebuild or not self._is_valid(positions, cell, periodic):
            self._built_for = None
            self._add_images(positions, cell, periodic, self._cutoff + skin)
            self._search(self._sites(positions, cell), len(positions), self._cutoff + skin)
            self._built_for, self.builds = (
                (positions, cell.copy(), periodic.copy(), self._cutoff + skin),
                self.builds + 1,
            )
        return self._sites(positions, cell)

    def _sites(self, positions: Tensor, cell: np.ndarray) -> Tensor:
        return torch.addmm(positions[self.owners], self._shifts, self._launcher.upload(cell))

    def _is_valid(self, positions: Tensor, cell: np.ndarray, periodic: np.ndarray) -> bool:
        """Return whether the list is still valid: strain plus twice the largest displacement must fit in the skin."""
        if not self._built_for:
            return False
        old, old_cell, old_periodic, reach = self._built_for
        if len(old) != len(positions) or (old_periodic != periodic).any():
            return False
        strain = np.linalg.solve(old_cell, cell)
        motion = float((positions - old @ self._launcher.upload(strain)).norm(dim=1).max())
        return bool(np.linalg.svd(strain, compute_uv=False)[-1] * reach - 2 * motion >= self._cutoff)

    def _add_images(self, positions: Tensor, cell: np.ndarray, periodic: np.ndarray, reach: float) -> None:
        inverse_cell = np.linalg.inv(cell)
        margins = reach * np.linalg.norm(inverse_cell, axis=0) * periodic
        if np.prod(2 * np.ceil(margins) + 1) > _MAX_IMAGES:
            raise TooDenseError(0)
        fractions = positions @ self._launcher.upload(inverse_cell)
        shifts, owners = (
            -fractions.floor() * self._launcher.upload(periodic),
            torch.arange(len(positions)).to(positions.device),
        )
        for axis in np.flatnonzero(periodic).tolist():
            steps = self._launcher.upload(
                np.array([s * n for n in range(1, math.ceil(margins[axis]) + 1) for s in (-1.0, 1.0)])
            )
            distances = ((fractions[owners, axis] + shifts[:, axis])[:, None] + steps - 0.5).abs()
            copied, taken = torch.nonzero(distances <= 0.5 + margins[axis], as_tuple=True)
            shifts, owners = torch.cat([shifts, shifts[copied]]), torch.cat([owners, owners[copied]])
            shifts[len(shifts) - len(copied) :, axis] += steps[taken]
        self._shifts, self.owners = shifts, owners.int()

    def _search(self, sites: Tensor, atoms: int, reach: float) -> None:
        """Find the neighbours.

        Sites are sorted by bin, so the 27 bins around an atom are 9 contiguous runs, and empty space costs nothing.
        """
        keys, sizes = torch.zeros_like(sites[:, 0], dtype=torch.int64), []
        for coordinates in sites.T:
            bins, ranks = torch.unique((coordinates / reach).floor(), return_inverse=True)
            sizes.append(len(bins) + 2)
            keys = keys * sizes[-1] + ranks + 1
        if math.prod(sizes) >> 63:
            raise MemoryError
        ordered, order = keys.sort(stable=True)
        runs = np.array([(x * sizes[1] + y) * sizes[2] for x, y in itertools.product((-1, 0, 1), repeat=2)])
        middles = keys[:atoms, None] + self._launcher.upload(runs)
        firsts = torch.searchsorted(ordered, middles - 1)
        lengths = torch.searchsorted(ordered, middles + 2) - firsts
        most, densest = lengths.sum(1).max(0)
        if int(most) > _MAX_CANDIDATES:
            raise TooDenseError(int(densest))
        counts, listed, tile = [], [], _CANDIDATES_AT_ONCE // int(most)
        for start in range(0, atoms, tile):
            own = lengths[start : start + tile].ravel()
            run = torch.repeat_interleave(own)
            skipped = firsts[start : start + tile].ravel() - (own.cumsum(0) - own)
            centres, others = start + run // 9, order[skipped[run] + torch.arange(len(run), device=run.device)]
            near = ((sites[others] - sites[centres]).square().sum(1) <= reach**2) & (others != centres)
            counts.append(torch.bincount(centres[near] - start, minlength=len(own) // 9))
            listed.append(others[near].int())
        self.starts = torch.cat([keys.new_zeros(1), *counts]).cumsum(0)
        self.listed = torch.cat([*listed, self.owners[:1]])  # An empty tensor would have no address.
