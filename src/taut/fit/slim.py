"""Implement SLIM: quantize with one scale, prune by Wanda's score, and correct both errors with a low-rank term."""

from dataclasses import dataclass

import numpy as np

from taut.fit.factoring import balanced, store_factor, truncate
from taut.fit.method import Method, Site
from taut.fit.pruning import Pattern, Sparse
from taut.fit.rounding import normalized
from taut.formats.composite import Blocks, Chain
from taut.formats.matrix import Matrix

_BINS = 4096
_GROUP = 128  # Every group has the same scale; only the inputs' scales differ.


def tensor_step(rows: np.ndarray, top: int) -> float:
    """Return the step with the least rounding and clipping error, from a coarse and then a fine histogram search."""
    peak = float(np.abs(rows).max()) or 1.0
    counts, edges = np.histogram(np.abs(rows), _BINS, (0, peak))
    sizes = (edges[:-1] + edges[1:]) / 2

    def best(steps: np.ndarray) -> float:
        errors = np.minimum(np.rint(sizes / steps[:, None]), top) * steps[:, None] - sizes
        return float(steps[(np.square(errors) @ counts).argmin()])

    return best(best(np.geomspace(1e-3, 1, 60) * peak / top) * np.linspace(0.88, 1.12, 25))


@dataclass(frozen=True)
class Slim(Method):
    pattern: str = "2:4"
    bits: int = 4
    rank_share: float = 0.1  # The rank is this share of the matrix's smaller side.
    factor_bits: int = 8

    def __post_init__(self) -> None:
        Pattern.parse(self.pattern)
        self.require("bits", (4, 8))
        self.require_between("rank_share", 0, 1)
        self.require("factor_bits", range(2, 9))

    @property
    def needs_inputs(self) -> bool:
        return True

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        (rows, scale), top, sizes = normalized(weights), (1 << self.bits - 1) - 1, site.input_sizes
        step = np.float32(tensor_step(rows, top))

        def rounded(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.clip(np.rint(values / step), -top, top))

        kept = Pattern.parse(self.pattern).choose(np.abs(rounded(rows)) * sizes)
        rank = max(1, round(self.rank_share * min(rows.shape)))
        left, right = balanced(*adapter(rows - rounded(rows) * kept * step, sizes, rank), sizes)
        steps = np.ones((len(rows), -(-rows.shape[1] // _GROUP)))
        sparse = Sparse(rounded(rows - left @ right) * kept, kept, steps, self.bits, _GROUP, scale * float(step), None)
        factors = (store_factor(factor, self.factor_bits, site) for factor in (right, left * np.float32(scale)))
        return Blocks.of((0, 0, sparse.pack()), (0, 0, Chain.of(*factors)))


def adapter(error: np.ndarray, sizes: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the low-rank factors that leave the least error when each input is weighted by its size."""
    return truncate(error, error * sizes, rank)
