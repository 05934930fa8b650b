"""Decode a packed matrix a few rows at a time, since an embedding in float32 may take many gigabytes."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial

import numpy as np

from taut.formats.dense import DenseMatrix
from taut.formats.grouped import GroupedMatrix
from taut.formats.levels import LevelMatrix
from taut.formats.masked import MaskedCodes
from taut.formats.matrix import Matrix
from taut.formats.tiles import TILE_OUTPUTS
from taut.formats.trellis import TrellisMatrix
from taut.store.slabs import slab_rows, slabs
from taut.store.tensor_file import Deferred, temporary_tensor_file

_MOST_HELD_BYTES = 1 << 29  # A larger matrix is decoded into a temporary file.


def _decodes_by_rows(matrix: Matrix) -> bool:
    """Say whether a run of rows can be decoded alone. It can if each array has an entry for each tile, and no more."""
    if isinstance(matrix, TrellisMatrix):
        return True
    tiles = -(-matrix.outputs // TILE_OUTPUTS)
    is_plain = isinstance(matrix, GroupedMatrix | LevelMatrix) and not isinstance(matrix, MaskedCodes)
    return is_plain and all(len(array) == tiles for array in _arrays(matrix).values())


def _arrays(matrix: Matrix) -> dict[str, np.ndarray]:
    values = {own.name: getattr(matrix, own.name) for own in fields(matrix)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _decode_rows(matrix: Matrix, rows: slice) -> np.ndarray:
    if isinstance(matrix, TrellisMatrix):
        return matrix.decode_rows(rows)
    tiles = slice(rows.start // TILE_OUTPUTS, rows.stop // TILE_OUTPUTS)
    parts = {name: array[tiles] for name, array in _arrays(matrix).items()}
    return replace(matrix, outputs=len(range(matrix.outputs)[rows]), **parts).decode()  # type: ignore[arg-type]


def decoded_slabs(matrix: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield what `slabs` would yield for the decoded matrix."""
    if _decodes_by_rows(matrix):
        return ((rows, _decode_rows(matrix, rows)) for rows in slab_rows(matrix.outputs, matrix.inputs))
    return slabs(matrix.values if isinstance(matrix, DenseMatrix) else matrix.decode())


def decoded(matrix: Matrix) -> np.ndarray:
    """Return the weights as floats. A large matrix is mapped from a temporary file, so it need not fit in memory."""
    if isinstance(matrix, DenseMatrix):
        return matrix.values
    shape, dtype = (matrix.outputs, matrix.inputs), np.dtype(np.float32)
    if (size := matrix.outputs * matrix.inputs * dtype.itemsize) <= _MOST_HELD_BYTES or not _decodes_by_rows(matrix):
        weights = np.empty(shape, dtype)
        for rows, slab in decoded_slabs(matrix):
            weights[rows] = slab
        return weights
    parts = {
        str(rows.start): Deferred(dtype, (len(range(shape[0])[rows]), shape[1]), partial(_decode_rows, matrix, rows))
        for rows in slab_rows(*shape)
    }
    # Every slab but the last is a multiple of the file's alignment, so they lie end to end.
    data = temporary_tensor_file(parts, "the decoded weights", lambda: None).data
    return np.frombuffer(data, dtype, offset=len(data) - size).reshape(shape)
