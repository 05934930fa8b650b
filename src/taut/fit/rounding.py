"""Quantize a matrix to grouped codes, with a search for each group's scale."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from taut.fit.gptq import Feedback
from taut.fit.statistics import column_energy, largest_size
from taut.fit.transforms import transform_rows
from taut.formats.grouped import Grid, GroupedMatrix, pack_scales
from taut.formats.tiles import TILE_OUTPUTS, pack_codes
from taut.formats.transform import Transform
from taut.kernels.device import Device
from taut.kernels.program import Record, floats
from taut.store.dtypes import widen
from taut.store.slabs import slabs

# The outermost level may lie in this range, as a share of a group's largest weight. It was tuned on normal weights.
_CLIPPING = {1: (0.15, 0.5), 2: (0.4, 0.85), 3: (0.64, 1.0), 4: (0.8, 1.05), 5: (0.9, 1.04)}
LONGEST_SCALE = 2.0**-99  # No matrix scale takes more characters in a file.


def scale_factors(grid: Grid, candidates: int) -> np.ndarray:
    """Return the scales to try, as multiples of a group's largest weight. Both signs count: few grids are symmetric."""
    low, high = _CLIPPING.get(grid.bits, (0.97, 1.04))
    shares = np.linspace(low, high, candidates) if candidates > 1 else np.ones(1)
    return floats(shares / np.resize(grid.levels[[0, -1]], candidates))


@dataclass(frozen=True)
class ScaleSearch:
    """The scales to try for each group of weights. The native `Rounding` struct says what the fields mean."""

    levels: np.ndarray
    group: int
    factors: np.ndarray
    plain: bool = False
    scale_steps: np.ndarray | None = None
    offset_steps: np.ndarray | None = None
    most_steps: int = 0


class Rounded(NamedTuple):
    """Quantized weights, where weight = scale x level[code] - offset."""

    codes: np.ndarray  # [output][input]
    scales: np.ndarray  # Both scales and offsets are [output][group].
    offsets: np.ndarray


def search_codes(weights: np.ndarray, search: ScaleSearch, feedback: Feedback, device: Device) -> Rounded:
    """Quantize with GPTQ, and search each group's scale. Twin: taut.fit.reference.search_codes."""
    outputs, inputs = weights.shape
    found = Rounded(np.empty(weights.shape, np.uint8), *np.empty((2, outputs, -(-inputs // search.group)), np.float32))
    given = {"weights": weights, "importance": feedback.importance, "feedback": feedback.weights}
    given |= {name: getattr(search, name) for name in ("levels", "factors", "scale_steps", "offset_steps")}
    arrays = {name: floats(array) for name, array in given.items() if array is not None}
    arrays["order"] = np.ascontiguousarray(feedback.order, np.int32)
    numbers = {"outputs": float(outputs), "inputs": inputs, "group": search.group}
    numbers |= {"plain": int(search.plain), "most_steps": search.most_steps}
    device.run_job(Record("rounding", numbers, arrays, found._asdict()))
    return found


def round_columns(
    weights: np.ndarray, grid: Grid, feedback: Feedback, factors: np.ndarray, device: Device
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes, and fp16 scales of either sign."""
    return search_codes(weights, ScaleSearch(grid.levels, grid.group, factors), feedback, device)[:2]


def matrix_scale(typical_group_scale: float) -> float:
    """Return a power of two that puts a typical group scale near 1, in the middle of fp16's range."""
    return 2.0 ** min(max(math.frexp(typical_group_scale)[1], -100), 100)


def normalized(weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a float32 copy whose largest weight is a few hundred, and the power of two that it was divided by."""
    scale = matrix_scale(largest_size(weights) / 256)
    return widen(weights) / np.float32(scale), scale


def quantize(
    weights: np.ndarray, grid: Grid, transform: Transform, feedback: Feedback, tries: int, device: Device
) -> GroupedMatrix:
    """Transform, quantize and pack a matrix. `tries` is the number of scales tried for each group."""
    outputs, inputs = weights.shape
    typical = math.sqrt((column_energy(weights) / transform.channel_scales.astype(np.float64) ** 2).mean() / outputs)
    scale = matrix_scale(typical / np.abs(grid.levels).max())
    codes_shape, scales_shape = grid.shapes(outputs, inputs)
    codes, scales = np.empty(codes_shape, np.uint8), np.empty(scales_shape, np.float16)
    factors = scale_factors(grid, tries)
    inverse = Transform(1 / (transform.channel_scales * np.float32(scale)), transform.block)
    for rows, slab in slabs(weights):
        slab_codes, slab_scales = round_columns(transform_rows(slab, inverse, device), grid, feedback, factors, device)
        tiles = slice(rows.start // TILE_OUTPUTS, rows.stop // TILE_OUTPUTS)
        codes[tiles], scales[tiles] = pack_codes(slab_codes, grid.bits), pack_scales(slab_scales)
    return GroupedMatrix(outputs, inputs, grid, scale, codes, scales, transform)
