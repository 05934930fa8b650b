"""Define the grouped codes of GGUF's types that the other integer layouts cannot hold. See docs/formats.md."""

from dataclasses import dataclass, field, replace

import numpy as np

from taut.formats.affine import times_coarse
from taut.formats.grouped import MAX_TABLE_BITS, NARROW_LEVELS, Grid, GroupedMatrix, round_inputs
from taut.formats.matrix import NativeForm
from taut.formats.tiles import TILE_OUTPUTS, untiled
from taut.formats.transform import UNIT_INPUTS

SUPER_BLOCK = 256
_WIDTHS = {16: (2, 3, 4, 6), 32: (4, 5)}
_WIDE_LEVELS = range(-127, 124)
_SCALINGS: dict[np.dtype, str] = {
    np.dtype(np.float16): "f16",
    np.dtype(np.int8): "stepped",
    np.dtype(np.uint8): "nibbles",
}


@dataclass(frozen=True)
class SubblockGrid(Grid):
    def __post_init__(self) -> None:
        if self.paired or self.bits not in _WIDTHS.get(self.group, ()):
            raise ValueError(f"{self.bits} bits in groups of {self.group}")
        size = 1 << self.bits if self.bits <= MAX_TABLE_BITS else 0
        self.check_table(size, _WIDE_LEVELS if self.group == UNIT_INPUTS else NARROW_LEVELS)

    @property
    def is_wide(self) -> bool:
        return any(level not in NARROW_LEVELS for level in self.table)


@dataclass(frozen=True, eq=False)
class SubblockMatrix(GroupedMatrix, layout="subblocks-16x32"):
    """Grouped codes with groups of 16, a wide table of levels, or an fp16 offset for each group.

    The type of `scales` says what they are. An array that the matrix has no use for has no groups.
    """

    grid: SubblockGrid
    coarse_scales: np.ndarray = field(kw_only=True)
    offsets: np.ndarray = field(kw_only=True)

    def check(self) -> None:
        super().check()
        block = UNIT_INPUTS if self.scaling == "f16" else SUPER_BLOCK
        if self.inputs % block:
            raise ValueError(f"{self.inputs} inputs in blocks of {block}")
        if self.transform or self.input_bits < 8:
            raise ValueError("a transform or narrow inputs in a layout that has neither")
        tiles, groups, _ = self.scales.shape
        coarse = 0 if self.scaling == "f16" else self.inputs // SUPER_BLOCK
        offsets = {"f16": groups if self.offsets.size else 0, "stepped": 0, "nibbles": coarse}[self.scaling]
        self.expect("coarse_scales", np.float16, tiles, coarse, TILE_OUTPUTS)
        self.expect("offsets", np.float16, tiles, offsets, TILE_OUTPUTS)

    def check_scales(self, shape: tuple[int, ...]) -> None:
        self.expect("scales", self.scales.dtype if self.scales.dtype in _SCALINGS else np.float16, *shape)

    @property
    def scaling(self) -> str:
        return _SCALINGS[self.scales.dtype]

    @property
    def counts_from_zero(self) -> bool:
        return bool(self.offsets.size)

    @property
    def label(self) -> str:
        return f"{super().label} in sub-blocks of {self.grid.group}"

    def native_arrays(self) -> dict[str, np.ndarray]:
        offsets = "offsets" if self.scaling == "f16" else "coarse_offsets"
        optional = {"coarse_scales": self.coarse_scales, offsets: self.offsets}
        return super().native_arrays() | {name: array for name, array in optional.items() if array.size}

    def native_form(self) -> NativeForm:
        storage = "halves" if self.grid.group < UNIT_INPUTS else "wide_table" if self.grid.is_wide else "grouped"
        return replace(super().native_form(), storage=storage)

    def group_scales(self, tiles: slice) -> np.ndarray:
        if self.scaling == "f16":
            return super().group_scales(tiles)
        steps = self.scales[tiles] & 15 if self.scaling == "nibbles" else self.scales[tiles]
        return times_coarse(steps, self.coarse_scales[tiles])

    def group_offsets(self, tiles: slice) -> np.ndarray | None:
        if self.scaling == "nibbles":
            return times_coarse(self.scales[tiles] >> 4, self.offsets[tiles])
        return untiled(self.offsets[tiles]).astype(np.float32) if self.offsets.size else None

    def rounded_inputs(self, rows: np.ndarray) -> np.ndarray:
        return (
            round_inputs(rows, self.grid.group, find_peaks=run_peaks)
            if self.grid.is_wide
            else super().rounded_inputs(rows)
        )


def run_peaks(units: np.ndarray) -> np.ndarray:
    """Bound the positive and the negative part of every run in [row][32], adding in the kernels' order.

    A run is the first two, or the last two, inputs of four quads. AVX2 adds its products in one int16.
    """
    parts = np.maximum(np.stack([units, -units], axis=1), 0).reshape(len(units), -1, 4, 2, 2)
    sums = (parts[:, :, 0] + parts[:, :, 2]) + (parts[:, :, 1] + parts[:, :, 3])
    return np.asarray(sums.sum(axis=3).max(axis=(1, 2)))
