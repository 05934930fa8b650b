"""Define grouped codes for int8 arithmetic: weight = matrix scale x group scale x level[code]. See docs/formats.md."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from taut.formats.matrix import Matrix, NativeForm
from taut.formats.tiles import TILE_OUTPUTS, from_planes, from_quads, tile_counts, tiled, to_planes, to_quads, untiled
from taut.formats.transform import UNIT_INPUTS, Transform, pad_columns
from taut.store.dtypes import narrow

MAX_TABLE_BITS = 4
MAX_GROUP = 256
NARROW_LEVELS = range(-64, 64)
ALL_TILES = slice(None)
_TILES_AT_ONCE = 64


@dataclass(frozen=True)
class Grid:
    bits: int
    group: int
    table: tuple[int, ...] = ()  # Gives each code's level up to 4 bits. Wider codes count up from -2^(bits-1).
    # Two weights share a code of twice the bits; the table lists every first level, then every second.
    paired: bool = False

    def __post_init__(self) -> None:
        widths = range(2, MAX_TABLE_BITS + 1) if self.paired else range(1, 9)
        if self.bits not in widths or self.group not in range(UNIT_INPUTS, MAX_GROUP + 1, UNIT_INPUTS):
            raise ValueError(f"{self.bits} bits in groups of {self.group}")
        size = 2 << 2 * self.bits if self.paired else 1 << self.bits if self.bits <= MAX_TABLE_BITS else 0
        self.check_table(size, NARROW_LEVELS)

    def check_table(self, size: int, allowed: range) -> None:
        if len(self.table) != size or any(level not in allowed for level in self.table):
            raise ValueError(f"the level table {self.table!s:.80}")

    @classmethod
    def of_integers(cls, bits: int, group: int) -> Self:
        half = 1 << bits - 1
        return cls(bits, group, tuple(range(-half, half)) if bits <= MAX_TABLE_BITS else ())

    @property
    def levels(self) -> np.ndarray:
        half = 1 << self.bits - 1
        return np.array(self.table or range(-half, half), np.float32)

    @cached_property
    def native_tables(self) -> list[np.ndarray]:
        return np.split(np.array(self.table, np.int8), 1 + self.paired)

    def shapes(self, outputs: int, inputs: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes of the stored codes and scales."""
        tiles, units = tile_counts(outputs, inputs)
        return (tiles, units, self.bits, 64), (tiles, -(-inputs // self.group), TILE_OUTPUTS)


def pack_scales(scales: np.ndarray) -> np.ndarray:
    return tiled(scales.astype(np.float16))


def pack_pairs(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack uint8 [output][padded input / 2] codes. Code 4 j + i stands for the inputs 8 j + i and 8 j + 4 + i."""
    return to_planes(to_quads(codes, 4), 2 * bits)


def powers_of_two(exponents: np.ndarray) -> np.ndarray:
    """Convert E8M0 bytes to floats. The byte 0 gives zero."""
    return np.asarray((exponents.astype(np.uint32) << 23).view(np.float32))


@dataclass(frozen=True, eq=False)
class GroupedMatrix(Matrix, layout="grouped-16x32"):
    grid: Grid
    scale: float
    codes: np.ndarray
    scales: np.ndarray  # Holds fp16 numbers or E8M0 bytes.
    transform: Transform | None
    input_bits: int = 8
    wide_groups: int = 0  # This many leading groups of the input get 8 bits whatever `input_bits` is.

    def check(self) -> None:
        codes, scales = self.grid.shapes(self.outputs, self.inputs)
        self.check_codes(codes)
        self.check_scales(scales)
        if self.transform and self.transform.channel_scales.shape != (self.inputs,):
            raise ValueError(f"no {self.inputs} channel scales")
        if not (2 <= self.input_bits <= 8 and 0 <= self.wide_groups <= scales[1]):
            raise ValueError(f"inputs of {self.input_bits} bits after {self.wide_groups} groups")

    def check_codes(self, shape: tuple[int, ...]) -> None:
        self.expect("codes", np.uint8, *shape)

    def check_scales(self, shape: tuple[int, ...]) -> None:
        self.expect("scales", np.uint8 if self.scaling == "e8m0" else np.float16, *shape)

    @property
    def scaling(self) -> str:
        return "e8m0" if self.scales.dtype == np.uint8 else "f16"

    @property
    def counts_from_zero(self) -> bool:
        """Say whether a code beyond 4 bits is its own level, as it is with offsets."""
        return False

    @property
    def label(self) -> str:
        inputs = f" with {self.input_bits}-bit inputs" if self.input_bits < 8 else ""
        return f"{self.grid.bits}-bit {'pairs' if self.grid.paired else 'codes'}{inputs}"

    def native_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"codes": self.codes, "scales": self.scales}
        if self.transform:
            arrays["channel_scales"] = np.require(self.transform.channel_scales, np.float32, ["C", "A"])
        return arrays

    def native_form(self) -> NativeForm:
        numbers = {"bits": self.grid.bits, "group": self.grid.group, "scale": self.scale}
        numbers |= {"input_bits": self.input_bits, "wide_groups": self.wide_groups}
        if self.transform:
            numbers["block"] = self.transform.block
        storage = "paired" if self.grid.paired else "grouped"
        return NativeForm(storage, self.native_arrays(), numbers, {"scaling": self.scaling}, self.grid.native_tables)

    def levels(self, tiles: slice = ALL_TILES) -> np.ndarray:
        """Return the level of each weight, as [padded output][padded input]."""
        if self.counts_from_zero and not self.grid.table:
            return from_quads(from_planes(self.codes[tiles])).astype(np.float32)
        if not self.grid.paired:
            return np.asarray(self.grid.levels[from_quads(from_planes(self.codes[tiles]))])
        codes = from_quads(from_planes(self.codes[tiles], 4))
        halves = [table[codes].reshape(len(codes), -1, 4) for table in self.grid.levels.reshape(2, -1)]
        return np.concatenate(halves, axis=2).reshape(len(codes), -1)

    def group_scales(self, tiles: slice) -> np.ndarray:
        """Return the scales as float32 [padded output][group], without the matrix's own scale."""
        scales = untiled(self.scales[tiles])
        return powers_of_two(scales) if self.scaling == "e8m0" else scales.astype(np.float32)

    def group_offsets(self, tiles: slice) -> np.ndarray | None:
        """Return what is subtracted from each weight of a group, in the form of `group_scales`."""
        return None

    def _folded(self, tiles: slice) -> np.ndarray:
        """Return the weights P that multiply the transformed inputs, as float32 [padded output][padded input]."""
        levels = self.levels(tiles)

        def spread(numbers: np.ndarray) -> np.ndarray:
            return np.repeat(numbers * np.float32(self.scale), self.grid.group, axis=1)[:, : levels.shape[1]]

        levels *= spread(self.group_scales(tiles))
        offsets = self.group_offsets(tiles)
        if offsets is not None:
            levels -= spread(offsets)
        return levels

    def decode(self) -> np.ndarray:
        return self.export(np.dtype(np.float32))

    def export(self, dtype: np.dtype[Any]) -> np.ndarray:
        """Compute P T a few tiles at a time, since an embedding may be gigabytes."""
        weights = np.empty((len(self.scales) * TILE_OUTPUTS, self.inputs), dtype)
        for first in range(0, len(self.scales), _TILES_AT_ONCE):
            folded = self._folded(slice(first, first + _TILES_AT_ONCE))
            rows = self.transform.unfold(folded) if self.transform else folded[:, : self.inputs]
            weights[first * TILE_OUTPUTS :][: len(rows)] = narrow(rows, dtype)
        return weights[: self.outputs]

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        transformed = self.transform.apply(rows) if self.transform else pad_columns(rows)
        return np.asarray(self.rounded_inputs(transformed) @ self._folded(ALL_TILES)[: self.outputs].T)

    def rounded_inputs(self, rows: np.ndarray) -> np.ndarray:
        return round_inputs(rows, self.grid.group, self.input_bits, self.wide_groups)


def _largest_sizes(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(rows).max(axis=1))


def round_inputs(
    rows: np.ndarray,
    group: int,
    bits: int = 8,
    wide_groups: int = 0,
    find_peaks: Callable[[np.ndarray], np.ndarray] = _largest_sizes,
) -> np.ndarray:
    """Round transformed inputs as the kernels do, with a symmetric grid for each group of a row."""
    rounded = np.zeros_like(rows)
    for start in range(0, rows.shape[1], group):
        top = 127 if start < wide_groups * group else (1 << bits - 1) - 1
        values = rows[:, start : start + group]
        peak = find_peaks(values)[:, None]
        inverse = np.divide(top, peak, out=np.zeros_like(peak), where=peak > 1e-30)
        rounded[:, start : start + group] = np.rint(values * inverse) * (peak / top)
    return rounded
