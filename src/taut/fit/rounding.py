"""Rounding a matrix to grouped codes, with a search for each group's scale."""

import math

import numpy as np

from taut.fit.feedback import Feedback
from taut.fit.statistics import column_energy, largest_size, slabs
from taut.fit.transforms import transform_rows
from taut.formats.grouped import Grid, GroupedMatrix, pack_scales
from taut.formats.tiles import TILE_OUTPUTS, pack_codes
from taut.formats.transform import Transform
from taut.kernels.cpu import Cpu
from taut.kernels.program import Record, floats
from taut.store.dtypes import widen

# Where the outermost level may lie, as a share of a group's largest weight. Tuned on normal weights.
_CLIPPING = {1: (0.15, 0.5), 2: (0.4, 0.85), 3: (0.64, 1.0), 4: (0.8, 1.05), 5: (0.9, 1.04)}


def scale_factors(grid: Grid, candidates: int) -> np.ndarray:
    """Scales to try, as multiples of a group's largest weight. Both signs count, since few grids are symmetric."""
    low, high = _CLIPPING.get(grid.bits, (0.97, 1.04))
    shares = np.linspace(low, high, candidates) if candidates > 1 else np.ones(1)
    return floats(shares / np.resize(grid.levels[[0, -1]], candidates))


def round_columns(
    weights: np.ndarray, grid: Grid, feedback: Feedback, factors: np.ndarray, cpu: Cpu
) -> tuple[np.ndarray, np.ndarray]:
    """Codes as [output][input] and scales as [output][group]. Twin: taut.fit.reference.round_columns."""
    outputs, inputs = weights.shape
    codes = np.empty((outputs, inputs), np.uint8)
    scales = np.empty((outputs, -(-inputs // grid.group)), np.float32)
    arrays = {
        "weights": floats(weights),
        "order": np.ascontiguousarray(feedback.order, np.int32),
        "importance": floats(feedback.importance),
        "levels": grid.levels,
        "factors": floats(factors),
    }
    if feedback.weights is not None:
        arrays["feedback"] = floats(feedback.weights)
    numbers = {"outputs": float(outputs), "inputs": inputs, "group": grid.group}
    cpu.run_job(Record("rounding", numbers, arrays, {"codes": codes, "scales": scales}))
    return codes, scales


def matrix_scale(typical_group_scale: float) -> float:
    """A power of two that puts a typical group scale near 1, in the middle of fp16's range."""
    return 2.0 ** min(max(math.frexp(typical_group_scale)[1], -100), 100)


def normalized(weights: np.ndarray) -> tuple[np.ndarray, float]:
    """A float32 copy whose largest weight is a few hundred, and the power of two that it was divided by."""
    scale = matrix_scale(largest_size(weights) / 256)
    return widen(weights) / np.float32(scale), scale


def quantize(
    weights: np.ndarray, grid: Grid, transform: Transform, feedback: Feedback, tries: int, cpu: Cpu
) -> GroupedMatrix:
    """`tries` is the number of scales tried for each group."""
    outputs, inputs = weights.shape
    typical = math.sqrt((column_energy(weights) / transform.channel_scales.astype(np.float64) ** 2).mean() / outputs)
    scale = matrix_scale(typical / np.abs(grid.levels).max())
    codes_shape, scales_shape = grid.shapes(outputs, inputs)
    codes, scales = np.empty(codes_shape, np.uint8), np.empty(scales_shape, np.float16)
    factors = scale_factors(grid, tries)
    inverse = Transform(1 / (transform.channel_scales * np.float32(scale)), transform.block)
    for rows, slab in slabs(weights):
        slab_codes, slab_scales = round_columns(transform_rows(slab, inverse, cpu), grid, feedback, factors, cpu)
        tiles = slice(rows.start // TILE_OUTPUTS, rows.stop // TILE_OUTPUTS)
        codes[tiles], scales[tiles] = pack_codes(slab_codes, grid.bits), pack_scales(slab_scales)
    return GroupedMatrix(outputs, inputs, grid, scale, codes, scales, transform)
