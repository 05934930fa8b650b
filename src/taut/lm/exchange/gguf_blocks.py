"""Encode packed matrices as llama.cpp's blocks. A matrix that no GGUF type holds exactly has no type here."""

import numpy as np
from gguf import GGMLQuantizationType as Kind

from taut.fit.export_grids import BLOCK
from taut.formats.affine import ShiftedMatrix, SteppedMatrix
from taut.formats.ggml.fields import PIECES, write_fields
from taut.formats.ggml.repack import to_rows, type_of
from taut.formats.ggml.types import GGML_TYPES
from taut.formats.grouped import ALL_TILES, Grid, GroupedMatrix
from taut.formats.levels import LevelMatrix
from taut.formats.matrix import Matrix
from taut.formats.numbers import IQ4_NL_LEVELS
from taut.formats.tiles import unpack_codes, untiled
from taut.interrupts import interruptible
from taut.store.dtypes import dtype_name, raw_bytes

_FLOATS = {"bfloat16": Kind.BF16, "float16": Kind.F16, "float32": Kind.F32}
_PLAIN = {4: Kind.Q4_0, 5: Kind.Q5_0, 8: Kind.Q8_0}
_MOST_SCALE_ERROR = 0.005  # This is about the error of 8-bit codes.


def kind_of(matrix: Matrix) -> Kind | None:
    if matrix.exact_dtype is not None:
        return _FLOATS.get(dtype_name(matrix.exact_dtype))
    if block_type := type_of(matrix):
        return Kind(block_type.number) if block_type.number in tuple(Kind) else None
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
        return Kind.Q6_K if (bits, matrix.grid.group, matrix.counts_from_zero) == (6, BLOCK, False) else None
    # Zero points move into the codes, which takes one more bit.
    if matrix.scaling != "f16" or (isinstance(matrix, ShiftedMatrix) and matrix.zeros.max() >> bits):
        return None
    return next((kind for width, kind in _PLAIN.items() if width >= bits + matrix.counts_from_zero), None)


@interruptible
def encode(matrix: Matrix, kind: Kind) -> np.ndarray:
    """Return bytes as [output][the row's blocks], for the type that `kind_of` gave."""
    if matrix.exact_dtype is not None:
        return raw_bytes(matrix.export(matrix.exact_dtype)).reshape(matrix.outputs, -1)
    block_type = GGML_TYPES[kind]
    if type_of(matrix) is block_type:
        return to_rows(block_type, matrix)
    if isinstance(matrix, LevelMatrix):
        fields = {"codes": unpack_codes(matrix.codes), "scales": untiled(matrix.scales.view(np.float16))}
    elif isinstance(matrix, SteppedMatrix):  # Q6_K has two steps for each of its groups.
        steps = np.repeat(untiled(matrix.scales), 2, axis=1)
        fields = {"codes": unpack_codes(matrix.codes), "scales": untiled(matrix.coarse_scales), "steps": steps}
    else:
        assert isinstance(matrix, GroupedMatrix)
        fields = _plain_fields(matrix, kind)
    return write_fields(block_type, fields)[: matrix.outputs]


def scale_blocks(rows: np.ndarray, kind: Kind, factors: np.ndarray) -> bool:
    """Multiply each row's fp16 scales by its factor, in place. Return whether fp16 holds the products well."""
    block_type = GGML_TYPES[kind]
    blocks = rows.reshape(len(rows), -1, block_type.block_bytes)
    pieces = [piece for piece in PIECES.get(kind.name, ()) if piece.field in ("scales", "offsets")]
    if {piece.size for piece in pieces} != {2}:
        return False
    for piece in pieces:
        scales = blocks[..., piece.start : piece.start + 2].view(np.float16)[..., 0]
        products = scales * factors[:, None]
        with np.errstate(over="ignore"):
            scales[:] = products
        if np.linalg.norm(scales - products) > _MOST_SCALE_ERROR * np.linalg.norm(products):
            return False
    return True


def _plain_fields(matrix: GroupedMatrix, kind: Kind) -> dict[str, np.ndarray]:
    groups = np.arange(0, matrix.inputs, BLOCK) // matrix.grid.group
    levels = matrix.levels(ALL_TILES).astype(np.int16)
    if isinstance(matrix, ShiftedMatrix):
        levels -= np.repeat(untiled(matrix.zeros)[:, groups], BLOCK, axis=1)
    zero = {Kind.Q4_0: 8, Kind.Q5_0: 16, Kind.Q8_0: 0}[kind]
    return {"codes": (levels + zero).astype(np.uint8), "scales": untiled(matrix.scales)[:, groups]}
