"""Matrices of every layout, filled with any codes that the layout allows."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from taut.fit.conversion import float_grid
from taut.fit.rotated import GAUSSIAN_LEVELS
from taut.fit.rounding import ScaleSearch, scale_factors
from taut.formats.affine import ShiftedMatrix, SteppedMatrix
from taut.formats.composite import Blocks, Chain, Coupling, Gather
from taut.formats.dense import DenseMatrix
from taut.formats.grouped import Grid, GroupedMatrix, pack_pairs, pack_scales
from taut.formats.levels import LevelMatrix, pack_nested, pack_parameters
from taut.formats.lossless import ArchivedMatrix, LosslessMatrix
from taut.formats.masked import ListedMatrix, MaskedCodes, MaskedFloats, pack_kept, pack_masks
from taut.formats.tiles import pack_codes
from taut.formats.transform import Transform, padded
from taut.formats.trellis import WIDTHS, TrellisGrid, TrellisMatrix, marked_scales
from taut.graph.weights import Weights
from taut.store.checkpoint import Checkpoint
from taut.store.dtypes import to_bf16, widen


def random_grouped(random, outputs, inputs, bits, group=128, block=None):
    """Any codes, with the extreme levels in the table."""
    table = (-64, *random.integers(-64, 64, (1 << bits) - 2).tolist(), 63) if bits <= 4 else ()
    codes = random.integers(1 << bits, size=(outputs, padded(inputs)), dtype=np.uint8)
    scales = random.uniform(-2, 2, (outputs, -(-inputs // group)))
    channel_scales = random.choice([-2, -0.75, 0.5, 1, 1.5], inputs).astype(np.float32)
    transform = Transform(channel_scales, block) if block else None
    grid = Grid(bits, group, table)
    return GroupedMatrix(outputs, inputs, grid, 2.0**-8, pack_codes(codes, bits), pack_scales(scales), transform)


def weights_of(tensors=None, packed=None):
    return Weights(Checkpoint(Path("test"), tensors or {}), packed)


def bf16(random, *shape):
    """Heavy tails and zeros, so that many exponents are uncommon."""
    return to_bf16(random.standard_t(2, shape) * (random.random(shape) > 0.02))


def mask(random, outputs, inputs):
    """Rows from empty to full."""
    return random.random((outputs, inputs)) < random.uniform(-0.2, 1.2, (outputs, 1))


def paired(random, outputs, inputs, bits):
    grid = Grid(bits, 64, tuple(random.integers(-64, 64, 2 << 2 * bits).tolist()), paired=True)
    codes = pack_pairs(random.integers(1 << 2 * bits, size=(outputs, padded(inputs) // 2), dtype=np.uint8), bits)
    scales = pack_scales(random.uniform(-2, 2, (outputs, -(-inputs // 64))))
    return GroupedMatrix(outputs, inputs, grid, 0.01, codes, scales, None)


def power_scaled(random, outputs, inputs):
    matrix = random_grouped(random, outputs, inputs, 4, 32)
    return replace(matrix, scales=random.choice([0, 120, 127, 130], matrix.scales.shape).astype(np.uint8))


def shifted(random, outputs, inputs, bits):
    matrix = random_grouped(random, outputs, inputs, bits, 64)
    return ShiftedMatrix(**vars(matrix), zeros=random.integers(1 << bits, size=matrix.scales.shape, dtype=np.uint8))


def stepped(random, outputs, inputs, bits):
    """Its rows are whole multiples of 256. At 6 bits it has no offsets."""
    matrix, offsets = random_grouped(random, outputs, inputs, bits, 32), slice(None if bits < 6 else 0)
    steps = random.integers(-128, 128, matrix.scales.shape, dtype=np.int8)
    return SteppedMatrix(
        **vars(matrix) | {"scales": steps},
        coarse_scales=matrix.scales[:, ::8] / 64,
        zeros=random.integers(256, size=steps.shape, dtype=np.uint8)[:, offsets],
        coarse_offsets=matrix.scales[:, 1::8][:, offsets] / 8,
    )


def masked_codes(random, outputs, inputs, bits):
    grid = Grid(bits, 96, (0, *random.integers(-64, 64, 15).tolist()) if bits == 4 else ())
    masks = pack_masks(mask(random, outputs, inputs))
    run, starts = pack_kept(random.integers(1 << bits, size=(outputs, inputs), dtype=np.uint8), masks, bits)
    scales = pack_scales(random.uniform(-2, 2, (outputs, -(-inputs // 96))))
    return MaskedCodes(outputs, inputs, grid, 0.01, run, scales, None, masks=masks, starts=starts)


def levels(random, outputs, inputs, bits, scaling, group):
    table = random.uniform(-1, 1, 1 << bits).astype(np.float32)
    grid = float_grid("test", table if bits <= 4 else widen(to_bf16(table)), group, scaling)
    shape, tiles = (outputs, grid.groups(inputs)), -(-outputs // 16)

    def floats(dtype):
        return random.uniform(-2, 2, shape).astype(dtype)

    def nested():
        return pack_nested(random.integers(8, size=(2, tiles, 16)), *to_bf16(random.uniform(0, 1, (2, 2, tiles))))

    scales = {
        "f16": lambda: pack_parameters(floats(np.float16)),
        "f32": lambda: pack_parameters(floats(np.float32)),
        "e8m0": lambda: pack_parameters(random.choice([0, 120, 127, 130], shape).astype(np.uint8)),
        "e4m3": lambda: pack_parameters(random.integers(127, size=shape, dtype=np.uint8)),
        "nested": lambda: np.stack([nested() for _ in range(shape[1])], axis=1),
        "cubic": lambda: pack_parameters(floats(np.float32), floats(np.float16), floats(np.float16)),
    }[scaling]()
    codes = pack_codes(random.integers(1 << bits, size=(outputs, padded(inputs)), dtype=np.uint8), bits)
    return LevelMatrix(outputs, inputs, grid, 0.3, codes, scales)


def trellis(random, outputs, inputs, widths=WIDTHS, mean=False, block=1):
    """Any codes, in bands of any heights, under tables that reach the ends of their ranges."""

    def grid(bits):
        plain = [-20, 3, 20, -7][: {5: 2, 6: 4}.get(bits, 0)]
        least, most = (-127, 127) if bits == 6 else (-64, 63)
        least, most = least - min(plain, default=0), most - max(plain, default=0)
        table = [least + 25, most - 25, *random.integers(-18, 18, 14), -25, 25, *random.integers(-25, 25, 14), *plain]
        return TrellisGrid(bits, 256, tuple(map(int, table)) if bits < 8 else ())

    chosen = random.choice(widths, outputs)
    lines = sum(bits * -(-int((chosen == bits).sum()) // 16) for bits in widths) * padded(inputs) // 32
    codes, scales = random.integers(256, size=(lines, 64), dtype=np.uint8), random.uniform(0.5, 2, outputs)
    transform = Transform((random.choice([-2, 0.5, 1.5], inputs) if block > 1 else np.ones(inputs)).astype("f4"), block)
    parts = codes, marked_scales(scales, chosen), transform, dense(random, 1, inputs) if mean else None
    return TrellisMatrix(outputs, inputs, tuple(map(grid, WIDTHS)), 2.0**-6, *parts)


def listed(random, outputs, inputs):
    return ListedMatrix.of(random.normal(size=(outputs, inputs)) * mask(random, outputs, inputs), 0.5)


def dense(random, outputs, inputs):
    return DenseMatrix.of(random.normal(size=(outputs, inputs)).astype(np.float32))


def composite(random, outputs, inputs):
    """Every way to combine matrices, on parts that round no input."""
    top, left = outputs // 2, inputs // 2
    coupled = Chain.of(
        Gather.of(random.integers(inputs, size=40), inputs),
        Blocks.diagonal([dense(random, 19, 15), levels(random, 19, 25, 3, "f16", 16)]),
        Coupling(57, 38, random.normal(size=(3, 2, 19)).astype(np.float32)),
        dense(random, outputs - top, 57),
    )
    placed = [(top, 0, coupled), (top, left, listed(random, outputs - top, inputs - left))]
    placed += [(top, 0, LosslessMatrix.of(bf16(random, outputs - top, inputs)))]
    return Blocks.of(*placed, *([(0, left, dense(random, top, inputs - left))] if top else []))


_LEVELS = [(2, "f16", 16), (3, "nested", 16), (4, "nested", 16), (4, "f32", 64), (4, "e4m3", 16), (5, "f16", 48)]
_LEVELS += [(6, "f16", 4096), (7, "f32", 32), (8, "e8m0", 32), (2, "cubic", 32), (3, "cubic", 16), (4, "cubic", 128)]
TABLES = {  # Those whose rows can be looked up.
    "1 bit": partial(random_grouped, bits=1),
    "e8m0": power_scaled,
    **{f"{bits}-bit pairs": partial(paired, bits=bits) for bits in (2, 3, 4)},
    **{f"shifted {bits}": partial(shifted, bits=bits) for bits in (4, 8)},
    **{f"masked {bits}": partial(masked_codes, bits=bits) for bits in (4, 8)},
    **{f"{b} bits {s}": partial(levels, bits=b, scaling=s, group=g) for b, s, g in _LEVELS},
    **{f"trellis {bits}": partial(trellis, widths=[bits]) for bits in WIDTHS[:-1]},
    "trellis": partial(trellis, mean=True),
    "masked bf16": lambda random, *shape: MaskedFloats.of(bf16(random, *shape), mask(random, *shape)),
    "lossless": lambda random, *shape: LosslessMatrix.of(bf16(random, *shape)),
    "archived": lambda random, *shape: ArchivedMatrix.of(bf16(random, *shape)),
}
KINDS = TABLES | {"listed": listed, "composite": composite}


def search_for(kind, random):
    if isinstance(kind, int):
        grid = Grid(kind, 64, GAUSSIAN_LEVELS.get(kind, ()))
        return ScaleSearch(grid.levels, 64, scale_factors(grid, 4))
    levels, steps = np.arange(16, dtype=np.float32), random.choice([0.125, 0.25, 0.375], (70, 3)).astype(np.float32)
    if kind == "offsets":
        return ScaleSearch(levels, 64, np.array([[1, 1], [0.9, 1], [0.8, 0.9]]), False, steps, 8 * steps, 63)
    return ScaleSearch(
        levels - 8, 64, np.array([-0.125, 0.13, -0.11]), kind == "plain", None if kind == "plain" else steps, None, 63
    )
