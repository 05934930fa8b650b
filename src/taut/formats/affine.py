"""Define grouped codes as other tools store them: with zero points, or with scales in steps. See docs/formats.md."""

from dataclasses import dataclass, field

import numpy as np

from taut.formats.grouped import GroupedMatrix
from taut.formats.tiles import TILE_OUTPUTS, untiled

COARSE_GROUPS = 8


@dataclass(frozen=True, eq=False)
class ShiftedMatrix(GroupedMatrix, layout="shifted-16x32"):
    """Grouped codes with zero points, as GPTQ and AWQ store them: weight = group scale x (level - zero)."""

    zeros: np.ndarray = field(kw_only=True)

    def check(self) -> None:
        super().check()
        self.expect("zeros", np.uint8, *self.scales.shape)

    @property
    def label(self) -> str:
        return f"{super().label} with zero points"

    def native_arrays(self) -> dict[str, np.ndarray]:
        return super().native_arrays() | {"zeros": self.zeros}

    @property
    def counts_from_zero(self) -> bool:
        return True

    def group_offsets(self, tiles: slice) -> np.ndarray:
        return np.asarray(self.group_scales(tiles) * untiled(self.zeros[tiles]))


@dataclass(frozen=True, eq=False)
class SteppedMatrix(GroupedMatrix, layout="stepped-16x32"):
    """Grouped codes as llama.cpp's K-quants store them: weight = coarse scale x step x level - coarse offset x zero.

    `scales` holds the steps. Without offsets, `zeros` and `coarse_offsets` have no groups.
    """

    coarse_scales: np.ndarray = field(kw_only=True)
    zeros: np.ndarray = field(kw_only=True)
    coarse_offsets: np.ndarray = field(kw_only=True)

    def check(self) -> None:
        super().check()
        if self.inputs % (COARSE_GROUPS * self.grid.group):
            raise ValueError(f"{self.inputs} inputs in coarse groups of {COARSE_GROUPS * self.grid.group}")
        tiles, groups, _ = self.scales.shape
        self.expect("coarse_scales", np.float16, tiles, groups // COARSE_GROUPS, TILE_OUTPUTS)
        shifted = groups if self.zeros.size else 0
        self.expect("zeros", np.uint8, tiles, shifted, TILE_OUTPUTS)
        self.expect("coarse_offsets", np.float16, tiles, shifted // COARSE_GROUPS, TILE_OUTPUTS)

    def check_scales(self, shape: tuple[int, ...]) -> None:
        self.expect("scales", np.int8, *shape)

    @property
    def scaling(self) -> str:
        return "stepped"

    @property
    def label(self) -> str:
        return f"{super().label} with stepped scales"

    def native_arrays(self) -> dict[str, np.ndarray]:
        offsets = {"zeros": self.zeros, "coarse_offsets": self.coarse_offsets} if self.zeros.size else {}
        return super().native_arrays() | {"coarse_scales": self.coarse_scales} | offsets

    @property
    def counts_from_zero(self) -> bool:
        return bool(self.zeros.size)

    def group_scales(self, tiles: slice) -> np.ndarray:
        return times_coarse(self.scales[tiles], self.coarse_scales[tiles])

    def group_offsets(self, tiles: slice) -> np.ndarray | None:
        return times_coarse(self.zeros[tiles], self.coarse_offsets[tiles]) if self.zeros.size else None


def times_coarse(steps: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    return untiled(steps * np.repeat(coarse.astype(np.float32), steps.shape[1] // coarse.shape[1], axis=1))
