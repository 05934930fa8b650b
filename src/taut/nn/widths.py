"""List the methods that a module's budget chooses among."""

from dataclasses import dataclass, replace

import numpy as np

from taut.fit.method import Site
from taut.fit.rotated import Rotated
from taut.formats.grouped import GroupedMatrix
from taut.recipes.allocator import SCALAR_OPTIONS, Widths
from taut.store.dtypes import widen

# A second-order estimate is too low for errors as large as those of 2 bits. This factor was tuned on ViT, which
# the benchmarks of budgets therefore leave out.
_TWO_BIT_PENALTY = 3.0
_MOST_GAIN = 1.25


@dataclass(frozen=True)
class Unbiased(Rotated):
    """The default method, with the result scaled so that the layer's output keeps its size.

    Quantizing for the least squared error shrinks a matrix, by 11% at 2 bits. That error has the same sign in every
    layer, so it adds up far faster than a budget's estimate, which takes the layers' errors to be independent.
    """

    def fit(self, weights: np.ndarray, site: Site) -> GroupedMatrix:
        matrix, original = super().fit(weights, site), widen(weights)
        weighted = original if site.inputs is None else original @ (site.moment / (site.moment.max() or 1))
        wanted, found = (np.einsum("oi,oi->", weighted, w, dtype=np.float64) for w in (original, matrix.decode()))
        gain = np.clip(wanted / found, 1, _MOST_GAIN) if 0 < found < np.inf else 1
        return replace(matrix, scale=float(np.float32(matrix.scale * gain)))


MODULE_WIDTHS = Widths(
    {Unbiased(method.bits): _TWO_BIT_PENALTY if method.bits == 2 else 1.0 for method in SCALAR_OPTIONS},
    Rotated(4, scale_tries=2),
)
