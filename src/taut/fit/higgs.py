"""Implement HIGGS: a Hadamard transform makes weights normal, so one grid that is optimal for that fits them all."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.special import ndtri

from taut.fit.conversion import divided, in_groups, to_half
from taut.fit.method import Method, Site
from taut.fit.rotated import BLOCKS, GROUPS
from taut.fit.rounding import matrix_scale
from taut.fit.statistics import largest_size
from taut.fit.transforms import random_signs, transform_rows
from taut.formats.grouped import Grid, GroupedMatrix, pack_pairs, pack_scales
from taut.formats.tiles import pack_codes
from taut.formats.transform import Transform
from taut.store.slabs import slabs

_TOP_LEVEL = 63
_CELLS = 384  # The table that finds the nearest point has this many cells along each axis, two for each level.


def _normal_points(count: int, dimensions: int) -> np.ndarray:
    """Return points that are evenly spread in probability: quantiles on a line, or a sunflower spiral in the plane."""
    shares = (np.arange(count) + 0.5) / count
    if dimensions == 1:
        return np.asarray(ndtri(shares)[:, None])
    angles = np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.asarray(np.sqrt(-2 * np.log1p(-shares))[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1))


@functools.cache
def normal_grid(bits: int, dimensions: int) -> tuple[np.ndarray, float, np.ndarray]:
    """Return Lloyd's points as integers, the integer steps in a standard deviation, and each cell's nearest point."""
    count = 1 << bits * dimensions
    # The best density of points is that of a wider normal distribution. The samples are as wide, so that the outer
    # cells have some, and are weighted to make up for it.
    widening = 1 + 2 / dimensions
    points, samples = (_normal_points(size, dimensions) * np.sqrt(widening) for size in (count, 1 << 15))
    weights = np.exp(-np.square(samples).sum(axis=1) * (1 - 1 / widening) / 2)
    for _ in range(30):
        nearest = KDTree(points).query(samples)[1]
        masses, *sums = (np.bincount(nearest, weights * axis, count) for axis in (1, *samples.T))
        points = np.stack(sums, axis=1) / masses[:, None]
    unit = _TOP_LEVEL / float(np.abs(points).max())
    levels = np.rint(points * unit).astype(int)
    centres = np.stack(np.meshgrid(*[(np.arange(_CELLS) + 0.5 - _CELLS / 2) / 2] * dimensions, indexing="ij"), axis=-1)
    return levels, unit, KDTree(levels).query(centres)[1].astype(np.uint8)


@dataclass(frozen=True)
class Higgs(Method):
    """HIGGS, with its points rounded to integers from -63 to 63 for the int8 kernel."""

    bits: int = 4
    paired: bool = True
    group: int = 256
    block: int = 512

    def __post_init__(self) -> None:
        self.require("bits", range(2, 5))
        self.require("group", GROUPS)
        self.require("block", BLOCKS)

    @property
    def allows_look_up(self) -> bool:
        return True

    def fit(self, weights: np.ndarray, site: Site) -> GroupedMatrix:
        (outputs, inputs), (levels, unit, nearest) = weights.shape, normal_grid(self.bits, 1 + self.paired)
        grid = Grid(self.bits, self.group, tuple(levels.T.ravel().tolist()), self.paired)
        transform = site.share((Higgs, self.block), lambda: Transform(random_signs(inputs), self.block))
        scale, codes, scales = matrix_scale(largest_size(weights) / unit / 256), [], []
        for _, slab in slabs(weights):
            mixed = transform_rows(slab / np.float32(scale), transform, site.device)
            groups, counts = in_groups(mixed, self.group), np.bincount(np.arange(mixed.shape[1]) // self.group)
            steps = to_half(np.sqrt(np.square(groups).sum(axis=2) / counts) / unit)
            places = 2 * divided(groups, steps[..., None]).reshape(len(slab), -1)[:, : mixed.shape[1]] + _CELLS / 2
            cells = np.clip(places, 0, _CELLS - 1).astype(np.int16)
            if self.paired:
                pairs = cells.reshape(len(slab), -1, 2, 4)
                codes.append(pack_pairs(nearest[pairs[:, :, 0], pairs[:, :, 1]].reshape(len(slab), -1), self.bits))
            else:
                codes.append(pack_codes(nearest[cells], self.bits))
            scales.append(pack_scales(steps))
        return GroupedMatrix(outputs, inputs, grid, scale, np.concatenate(codes), np.concatenate(scales), transform)
