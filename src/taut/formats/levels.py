"""Define codes with any float levels, such as small floats, posits and NF4, for fp32 products. See docs/formats.md."""

from dataclasses import dataclass

import numpy as np

from taut.formats.grouped import MAX_TABLE_BITS, powers_of_two
from taut.formats.matrix import MAX_EXTENT, Matrix, NativeForm
from taut.formats.numbers import small_float_levels
from taut.formats.tiles import TILE_OUTPUTS, tile_counts, tiled, unpack_codes, untiled
from taut.formats.transform import padded
from taut.interrupts import interruptible
from taut.store.dtypes import BF16, widen

HALF_UNIT = 16
# A scaling says how a group's levels become weights. Each takes this many bytes for a group of one tile.
SCALING_BYTES = {"f16": 32, "f32": 64, "e8m0": 16, "e4m3": 16, "nested": 20, "cubic": 128}
_LANES = np.arange(TILE_OUTPUTS, dtype=np.uint32)


@dataclass(frozen=True)
class FloatGrid:
    name: str
    bits: int
    group: int  # May be any multiple of 16. One that is wider than the matrix gives a scale to each row.
    levels: tuple[float, ...]  # Gives each code's level. Beyond 4 bits, each is exact in BF16.
    scaling: str

    def __post_init__(self) -> None:
        most = MAX_TABLE_BITS if self.scaling == "cubic" else 8
        if not 2 <= self.bits <= most or self.group not in range(HALF_UNIT, MAX_EXTENT + 1, HALF_UNIT):
            raise ValueError(f"{self.bits} bits in groups of {self.group}")
        if self.scaling not in SCALING_BYTES:
            raise ValueError(f"the scaling {self.scaling!r:.80}")
        sound = len(self.levels) == 1 << self.bits and all(abs(level) < 3e38 for level in self.levels)
        if not sound or (self.bits > MAX_TABLE_BITS and (self.table.view(np.uint32) & 0xFFFF).any()):
            raise ValueError(f"the level table {self.levels!s:.80}")

    @property
    def table(self) -> np.ndarray:
        return np.array(self.levels, np.float32)

    def groups(self, inputs: int) -> int:
        return -(-padded(inputs) // self.group)


def pack_parameters(*parameters: np.ndarray) -> np.ndarray:
    """Pack arrays of [output][group], each in its stored type, as [tile][group][bytes]."""
    return np.concatenate([tiled(parameter).view(np.uint8) for parameter in parameters], axis=2)


def pack_nested(codes: np.ndarray, steps: np.ndarray, bases: np.ndarray) -> np.ndarray:
    """Pack the 3-bit codes [2][tile][16] of scales and zero points, with their BF16 steps and bases [2][tile]."""
    codes = codes.astype(np.uint32)
    low = ((codes & 3) << 2 * _LANES).sum(axis=2, dtype=np.uint32)
    high = ((codes >> 2) << _LANES).sum(axis=2, dtype=np.uint16)
    return np.concatenate([np.ascontiguousarray(part.T).view(np.uint8) for part in (low, high, steps, bases)], axis=1)


@dataclass(frozen=True, eq=False)
class LevelMatrix(Matrix, layout="levels-16x32"):
    grid: FloatGrid
    scale: float
    codes: np.ndarray
    scales: np.ndarray  # [tile][group][bytes]

    def check(self) -> None:
        tiles, units = tile_counts(self.outputs, self.inputs)
        self.expect("codes", np.uint8, tiles, units, self.grid.bits, 64)
        self.expect("scales", np.uint8, tiles, self.grid.groups(self.inputs), SCALING_BYTES[self.grid.scaling])

    @property
    def label(self) -> str:
        return self.grid.name

    def native_form(self) -> NativeForm:
        grid, arrays = self.grid, {"codes": self.codes, "scales": self.scales}
        numbers = {"bits": grid.bits, "group": grid.group, "scale": self.scale}
        high, low = (grid.table.view(np.uint8)[byte::4] for byte in (3, 2))
        tables = [grid.table] if grid.bits <= MAX_TABLE_BITS else [high, low]
        return NativeForm("levels", arrays, numbers, {"scaling": grid.scaling}, tables)

    def _field(self, start: int, end: int, dtype: object) -> np.ndarray:
        return np.ascontiguousarray(self.scales[..., start:end]).view(dtype)  # type: ignore[call-overload,no-any-return]

    def scales_and_zeros(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the scales and zero points as float32 [padded output][group].

        Unless the scaling is cubic, weight = matrix scale x scale x (level - zero).
        """
        match self.grid.scaling:
            case "e8m0":
                scales = powers_of_two(self.scales)
            case "e4m3":
                scales = small_float_levels(4, 3)[self.scales & 127]
            case "nested":
                low, high = self._field(0, 8, np.uint32)[..., None], self._field(8, 12, np.uint16)[..., None]
                codes = (low >> 2 * _LANES & 3 | (high >> _LANES & 1) << 2).astype(np.float32)
                steps, bases = (widen(self._field(start, start + 4, BF16))[..., None] for start in (12, 16))
                both = codes * steps + bases
                return untiled(both[:, :, 0]), untiled(both[:, :, 1])
            case kind:
                scales = self._field(0, 64, np.float16 if kind == "f16" else np.float32)
        return untiled(scales.astype(np.float32)), None

    @interruptible
    def decode(self) -> np.ndarray:
        levels, (scales, zeros) = self.grid.table[unpack_codes(self.codes)], self.scales_and_zeros()
        group_of = np.arange(levels.shape[1]) // self.grid.group
        factors = scales[:, group_of]
        if zeros is not None:
            levels -= zeros[:, group_of]
        if self.grid.scaling == "cubic":
            a, b = (untiled(self._field(at, at + 32, np.float16).astype(np.float32))[:, group_of] for at in (64, 96))
            factors *= a + np.abs(levels) * (b + np.abs(levels) * (1 - a - b))
        return np.asarray((levels * factors)[: self.outputs, : self.inputs] * np.float32(self.scale))
