"""Convert weights to number formats such as NF4, FP8 and MX, a group at a time and without calibration."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from taut.fit.method import Method, Site
from taut.fit.rotated import GROUPS
from taut.fit.rounding import matrix_scale
from taut.fit.statistics import largest_size
from taut.formats.grouped import Grid, GroupedMatrix, powers_of_two
from taut.formats.levels import HALF_UNIT, FloatGrid, LevelMatrix, pack_parameters
from taut.formats.matrix import Matrix
from taut.formats.numbers import nf4_levels, ocp_float_levels, posit_levels
from taut.formats.tiles import pack_codes
from taut.formats.transform import padded
from taut.store.slabs import slabs

FLOAT_GROUPS = range(HALF_UNIT, 4097, HALF_UNIT)
WHOLE_ROW = 0  # As a group size, this gives each row one scale.


def nearest_codes(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the code of each value's nearest level. A tie goes to the even code, and equal levels to the first."""
    rising, codes = np.unique(levels, return_index=True)
    middles = (rising[:-1] + rising[1:]) / 2
    middles = np.where(codes[1:] % 2 == 0, np.nextafter(middles, np.float32(-np.inf)), middles)
    return np.asarray(codes.astype(np.uint8)[np.searchsorted(middles, values)])


def divided(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return values / scales, with zero where a scale is zero, as rounding may leave it."""
    scales = scales.astype(np.float32)
    return np.asarray(values / np.where(scales == 0, np.float32(np.inf), scales))


def to_half(scales: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(scales, -65504, 65504), np.float16)


def in_groups(rows: np.ndarray, group: int) -> np.ndarray:
    """Return the rows as [output][group][input], padded with zeros."""
    width = -(-padded(rows.shape[1]) // group) * group
    return np.pad(rows, ((0, 0), (0, width - rows.shape[1]))).reshape(len(rows), -1, group)


def _peaks(groups: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(groups).max(axis=2, keepdims=True))


@dataclass(frozen=True)
class Conversion(Method):
    """A method that rounds each group to the nearest levels of a table, which a subclass supplies with its scales."""

    @abstractmethod
    def grid(self, inputs: int) -> FloatGrid:
        """Return the levels, the group size and the type of the scales, for rows of this length."""

    @abstractmethod
    def convert(self, groups: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the codes for weights of [output][group][input], then each stored parameter as [output][group][1]."""

    def tensor_scale(self, peak: float, levels: np.ndarray) -> float:
        return matrix_scale(peak / float(levels.max()) / 256)

    @property
    def allows_look_up(self) -> bool:
        return True

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        outputs, inputs = weights.shape
        grid = self.grid(inputs)
        scale, codes, scales = self.tensor_scale(largest_size(weights), grid.table), [], []
        for _, slab in slabs(weights):
            slab_codes, *parameters = self.convert(in_groups(slab / np.float32(scale), grid.group), grid.table)
            codes.append(pack_codes(slab_codes.reshape(len(slab), -1)[:, : padded(inputs)], grid.bits))
            scales.append(pack_parameters(*(parameter[..., 0] for parameter in parameters)))
        return LevelMatrix(outputs, inputs, grid, scale, np.concatenate(codes), np.concatenate(scales))


def float_grid(name: str, levels: np.ndarray, group: int, scaling: str) -> FloatGrid:
    return FloatGrid(name, len(levels).bit_length() - 1, group, tuple(levels.tolist()), scaling)


@dataclass(frozen=True)
class NormalFloat(Conversion):
    """QLoRA's NF4, without double quantization of its scales. A group never spans two rows."""

    group: int = 64

    def __post_init__(self) -> None:
        self.require("group", FLOAT_GROUPS)

    def grid(self, inputs: int) -> FloatGrid:
        return float_grid("NF4", nf4_levels(), self.group, "f32")

    def convert(self, groups: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, ...]:
        peaks = _peaks(groups)
        return nearest_codes(levels, divided(groups, peaks)), peaks


@dataclass(frozen=True)
class SmallFloat(Conversion):
    """A float format of 3 to 8 bits. The largest weight of a row, or of a group, becomes the largest level."""

    exponent_bits: int
    mantissa_bits: int
    group: int = WHOLE_ROW

    def __post_init__(self) -> None:
        _check_float(self, self.exponent_bits)
        self.require("group", FLOAT_GROUPS if self.group else [WHOLE_ROW])

    def grid(self, inputs: int) -> FloatGrid:
        name = f"E{self.exponent_bits}M{self.mantissa_bits}"
        levels = ocp_float_levels(self.exponent_bits, self.mantissa_bits)
        return float_grid(name, levels, self.group or padded(inputs), "f16")

    def convert(self, groups: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, ...]:
        scales = to_half(_peaks(groups) / levels.max())
        return nearest_codes(levels, divided(groups, scales)), scales


def _check_float(method: Method, exponent_bits: int) -> None:
    method.require("exponent_bits", range(1, 6))
    method.require("mantissa_bits", range(max(0, 2 - exponent_bits), 8 - exponent_bits))


@dataclass(frozen=True)
class Posit(Conversion):
    """The posit format. Its levels are densest near 1, so each row is scaled to an RMS of a half."""

    bits: int = 8
    exponent_bits: int = 0

    def __post_init__(self) -> None:
        self.require("bits", range(4, 9))
        self.require("exponent_bits", range(3))

    def grid(self, inputs: int) -> FloatGrid:
        levels = posit_levels(self.bits, self.exponent_bits)
        return float_grid(f"posit({self.bits}, {self.exponent_bits})", levels, padded(inputs), "f16")

    def tensor_scale(self, peak: float, levels: np.ndarray) -> float:
        return matrix_scale(peak / 256)

    def convert(self, groups: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, ...]:
        sizes = np.sqrt(np.square(groups).mean(axis=2, keepdims=True))
        scales = to_half(np.maximum(2 * sizes, _peaks(groups) / levels.max()))
        return nearest_codes(levels, divided(groups, scales)), scales


@dataclass(frozen=True)
class Microscaled(Conversion):
    """OCP's MX formats, whose scale is a power of two for each 32 weights.

    The scale is rounded up so that nothing clips, or down as MX 1.0 specifies.
    """

    exponent_bits: int
    mantissa_bits: int
    round_up: bool = True

    def __post_init__(self) -> None:
        _check_float(self, self.exponent_bits)

    def grid(self, inputs: int) -> FloatGrid:
        levels = ocp_float_levels(self.exponent_bits, self.mantissa_bits)
        return float_grid(f"MX E{self.exponent_bits}M{self.mantissa_bits}", levels, 32, "e8m0")

    def tensor_scale(self, peak: float, levels: np.ndarray) -> float:
        return 1.0

    def convert(self, groups: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, ...]:
        (fractions, exponents), (top_fraction, top_exponent) = np.frexp(_peaks(groups)), np.frexp(levels.max())
        exponents += 127 - top_exponent + (self.round_up & (fractions > top_fraction))
        stored = np.where(fractions > 0, np.clip(exponents, 0, 254), 0).astype(np.uint8)
        return nearest_codes(levels, divided(groups, powers_of_two(stored))), stored

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        matrix = super().fit(weights, site)
        if not isinstance(matrix, LevelMatrix) or (self.exponent_bits, self.mantissa_bits) != (2, 1):
            return matrix
        # Twice these levels are small integers, which the faster int8 kernel takes.
        grid = Grid(4, 32, tuple(int(2 * level) for level in matrix.grid.levels))
        return GroupedMatrix(matrix.outputs, matrix.inputs, grid, 0.5, matrix.codes, matrix.scales, None)


@dataclass(frozen=True)
class Nvfp4(Conversion):
    """E2M1 with an E4M3 scale for each 16 weights. Four Over Six also tries each block's largest weight at level 4."""

    four_over_six: bool = True

    def grid(self, inputs: int) -> FloatGrid:
        return float_grid("NVFP4", ocp_float_levels(2, 1), 16, "e4m3")

    def tensor_scale(self, peak: float, levels: np.ndarray) -> float:
        return float(np.float32(max(peak / (6 * (256 if self.four_over_six else 448)), 1e-37)))

    def convert(self, groups: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, ...]:
        codes, scales, errors = self.try_top(groups, levels, 6)
        if self.four_over_six:
            other_codes, other_scales, other_errors = self.try_top(groups, levels, 4)
            codes, scales = (
                np.where(other_errors < errors, *pair) for pair in [(other_codes, codes), (other_scales, scales)]
            )
        return codes, scales

    @staticmethod
    def try_top(groups: np.ndarray, levels: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return codes, scale bytes and squared errors, with each block's largest weight at the level `top`."""
        scale_levels = ocp_float_levels(4, 3)
        stored = nearest_codes(scale_levels, _peaks(groups) / top)
        codes = nearest_codes(levels, divided(groups, scale_levels[stored]))
        return codes, stored, np.square(levels[codes] * scale_levels[stored] - groups).sum(axis=2, keepdims=True)


@dataclass(frozen=True)
class Absmax(Method):
    """Symmetric integer quantization, with each group's largest weight at the top level. Inputs are rounded alike."""

    bits: int
    input_bits: int = 8
    group: int = 128

    def __post_init__(self) -> None:
        self.require("bits", range(2, 9))
        self.require("input_bits", range(2, 9))
        self.require("group", GROUPS)

    @property
    def allows_look_up(self) -> bool:
        return True

    def fit(self, weights: np.ndarray, site: Site) -> GroupedMatrix:
        (outputs, inputs), grid, top = weights.shape, Grid.of_integers(self.bits, self.group), (1 << self.bits - 1) - 1
        scale, codes, scales = matrix_scale(largest_size(weights) / top / 256), [], []
        for _, slab in slabs(weights):
            groups = in_groups(slab / np.float32(scale), self.group)
            steps = to_half(_peaks(groups) / top)
            levels = np.clip(np.rint(divided(groups, steps)), -top, top).reshape(len(slab), -1)[:, : padded(inputs)]
            codes.append(pack_codes((levels + top + 1).astype(np.uint8), self.bits))
            scales.append(pack_parameters(steps[..., 0]).view(np.float16))
        return GroupedMatrix(
            outputs, inputs, grid, scale, np.concatenate(codes), np.concatenate(scales), None, self.input_bits
        )
