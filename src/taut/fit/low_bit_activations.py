"""Quantize activations, too, to fewer than 8 bits. A CPU multiplies them as int8, so that saves no time."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from taut.fit.gptq import Feedback, error_feedback
from taut.fit.method import Method, Site
from taut.fit.rotated import DAMPING, GROUPS, Rotated
from taut.fit.rounding import quantize
from taut.formats.composite import Chain, Gather
from taut.formats.grouped import Grid
from taut.formats.matrix import Matrix
from taut.formats.transform import Transform, pad_square
from taut.kernels.device import Device

# A group ends with three float operations for each output; they may take an eighth of the integer work's time.
_INPUTS_FOR_EACH_RATIO = 24


def group_for_ratio(ratio: float) -> int:
    """Return the smallest group whose rescaling stays cheap, given integer throughput over float throughput."""
    return next((group for group in (32, 64, 128) if group >= _INPUTS_FOR_EACH_RATIO * ratio), 256)


@functools.cache
def measured_ratio(device: Device) -> float:
    return device.arithmetic_peak(integer=True) / device.arithmetic_peak(integer=False)


@dataclass(frozen=True)
class NarrowInputs(Method):
    """The default method with low-bit activations, in the group size that suits this machine's arithmetic."""

    bits: int = 4
    input_bits: int = 4

    def __post_init__(self) -> None:
        self.require("bits", range(2, 9))
        self.require("input_bits", range(2, 9))

    @property
    def needs_inputs(self) -> bool:
        return True

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        method = Rotated(self.bits, group_for_ratio(measured_ratio(site.device)))
        return replace(method.fit(weights, site), input_bits=self.input_bits)


@dataclass(frozen=True)
class OutlierBlocks(Method):
    """A method that moves outlier channels to the front. Only the groups that hold them get 8-bit activations."""

    bits: int = 4
    input_bits: int = 4
    group: int = 128
    threshold: float = 2.0  # A channel is an outlier beyond this multiple of the median RMS.

    def __post_init__(self) -> None:
        self.require("bits", range(2, 9))
        self.require("input_bits", range(2, 9))
        self.require("group", GROUPS)
        self.require_between("threshold", 0, 1e9)

    @property
    def needs_inputs(self) -> bool:
        return True

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        inputs, order = weights.shape[1], np.argsort(-site.input_sizes, kind="stable")

        def feedback() -> Feedback:
            moment = pad_square(site.moment[order][:, order])
            return error_feedback(moment, self.group, site.damping(DAMPING, inputs), site.name)

        grid, unchanged = Grid.of_integers(self.bits, self.group), Transform(np.ones(inputs, np.float32), 1)
        packed = quantize(
            weights[:, order], grid, unchanged, site.share((OutlierBlocks, self.group), feedback), 16, site.device
        )
        wide_groups = -(-int(np.count_nonzero(site.input_sizes > self.threshold)) // self.group)
        narrow = replace(packed, transform=None, input_bits=self.input_bits, wide_groups=wide_groups)
        return Chain.of(Gather.of(order, inputs), narrow)
