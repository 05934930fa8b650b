"""Convert the layouts on disk to those that taut.kernels.triton.products reads. No code or scale is rounded."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from taut.errors import ModelError
from taut.formats.affine import ShiftedMatrix, SteppedMatrix
from taut.formats.dense import DenseMatrix
from taut.formats.grouped import ALL_TILES, GroupedMatrix
from taut.formats.levels import LevelMatrix
from taut.formats.lossless import LosslessMatrix
from taut.formats.masked import ListedMatrix, MaskedCodes, MaskedFloats, unpack_kept
from taut.formats.matrix import Matrix
from taut.formats.subblocks import SubblockMatrix
from taut.formats.tiles import from_planes, from_quads, unpack_codes
from taut.formats.transform import UNIT_INPUTS
from taut.kernels.triton import products
from taut.store.dtypes import BF16, to_bf16

_INTEGER_STEP, _FLOAT_STEP, _MASKED_STEP, _PAIRS_STEP = 128, 64, 64, 32
_EXPONENT_WINDOW = 15


@dataclass
class Repacked:
    """A matrix as the kernels take it. Each field is their argument of the same name."""

    source: object
    step: int
    pairs: int
    arithmetic: str = "bf16"  # May also be int8 or tf32.
    bits: int = 0
    group_chunks: int = 1
    base: int = 0
    scale: float = 1.0
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, source: object, inputs: int, step: int) -> "Repacked":
        return cls(source, step, -(-inputs // (2 * step)))

    def in_chunks(self, rows: np.ndarray, line: int, multiple: int = 2) -> np.ndarray:
        """Rearrange rows as [output][chunk][line], padded with zeros."""
        chunks = -(-2 * self.pairs // multiple) * multiple
        rows = rows[:, : chunks * line]
        return np.pad(rows, ((0, 0), (0, chunks * line - rows.shape[1]))).reshape(len(rows), chunks, line)

    def add_codes(self, codes: np.ndarray, bits: int, line: int | None = None) -> None:
        planes, below, self.bits, line = [], 0, bits, line or self.step
        for width in (width for width in (8, 4, 2, 1) if bits & width):
            fields = self.in_chunks((codes >> below).astype(np.uint8) & (1 << width) - 1, line, max(2, 8 // width))
            plane = fields[:, :: 8 // width].copy()
            for place in range(1, 8 // width):
                plane |= fields[:, place :: 8 // width] << place * width
            planes.append(plane.reshape(len(codes), -1))
            below += width
        self.arrays["codes"] = np.hstack(planes)

    def add_groups(self, group: int, scales: np.ndarray, offsets: np.ndarray | None) -> None:
        """Add scales and offsets as [group][output], in fp16 where that is exact."""
        self.group_chunks = group // self.step
        extra = -(-2 * self.pairs // self.group_chunks) - scales.shape[1]
        for name, numbers in {"scales": scales, "offsets": offsets}.items():
            if numbers is not None:
                with np.errstate(over="ignore"):
                    narrow = numbers.astype(np.float16)
                kept = narrow if np.array_equal(narrow, numbers) else numbers.astype(np.float32)
                self.arrays[name] = np.pad(kept.T, ((0, max(0, extra)), (0, 0)))

    def add_kept(self, values: np.ndarray, *, nibbles: bool = False) -> None:
        """Add a bit for each weight, the start of each chunk's values, and the values that are not zero."""
        kept = values != 0
        counts, values = self.in_chunks(kept, self.step).sum(axis=2), np.append(values[kept], values.dtype.type(0))
        self.add_codes(kept.view(np.uint8), 1)
        self.arrays["starts"] = (np.cumsum(counts) - counts.ravel()).astype(np.int32)
        self.arrays["values"] = values[:-1:2] | values[1::2] << 4 if nibbles and len(values) > 1 else values

    def add_outliers(self, ends: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        if len(values):
            self.arrays |= {"ends": np.append(0, ends).astype(np.int32), "columns": columns.astype(np.int32)}
            self.arrays["outliers"] = values


def repack(matrix: Matrix) -> Repacked:
    if matrix.outputs * matrix.inputs >> 31:
        raise _refuse(f"a matrix of {matrix.outputs:,} x {matrix.inputs:,}")
    if type(matrix) not in _REPACKERS:
        raise _refuse(f"{matrix.label} weights")
    return _REPACKERS[type(matrix)](matrix)


def _refuse(what: str) -> ModelError:
    return ModelError(f"taut has no GPU kernel for {what}. Run this model on the CPU, or use another recipe.")


def _grouped(matrix: GroupedMatrix) -> Repacked:
    grid, rows = matrix.grid, slice(matrix.outputs)
    inputs = matrix.masks.shape[1] * 32 if isinstance(matrix, MaskedCodes) else matrix.codes.shape[1] * 32
    scales, offsets = matrix.group_scales(ALL_TILES), matrix.group_offsets(ALL_TILES)
    if isinstance(matrix, MaskedCodes):
        repacked = Repacked.of(products.MASKED, inputs, math.gcd(grid.group, _MASKED_STEP))
        codes = unpack_kept(matrix.codes, matrix.starts, matrix.masks, grid.bits)[rows]
        repacked.add_kept(codes if grid.table else codes.view(np.int8), nibbles=bool(grid.table))
    elif grid.paired:
        repacked = Repacked.of(products.PAIRS, inputs, _PAIRS_STEP)
        repacked.add_codes(from_quads(from_planes(matrix.codes, 4))[rows], 2 * grid.bits, repacked.step // 2)
    else:
        repacked = Repacked.of(products.CODES, inputs, math.gcd(grid.group, _INTEGER_STEP))
        repacked.add_codes(unpack_codes(matrix.codes)[rows], grid.bits)
    if grid.table:
        repacked.arrays["table"] = np.array(grid.table, np.int8)
    elif offsets is not None and matrix.counts_from_zero:  # The kernel counts from the middle, to fit in int8.
        offsets = offsets - scales * (1 << grid.bits - 1)
    repacked.arithmetic, repacked.scale = "int8", matrix.scale
    repacked.add_groups(grid.group, scales[rows], None if offsets is None else offsets[rows])
    return repacked


def _subblocks(matrix: SubblockMatrix) -> Repacked:
    """Keep groups of 32 on int8. The tensor cores take no fewer int8 inputs, so groups of 16 are multiplied in BF16."""
    grid, rows = matrix.grid, slice(matrix.outputs)
    if grid.group == UNIT_INPUTS:
        return _grouped(matrix)
    repacked, offsets = Repacked.of(products.CODES, matrix.inputs, grid.group), matrix.group_offsets(ALL_TILES)
    repacked.add_codes(unpack_codes(matrix.codes)[rows], grid.bits)
    repacked.add_groups(grid.group, matrix.group_scales(ALL_TILES)[rows], None if offsets is None else offsets[rows])
    lowest = grid.levels[0] if matrix.counts_from_zero and not grid.table else 0
    repacked.arrays["table"], repacked.scale = grid.levels - lowest, matrix.scale
    return repacked


def _levels(matrix: LevelMatrix) -> Repacked:
    if matrix.grid.scaling == "cubic":
        raise _refuse(f"{matrix.label} weights")
    grid, rows, (scales, zeros) = matrix.grid, slice(matrix.outputs), matrix.scales_and_zeros()
    repacked = Repacked.of(products.CODES, matrix.inputs, math.gcd(grid.group, _FLOAT_STEP // 2))
    repacked.add_codes(unpack_codes(matrix.codes)[rows], grid.bits)
    repacked.add_groups(grid.group, scales[rows], None if zeros is None else (zeros * scales)[rows])
    repacked.arrays["table"], repacked.scale = grid.table, matrix.scale
    return repacked


def _lossless(matrix: LosslessMatrix) -> Repacked:
    """Keep a byte of sign and mantissa, and a nibble for the commonest run of exponents. The rest become outliers."""
    bits = matrix.export(BF16).view(np.uint16)
    repacked, exponents = Repacked.of(products.EXPONENTS, bits.shape[1], _FLOAT_STEP), bits >> 7 & 255
    counts = np.bincount(exponents[:: max(1, bits.size >> 20)].ravel(), minlength=256)
    repacked.base = int(np.convolve(counts[1:], np.ones(_EXPONENT_WINDOW), "valid").argmax())
    nibbles = exponents - np.uint16(repacked.base)
    nibbles[nibbles > _EXPONENT_WINDOW] = 0
    repacked.add_codes(nibbles << 8 | bits >> 8 & 128 | bits & 127, 12)
    rows, columns = np.nonzero((nibbles == 0) & (bits << 1 != 0))
    ends = np.cumsum(np.bincount(rows, minlength=len(bits)))
    repacked.add_outliers(ends, columns, bits[rows, columns].view(np.int16))
    return repacked


def _masked_floats(matrix: MaskedFloats) -> Repacked:
    repacked = Repacked.of(products.MASKED, matrix.inputs, _MASKED_STEP)
    repacked.add_kept(to_bf16(matrix.decode()).view(np.int16))
    return repacked


def _listed(matrix: ListedMatrix) -> Repacked:
    repacked = Repacked(products.NOTHING, _FLOAT_STEP, 0, scale=matrix.scale)
    repacked.add_outliers(matrix.ends, matrix.columns, matrix.values)
    return repacked


def _dense(matrix: DenseMatrix) -> Repacked:
    values, is_bf16 = matrix.values, matrix.values.dtype == BF16
    repacked = Repacked.of(products.DENSE, matrix.inputs, _FLOAT_STEP if is_bf16 else _FLOAT_STEP // 2)
    repacked.arithmetic = "bf16" if is_bf16 else "tf32"
    if values.itemsize > 4:
        values = matrix.decode()
    repacked.arrays["values"] = values.view(np.int16) if is_bf16 else values
    return repacked


# Classes are looked up exactly, so a new format is refused by name even if it derives from one of these.
_REPACKERS: dict[type[Matrix], Callable[[Any], Repacked]] = {
    DenseMatrix: _dense,
    GroupedMatrix: _grouped,
    ShiftedMatrix: _grouped,
    SteppedMatrix: _grouped,
    SubblockMatrix: _subblocks,
    MaskedCodes: _grouped,
    LevelMatrix: _levels,
    LosslessMatrix: _lossless,
    MaskedFloats: _masked_floats,
    ListedMatrix: _listed,
}
