"""Turn the rows of a GGUF tensor into a matrix with the same values, and such a matrix back into the same bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from taut.formats.dense import DenseMatrix
from taut.formats.ggml.code_books import BOOK_READERS
from taut.formats.ggml.fields import PIECES, read_fields, write_fields
from taut.formats.ggml.targets import TARGETS, Target, target_of
from taut.formats.ggml.types import GGML_NAMES, GgmlType
from taut.formats.grouped import GroupedMatrix
from taut.formats.levels import FloatGrid, LevelMatrix, pack_parameters
from taut.formats.matrix import Matrix
from taut.formats.numbers import ocp_float_levels
from taut.formats.tiles import TILE_OUTPUTS, pack_codes
from taut.formats.transform import pad_columns, padded
from taut.store.dtypes import BF16

_FLOATS: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "F64": np.dtype(np.float64),
    "BF16": BF16,
}
_SLAB_WEIGHTS = 1 << 19  # Every step of a slab then runs in the cache.


def to_matrix(kind: GgmlType, rows: np.ndarray) -> Matrix:
    """Repack uint8 [output][the row's blocks]. A float type stays where it is, and any other is copied.

    The ValueError for a damaged tensor names what it has, such as "a scale that is NaN or infinite".
    """
    if not kind.holds_weights:
        raise ValueError(f"the type {kind.name}, which holds no weights")
    if not rows.size or rows.shape[1] % kind.block_bytes:
        raise ValueError(f"{len(rows)} rows of {rows.shape[1]} bytes, in blocks of {kind.block_bytes}")
    if kind.name in _FLOATS:
        return DenseMatrix.of(rows.view(_FLOATS[kind.name]))
    if kind.name == "F8_E4M3":
        return _small_floats(rows)
    target = target_of(kind.name)

    def convert(slab: slice) -> dict[str, np.ndarray]:
        blocks = np.asarray(rows[slab]).reshape(-1, kind.block_bytes)
        fields = read_fields(kind, blocks) if kind.name in PIECES else BOOK_READERS[kind.name](blocks)
        return target.arrays(fields, len(rows[slab]))

    return _matrix(target, len(rows), rows.shape[1] // kind.block_bytes * kind.block, convert)


def mxfp4_matrix(codes: np.ndarray, exponents: np.ndarray) -> Matrix:
    """Pack E2M1 codes, as uint8 [output][input], and their E8M0 scales, as uint8 [output][input / 32]."""
    target = TARGETS["MXFP4"]

    def convert(slab: slice) -> dict[str, np.ndarray]:
        return target.arrays({"codes": codes[slab], "scales": exponents[slab]}, len(codes[slab]))

    return _matrix(target, len(codes), codes.shape[1], convert)


def _matrix(target: Target, outputs: int, inputs: int, convert: Callable[[slice], dict[str, np.ndarray]]) -> Matrix:
    arrays = _in_slabs(outputs, inputs, convert)
    return target.layout(outputs, inputs, target.grid, target.scale, transform=None, **arrays)


def _in_slabs(outputs: int, inputs: int, convert: Callable[[slice], dict[str, np.ndarray]]) -> dict[str, Any]:
    """Join the tiles that `convert` makes from a few rows at a time."""
    tiles, step = -(-outputs // TILE_OUTPUTS), max(1, _SLAB_WEIGHTS // (TILE_OUTPUTS * inputs))
    whole: dict[str, np.ndarray] = {}
    for first in range(0, tiles, step):
        for name, part in convert(slice(first * TILE_OUTPUTS, (first + step) * TILE_OUTPUTS)).items():
            if not first:
                whole[name] = np.empty((tiles, *part.shape[1:]), part.dtype)
            whole[name][first : first + step] = part
    return whole


def _small_floats(rows: np.ndarray) -> LevelMatrix:
    def convert(slab: slice) -> dict[str, np.ndarray]:
        if (rows[slab] & 127).max() == 127:
            raise ValueError("a weight that is NaN")
        ones = np.ones((len(rows[slab]), 1), np.float16)
        return {"codes": pack_codes(pad_columns(rows[slab]), 8), "scales": pack_parameters(ones)}

    outputs, inputs = rows.shape
    grid = FloatGrid("E4M3", 8, padded(inputs), tuple(ocp_float_levels(4, 3).tolist()), "f16")
    return LevelMatrix(outputs, inputs, grid, 1.0, **_in_slabs(outputs, inputs, convert))


def type_of(matrix: Matrix) -> GgmlType | None:
    """Return the block type that `to_matrix` would have made this matrix from, if `to_rows` can write it."""
    if not isinstance(matrix, GroupedMatrix) or matrix.transform or matrix.input_bits < 8:
        return None
    for name, target in TARGETS.items():
        kind = GGML_NAMES[name]
        same = (type(matrix), matrix.grid, matrix.scale) == (target.layout, target.grid, target.scale)
        if same and not kind.grows and not matrix.inputs % kind.block and target.fits(matrix, PIECES[name]):
            return kind
    return None


def to_rows(kind: GgmlType, matrix: Matrix) -> np.ndarray:
    """Return uint8 [output][the row's blocks], for the type that `type_of` gave."""
    assert isinstance(matrix, GroupedMatrix)
    return write_fields(kind, TARGETS[kind.name].fields(matrix))
