"""Put another tool's integers and scales in one of taut's formats, without rounding either."""

import math
from dataclasses import dataclass

import numpy as np

from taut.formats.affine import ShiftedMatrix
from taut.formats.composite import Chain, Gather
from taut.formats.grouped import MAX_GROUP, MAX_TABLE_BITS, Grid, GroupedMatrix, pack_scales
from taut.formats.levels import HALF_UNIT, FloatGrid, LevelMatrix, pack_parameters
from taut.formats.matrix import Matrix
from taut.formats.tiles import pack_codes, tiled
from taut.formats.transform import UNIT_INPUTS, pad_columns, padded
from taut.store.dtypes import widen


@dataclass(frozen=True)
class Integers:
    """A quantized matrix, where weight[o, i] = scales[o, groups[i]] x (codes[o, i] - zeros[o, groups[i]])."""

    bits: int
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    groups: np.ndarray


def repack(integers: Integers) -> Matrix:
    """Return the same weights in one of taut's formats. Inputs in activation order are first sorted by group."""
    order, (outputs, inputs) = np.argsort(integers.groups, kind="stable"), integers.codes.shape
    in_order, groups = (order == np.arange(inputs)).all(), integers.groups[order]
    group = math.gcd(MAX_GROUP, *(1 + np.flatnonzero(np.diff(groups))).tolist())
    if group < HALF_UNIT:
        raise ValueError(f"groups that are not a multiple of {HALF_UNIT} inputs")
    codes = pad_columns(integers.codes if in_order else integers.codes[:, order])
    picked = groups[np.minimum(np.arange(0, padded(inputs), group), inputs - 1)]
    scales, zeros, bits = widen(integers.scales)[:, picked], integers.zeros[:, picked], integers.bits
    if not np.isfinite(scales).all():
        raise ValueError("a scale that is not finite")
    scale = _exact_scale(scales)
    if scale and group >= UNIT_INPUTS:
        matrix: Matrix = _as_grouped(outputs, inputs, bits, group, codes, scales / np.float32(scale), zeros, scale)
    else:
        matrix = _as_levels(outputs, inputs, bits, group, codes, scales, zeros)
    return matrix if in_order else Chain.of(Gather.of(order, inputs), matrix)


def _exact_scale(scales: np.ndarray) -> float | None:
    """Return a power of two that makes every scale exact in fp16, if there is one."""
    for scale in (1.0, 2.0 ** min(max(math.frexp(float(np.abs(scales).max()))[1] - 15, -100), 100)):
        with np.errstate(over="ignore"):
            if np.array_equal(
                (scales / np.float32(scale)).astype(np.float16).astype(np.float32) * np.float32(scale), scales
            ):
                return scale
    return None


def _as_grouped(
    outputs: int,
    inputs: int,
    bits: int,
    group: int,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    scale: float,
) -> GroupedMatrix:
    packed = pack_codes(codes, bits), pack_scales(scales)
    if (zeros == 1 << bits - 1).all():
        return GroupedMatrix(outputs, inputs, Grid.of_integers(bits, group), scale, *packed, None)
    grid = Grid(bits, group, tuple(range(1 << bits)) if bits <= MAX_TABLE_BITS else ())
    return ShiftedMatrix(outputs, inputs, grid, scale, *packed, None, zeros=tiled(zeros))


def _as_levels(
    outputs: int, inputs: int, bits: int, group: int, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray
) -> LevelMatrix:
    """Repack a matrix with fp32 scales or groups of 16. Zero points move into the codes, which takes one more bit."""
    if (zeros != 1 << bits - 1).any():
        if bits == 8:
            raise ValueError("8-bit zero points with fp32 scales or groups of 16")
        codes = codes + np.uint8(1 << bits) - np.repeat(zeros, group, axis=1)[:, : codes.shape[1]]
        bits += 1
    levels = tuple(float(code - (1 << bits - 1)) for code in range(1 << bits))
    grid = FloatGrid(f"{bits}-bit integers", bits, group, levels, "f32")
    return LevelMatrix(outputs, inputs, grid, 1.0, pack_codes(codes, bits), pack_parameters(scales))
