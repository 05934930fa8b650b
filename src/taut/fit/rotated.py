"""Implement the method of the `q` recipes: scale the channels, rotate them, and quantize with GPTQ."""

from dataclasses import dataclass

import numpy as np

from taut.fit.gptq import Feedback, error_feedback, no_feedback
from taut.fit.method import Quantizer, Site
from taut.fit.rounding import LONGEST_SCALE, quantize
from taut.fit.transforms import balancing_transform, transform_moment
from taut.formats.grouped import MAX_GROUP, Grid, GroupedMatrix
from taut.formats.numbers import bipolar_levels
from taut.formats.transform import UNIT_INPUTS, Transform, padded

# Near the Lloyd-Max levels of a normal distribution, which is what weights look like after a Hadamard transform.
# They lean a little to one side, so that a negative scale gives the search a different grid to try.
GAUSSIAN_LEVELS = {
    2: (-64, -22, 12, 52),
    3: (-64, -39, -22, -8, 5, 18, 33, 54),
    4: (-64, -50, -40, -31, -24, -17, -11, -5, 2, 8, 14, 21, 28, 37, 47, 61),
}
GROUPS = range(UNIT_INPUTS, MAX_GROUP + 1, UNIT_INPUTS)
BLOCKS = [1 << power for power in range(5, 13)]
DAMPING = 0.03
LOOKED_UP_DAMPING = 0.5  # A tied head is also an embedding, whose rows must stay close to the original weights.


@dataclass(frozen=True)
class Rotated(Quantizer):
    """Channel scaling and a block Hadamard transform, then GPTQ error feedback (Frantar et al., 2022).

    Unlike the paper, columns are sorted only within and by whole groups, the levels need not be evenly spaced,
    and a group's scale is chosen by running the feedback once for each candidate.
    """

    bits: int
    group: int = 128
    block: int = 128
    scale_tries: int = 16
    calibrated: bool = True
    bipolar: bool = False  # The levels are the odd integers.

    def __post_init__(self) -> None:
        self.require("bits", self.widths)
        self.require("group", GROUPS)
        self.require("block", BLOCKS)
        self.require_between("scale_tries", 1, 256)

    @property
    def widths(self) -> range:
        return range(1, 5) if self.bipolar else range(2, 9)

    @property
    def grid(self) -> Grid:
        odd = tuple(map(int, bipolar_levels(self.bits)))
        return Grid(self.bits, self.group, odd if self.bipolar else GAUSSIAN_LEVELS.get(self.bits, ()))

    def fit(self, weights: np.ndarray, site: Site) -> GroupedMatrix:
        key = (Rotated, self.group, self.block, self.calibrated)
        transform, feedback = site.share(key, lambda: self._prepare(site))
        return quantize(weights, self.grid, transform, feedback, self.scale_tries, site.device)

    def blank(self, outputs: int, inputs: int, transform: Transform) -> GroupedMatrix:
        """Return a matrix without values, which takes at least as much of a file as the fitted one will."""
        codes, scales = self.grid.shapes(outputs, inputs)
        blanks = np.broadcast_to(np.uint8(0), codes), np.broadcast_to(np.float16(0), scales)
        return GroupedMatrix(outputs, inputs, self.grid, LONGEST_SCALE, *blanks, transform)

    def _prepare(self, site: Site) -> tuple[Transform, Feedback]:
        energy = site.weight_energy
        if site.inputs is None or not self.calibrated:
            return balancing_transform(energy, None, self.block), no_feedback(padded(len(energy)))
        transform = balancing_transform(energy, site.moment.diagonal(), self.block)
        moment = transform_moment(site.moment, transform, site.device)
        damping = site.damping(LOOKED_UP_DAMPING if site.looked_up else DAMPING, len(moment))
        return transform, error_feedback(moment, self.group, damping, site.name)
