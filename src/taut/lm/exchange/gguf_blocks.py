"""Encode packed matrices as llama.cpp's blocks. A matrix that no GGUF type holds exactly has no type here."""

import numpy as np
from gguf import GGMLQuantizationType as Kind

from taut.fit.export_grids import BLOCK, COARSE_BLOCK
from taut.formats.affine import COARSE_GROUPS, ShiftedMatrix, SteppedMatrix
from taut.formats.grouped import ALL_TILES, Grid, GroupedMatrix
from taut.formats.levels import LevelMatrix
from taut.formats.matrix import Matrix
from taut.formats.numbers import IQ4_NL_LEVELS
from taut.formats.tiles import unpack_codes, untiled
from taut.interrupts import interruptible
from taut.store.dtypes import dtype_name, raw_bytes

_FLOATS = {"bfloat16": Kind.BF16, "float16": Kind.F16, "float32": Kind.F32}
_PLAIN = {4: Kind.Q4_0, 5: Kind.Q5_0, 8: Kind.Q8_0}
_STEPPED = {(4, True): Kind.Q4_K, (5, True): Kind.Q5_K, (6, False): Kind.Q6_K}


def kind_of(matrix: Matrix) -> Kind | None:
    if matrix.exact_dtype is not None:
        return _FLOATS.get(dtype_name(matrix.exact_dtype))
    if matrix.inputs % BLOCK:
        return None
    if isinstance(matrix, LevelMatrix):
        facts = matrix.grid.levels, matrix.grid.group, matrix.grid.scaling, matrix.scale
        return Kind.IQ4_NL if facts == (IQ4_NL_LEVELS, BLOCK, "f16", 1) else None
    if type(matrix) not in (GroupedMatrix, ShiftedMatrix, SteppedMatrix):
        return None
    assert isinstance(matrix, GroupedMatrix)
    bits, table = matrix.grid.bits, matrix.grid.table
    counted = tuple(range(len(table))) if matrix.counts_from_zero else Grid.of_integers(bits, BLOCK).table
    if matrix.transform or matrix.input_bits < 8 or matrix.scale != 1 or table != counted or matrix.grid.paired:
        return None
    if isinstance(matrix, SteppedMatrix):
        steps = (matrix.scales.view(np.uint8), matrix.zeros) if matrix.counts_from_zero else ()
        fits = matrix.grid.group == BLOCK and all(part.max() < 64 for part in steps)
        return _STEPPED.get((bits, matrix.counts_from_zero)) if fits else None
    # Zero points move into the codes, which takes one more bit.
    if matrix.scaling != "f16" or (isinstance(matrix, ShiftedMatrix) and matrix.zeros.max() >> bits):
        return None
    return next((kind for width, kind in _PLAIN.items() if width >= bits + matrix.counts_from_zero), None)


@interruptible
def encode(matrix: Matrix, kind: Kind) -> np.ndarray:
    """Return bytes as [output][the row's blocks], for the type that `kind_of` gave."""
    if matrix.exact_dtype is not None:
        return raw_bytes(matrix.export(matrix.exact_dtype)).reshape(matrix.outputs, -1)
    if isinstance(matrix, LevelMatrix):
        parts = [_halves(untiled(matrix.scales.view(np.float16))), _stacked(unpack_codes(matrix.codes), BLOCK, 2, 4)]
    elif isinstance(matrix, SteppedMatrix):
        parts = _stepped_parts(matrix)
    else:
        assert isinstance(matrix, GroupedMatrix)
        parts = _plain_parts(matrix, kind)
    return np.concatenate(parts, axis=2).reshape(len(parts[0]), -1)[: matrix.outputs]


def _halves(scales: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(scales[..., None], np.float16).view(np.uint8)


def _stacked(codes: np.ndarray, block: int, runs: int, bits: int, run: int | None = None) -> np.ndarray:
    """Pack the low `bits` of each code, as [row][block][bytes]. Neighbouring `runs` share bytes, low bits first."""
    split = (codes & (1 << bits) - 1).reshape(len(codes), -1, runs, run or block // runs)
    joined = np.bitwise_or.reduce(split << (bits * np.arange(runs, dtype=np.uint8))[:, None], axis=2)
    return np.asarray(joined).reshape(len(codes), codes.shape[1] // block, -1)


def _plain_parts(matrix: GroupedMatrix, kind: Kind) -> list[np.ndarray]:
    groups = np.arange(0, matrix.inputs, BLOCK) // matrix.grid.group
    levels, scales = matrix.levels(ALL_TILES).astype(np.int16), _halves(untiled(matrix.scales)[:, groups])
    if isinstance(matrix, ShiftedMatrix):
        levels -= np.repeat(untiled(matrix.zeros)[:, groups], BLOCK, axis=1)
    if kind == Kind.Q8_0:
        return [scales, levels.astype(np.uint8).reshape(len(levels), -1, BLOCK)]
    codes = (levels + (8 if kind == Kind.Q4_0 else 16)).astype(np.uint8)
    fifth = (
        [np.packbits(codes.reshape(len(codes), -1, BLOCK) >> 4, axis=2, bitorder="little")] if kind == Kind.Q5_0 else []
    )
    return [scales, *fifth, _stacked(codes, BLOCK, 2, 4)]


def _stepped_parts(matrix: SteppedMatrix) -> list[np.ndarray]:
    codes, coarse = unpack_codes(matrix.codes), _halves(untiled(matrix.coarse_scales))
    steps = untiled(matrix.scales).view(np.uint8).reshape(len(codes), -1, COARSE_GROUPS)
    if not matrix.counts_from_zero:
        low, high = _stacked(codes, COARSE_BLOCK, 2, 4, 64), _stacked(codes >> 4, COARSE_BLOCK, 4, 2, BLOCK)
        return [low, high, np.repeat(steps, 2, axis=2), coarse]
    zeros = untiled(matrix.zeros).reshape(steps.shape)
    # The first four of each take six bits of a byte. The others take a nibble, and the two bits that are left there.
    six_bits = [part[..., :4] | part[..., 4:] >> 4 << 6 for part in (steps, zeros)]
    head = [coarse, _halves(untiled(matrix.coarse_offsets)), *six_bits, steps[..., 4:] & 15 | zeros[..., 4:] << 4]
    fifth = [_stacked(codes >> 4, COARSE_BLOCK, 8, 1)] if matrix.grid.bits == 5 else []
    return [*head, *fifth, _stacked(codes, COARSE_BLOCK, 2, 4, BLOCK)]
