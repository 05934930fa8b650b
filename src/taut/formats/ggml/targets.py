"""Say which layout holds each of ggml's block types, and convert between its arrays and the blocks' fields."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from taut.formats.affine import SteppedMatrix
from taut.formats.ggml.code_books import book_levels
from taut.formats.ggml.fields import Fields, Piece
from taut.formats.grouped import Grid, GroupedMatrix
from taut.formats.numbers import IQ4_NL_LEVELS, ocp_float_levels, small_float_levels
from taut.formats.subblocks import SubblockGrid, SubblockMatrix
from taut.formats.tiles import TILE_OUTPUTS, pack_codes, tiled, unpack_codes, untiled

_LARGEST_EXPONENT = 252  # Beyond this, E2M1's largest level is infinite in fp32.
_DOUBLED_E2M1 = tuple(int(2 * level) for level in small_float_levels(2, 1))
_TERNARY = (-1, 0, 1, 2)


@dataclass(frozen=True)
class Target:
    layout: type[GroupedMatrix]
    grid: Grid
    scale: float = 1.0
    scaling: str = "f16"  # The block's scales are f16, e8m0 or e4m3. With nibbles, a step shares a byte with its zero.
    step_zero: int = 0  # A block's steps are this much too large.

    def arrays(self, fields: Fields, outputs: int) -> dict[str, np.ndarray]:
        """Return the layout's arrays for the fields of some whole rows."""
        rows = {name: entries.reshape(outputs, -1) for name, entries in fields.items()}
        codes = rows["codes"] ^ 128 if self.grid.bits == 8 else rows["codes"]
        arrays = {"codes": pack_codes(codes, self.grid.bits), "scales": tiled(self._scales(rows["scales"]))}
        if "steps" in rows:
            steps = (rows["steps"] - self.step_zero).view(np.uint8 if self.scaling == "nibbles" else np.int8)
            arrays |= {"coarse_scales": arrays["scales"], "scales": tiled(steps)}
        if "zeros" in rows:
            arrays |= {"zeros": tiled(rows["zeros"]), "coarse_offsets": tiled(_finite_halves(rows["offsets"]))}
        elif "offsets" in rows:  # Q4_1 and Q5_1 add theirs.
            offsets = _finite_halves(rows["offsets"])
            arrays["offsets"] = tiled(offsets if "steps" in rows else -offsets)
        none: np.ndarray = np.empty((len(arrays["codes"]), 0, TILE_OUTPUTS), np.float16)
        if self.layout is SteppedMatrix:
            return {"zeros": none.astype(np.uint8), "coarse_offsets": none} | arrays
        return {"coarse_scales": none, "offsets": none} | arrays if self.layout is SubblockMatrix else arrays

    def _scales(self, stored: np.ndarray) -> np.ndarray:
        if self.scaling == "e8m0":
            if stored.max() > _LARGEST_EXPONENT:
                raise ValueError("a scale that is NaN or makes weights infinite")
            return np.asarray(stored + 1)  # The layout reads the exponent 0 as a scale of zero.
        if self.scaling == "e4m3":
            if (stored & 127).max() == 127:
                raise ValueError("a scale that is NaN")
            return np.asarray(ocp_float_levels(4, 3).astype(np.float16)[stored & 127])
        return _finite_halves(stored)

    def fits(self, matrix: GroupedMatrix, pieces: Sequence[Piece]) -> bool:
        """Say whether blocks of these pieces hold the scales of a matrix that has this layout and grid."""
        if (matrix.scaling == "nibbles", matrix.scaling == "e8m0") != (
            self.scaling == "nibbles",
            self.scaling == "e8m0",
        ):
            return False
        fields = self._scale_fields(matrix)
        room = {piece.field: 1 << piece.shift + piece.width for piece in pieces if piece.field != "codes"}
        if self.scaling == "e8m0":
            room["scales"] = _LARGEST_EXPONENT + 1
        return fields.keys() == room.keys() and all(fields[name].view(np.uint8).max() < room[name] for name in room)

    def fields(self, matrix: GroupedMatrix) -> Fields:
        """Undo `arrays`, for any scaling but e4m3. The fields are [output][the row's entries]."""
        codes = unpack_codes(matrix.codes)[: matrix.outputs]
        return {"codes": codes ^ 128 if self.grid.bits == 8 else codes} | self._scale_fields(matrix)

    def _scale_fields(self, matrix: GroupedMatrix) -> Fields:
        used = {name: array for name, array in vars(matrix).items() if isinstance(array, np.ndarray) and array.size}
        fields = {name: untiled(array)[: matrix.outputs] for name, array in used.items() if name != "codes"}
        if self.scaling == "e8m0":
            fields["scales"] = fields["scales"] - 1
        if "coarse_scales" in fields:
            fields |= {"steps": fields["scales"].view(np.uint8) + self.step_zero, "scales": fields.pop("coarse_scales")}
        elif "offsets" in fields:
            fields["offsets"] = -fields["offsets"]
        if "coarse_offsets" in fields:
            fields["offsets"] = fields.pop("coarse_offsets")
        return fields


def _finite_halves(stored: np.ndarray) -> np.ndarray:
    if (stored.view(np.uint16) & 0x7FFF).max() >= 0x7C00:
        raise ValueError("a scale that is NaN or infinite")
    return stored.view(np.float16)


def _counting(bits: int) -> tuple[int, ...]:
    return tuple(range(1 << bits))


TARGETS = {
    "Q1_0": Target(GroupedMatrix, Grid(1, 128, (-1, 1))),
    "Q2_0": Target(GroupedMatrix, Grid(2, 64, _TERNARY)),
    "Q4_0": Target(GroupedMatrix, Grid.of_integers(4, 32)),
    "Q4_1": Target(SubblockMatrix, SubblockGrid(4, 32, _counting(4))),
    "Q5_0": Target(GroupedMatrix, Grid(5, 32)),
    "Q5_1": Target(SubblockMatrix, SubblockGrid(5, 32)),
    "Q8_0": Target(GroupedMatrix, Grid(8, 32)),
    "Q2_K": Target(SubblockMatrix, SubblockGrid(2, 16, _counting(2)), scaling="nibbles"),
    "Q3_K": Target(SubblockMatrix, SubblockGrid.of_integers(3, 16), step_zero=32),
    "Q4_K": Target(SteppedMatrix, Grid(4, 32, _counting(4))),
    "Q5_K": Target(SteppedMatrix, Grid(5, 32)),
    "Q6_K": Target(SubblockMatrix, SubblockGrid(6, 16)),
    "IQ4_NL": Target(SubblockMatrix, SubblockGrid(4, 32, IQ4_NL_LEVELS)),
    "IQ4_XS": Target(SubblockMatrix, SubblockGrid(4, 32, IQ4_NL_LEVELS), step_zero=32),
    "TQ2_0": Target(GroupedMatrix, Grid(2, 256, _TERNARY)),
    "TQ1_0": Target(GroupedMatrix, Grid(2, 256, _TERNARY)),
    "MXFP4": Target(GroupedMatrix, Grid(4, 32, _DOUBLED_E2M1), 0.25, "e8m0"),
    "NVFP4": Target(SubblockMatrix, SubblockGrid(4, 16, _DOUBLED_E2M1), 0.5, "e4m3"),
}
# Each has its group, and the factor that makes its levels and steps integers.
_BOOKS = {
    "IQ1_S": (32, 0.125),
    "IQ1_M": (16, 0.125),
    "IQ2_XXS": (32, 0.125),
    "IQ2_XS": (16, 0.125),
    "IQ2_S": (16, 0.125),
    "IQ3_XXS": (32, 0.25),
    "IQ3_S": (32, 1.0),
}


def target_of(name: str) -> Target:
    if name in TARGETS:
        return TARGETS[name]
    (group, scale), levels = _BOOKS[name], book_levels(name)
    facts = len(levels).bit_length() - 1, group, levels
    return (
        Target(SteppedMatrix, Grid(*facts), scale)
        if group == 32
        else Target(SubblockMatrix, SubblockGrid(*facts), scale)
    )
