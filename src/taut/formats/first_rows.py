"""Cut the first rows from a packed matrix, without decoding them."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from taut.formats.dense import DenseMatrix
from taut.formats.grouped import GroupedMatrix
from taut.formats.masked import MaskedCodes
from taut.formats.matrix import Matrix
from taut.formats.tiles import TILE_OUTPUTS
from taut.formats.trellis import TrellisMatrix


def first_rows(matrix: Matrix, count: int) -> Matrix | None:
    """Return a matrix of the first `count` rows, or None if the format cannot be cut."""
    match matrix:
        case DenseMatrix():
            return DenseMatrix.of(matrix.values[:count])
        case TrellisMatrix():  # The rows of a band keep their order.
            heights = np.bincount(matrix.widths[:count], minlength=1 + matrix.bands[0].grid.bits)
            codes = [band.codes[: -(-heights[band.grid.bits] // TILE_OUTPUTS)].reshape(-1, 64) for band in matrix.bands]
            return replace(matrix, outputs=count, codes=np.concatenate(codes), row_scales=matrix.row_scales[:count])
        case GroupedMatrix() if not isinstance(matrix, MaskedCodes):  # Each of its arrays starts with the tile.
            values = {own.name: getattr(matrix, own.name) for own in fields(matrix)}
            tiles = -(-count // TILE_OUTPUTS)
            cut: dict[str, Any] = {name: own[:tiles] for name, own in values.items() if isinstance(own, np.ndarray)}
            return replace(matrix, outputs=count, **cut)
    return None
