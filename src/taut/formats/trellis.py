"""Define trellis codes, with a bit width and a scale for each row. docs/formats.md describes the bytes."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from taut.formats.dense import DenseMatrix
from taut.formats.grouped import ALL_TILES, MAX_GROUP, NARROW_LEVELS, Grid, GroupedMatrix, round_inputs
from taut.formats.matrix import Matrix, NativeForm
from taut.formats.tiles import TILE_OUTPUTS, UNIT_QUADS, from_planes, from_quads, pack_codes, tile_counts, to_quads
from taut.formats.transform import Transform
from taut.store.dtypes import narrow
from taut.store.slabs import slab_rows

WIDTHS = (2, 3, 4, 5, 6, 8)  # At 8 bits a code is a plain integer.
RING_BYTES = 16  # A stream stays within this many bytes of a line, and steps through them two at a time.
_WIDTH_MASK = 7  # These bits of a row's scale also say how many bits its codes have beyond 2.


@dataclass(frozen=True)
class TrellisGrid(Grid):
    """The levels of one width. The table has 16 for each of a weight's two nibbles, and then its plain bits'."""

    def __post_init__(self) -> None:
        if self.bits not in WIDTHS or self.group != MAX_GROUP or self.paired:
            raise ValueError(f"a trellis of {self.bits} bits in groups of {self.group}")
        self.check_table({5: 34, 6: 36, 8: 0}.get(self.bits, 32), range(-127, 128))
        allowed = range(-127, 128) if self.bits == 6 else NARROW_LEVELS
        if self.table and any(sum(end(part) for part in self._parts) not in allowed for end in (min, max)):
            raise ValueError(f"the level table {self.table!s:.80}")

    @property
    def stream_bits(self) -> int:
        """Return the bits that a weight adds to the stream. Any others are plain."""
        return min(self.bits, 4)

    @property
    def window_bits(self) -> int:
        return 10 if self.bits < 4 else 8

    @property
    def _parts(self) -> tuple[tuple[int, ...], ...]:
        return self.table[:16], self.table[16:32], self.table[32:] or (0,)

    @cached_property
    def window_levels(self) -> np.ndarray:
        """Return the level of each window, as [plain bits][window]."""
        near, far, plain = map(np.array, self._parts)
        windows = np.arange(1 << self.window_bits)
        return np.asarray(plain[:, None] + near[windows & 15] + far[windows >> self.window_bits - 4], np.int8)

    def pack(self, codes: np.ndarray) -> np.ndarray:
        """Rearrange uint8 [output][padded input] as [tile][unit][line][64]."""
        if self.bits != 3:
            return pack_codes(codes, self.bits)  # At these widths, a stream and a bit plane are the same thing.
        quads = to_quads(codes)
        lines = np.zeros((*quads.shape[:2], self.bits, 64), np.uint8)
        for quad in range(UNIT_QUADS):
            line, shift = divmod(self.bits * quad, 8)
            lines[:, :, line] |= quads[:, :, quad] << shift
            if shift + self.bits > 8:
                lines[:, :, line + 1] |= quads[:, :, quad] >> 8 - shift
        return lines

    def entries_of(self, lines: np.ndarray) -> np.ndarray:
        """Return each weight's place in the flattened `window_levels`, as [tile][unit][quad][64]."""
        count, first = self.stream_bits, lines[:, :, 0]
        following = np.roll(first.reshape(-1, RING_BYTES), -2, axis=1).reshape(first.shape)
        stream = [line.astype(np.uint16) for line in (*np.moveaxis(lines[:, :, :count], 2, 0), following)]
        entries = np.zeros((*lines.shape[:2], UNIT_QUADS, 64), np.uint16)
        for quad in range(UNIT_QUADS):
            for line in range(count * quad // 8, (count * quad + self.window_bits + 7) // 8):
                shift = 8 * line - count * quad
                entries[:, :, quad] |= stream[line] << shift if shift > 0 else stream[line] >> -shift
        entries &= (1 << self.window_bits) - 1
        if self.bits > count:
            entries |= from_planes(lines[:, :, count:]).astype(np.uint16) << self.window_bits
        return entries

    def levels_of(self, lines: np.ndarray) -> np.ndarray:
        """Return the level of each weight, as int8 [padded output][padded input]."""
        quads = lines ^ 128 if self.bits == 8 else self.window_levels.take(self.entries_of(lines))
        return from_quads(quads.view(np.uint8)).view(np.int8)


@dataclass(frozen=True, eq=False)
class Band(GroupedMatrix):
    """The rows of a trellis matrix that have one width, before their scales. It is never stored on its own."""

    grid: TrellisGrid

    @classmethod
    def of(cls, outputs: int, grid: TrellisGrid, scale: float, codes: np.ndarray, transform: Transform) -> Self:
        inputs = len(transform.channel_scales)
        codes_shape, scales_shape = grid.shapes(outputs, inputs)
        ones = np.broadcast_to(np.float16(1), scales_shape)
        return cls(outputs, inputs, grid, scale, codes.reshape(codes_shape), ones, transform)

    @property
    def label(self) -> str:
        return f"{self.grid.bits}-bit trellis codes" if self.grid.table else super().label

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes

    def native_form(self) -> NativeForm:
        form = super().native_form()
        del form.arrays["scales"]
        return replace(form, storage="trellis" if self.grid.table else "grouped", names={"scaling": "none"})

    def levels(self, tiles: slice = ALL_TILES) -> np.ndarray:
        return self.grid.levels_of(self.codes[tiles]).astype(np.float32)

    def rounded_inputs(self, rows: np.ndarray) -> np.ndarray:
        return round_inputs(rows, self.grid.group, find_peaks=pair_peaks)

    def decode_rows(self, first: int, count: int) -> np.ndarray:
        tiles = slice(first // TILE_OUTPUTS, -(-(first + count) // TILE_OUTPUTS))
        assert self.transform
        return self.transform.unfold(self._folded(tiles)[first % TILE_OUTPUTS :][:count])


def pair_peaks(groups: np.ndarray) -> np.ndarray:
    """Return each row's largest size, or more where AVX2 could otherwise not add two quads' products in an int16.

    One int16 meets the first two, or the last two, inputs of both quads. Neither their positive nor their negative part
    may exceed twice the peak.
    """
    parts = np.maximum(np.stack([groups, -groups], axis=1) / 2, 0).reshape(len(groups), -1, 2, 2, 2)
    return np.asarray(np.maximum(parts.sum(axis=2).sum(axis=3).max(axis=(1, 2)), np.abs(groups).max(axis=1)))


def marked_scales(scales: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Round the rows' scales to fp16 numbers whose lowest bits hold their widths."""
    bits = scales.astype(np.float16).view(np.uint16) & ~np.uint16(_WIDTH_MASK)
    return np.asarray(bits | widths.astype(np.uint16) - 2).view(np.float16)


def scale_values(row_scales: np.ndarray) -> np.ndarray:
    """Return the scales as float32. One below fp16's normal range is zero, whatever width it holds."""
    return np.where(row_scales < np.finfo(np.float16).smallest_normal, 0, row_scales.astype(np.float32))


def _widths_of(row_scales: np.ndarray) -> np.ndarray:
    return np.asarray((row_scales.view(np.uint16) & _WIDTH_MASK) + 2, np.uint8)


def stored_order(widths: np.ndarray) -> np.ndarray:
    """List the rows as they are stored: the widest first, and otherwise in their own order."""
    return np.argsort(~widths.astype(np.uint8), kind="stable")


def stored_places(row_scales: np.ndarray) -> np.ndarray:
    """Return each row's place among those of the bands."""
    places = np.empty(len(row_scales), np.int32)
    places[stored_order(_widths_of(row_scales))] = np.arange(len(places))
    return places


@dataclass(frozen=True, eq=False)
class TrellisMatrix(Matrix, layout="trellis-16x32"):
    """A weight is matrix scale x row scale x level, after the input transform, plus any mean row.

    A row whose scale is zero does not get the mean, so that the zero rows of an embedding stay zero.
    """

    grids: tuple[TrellisGrid, ...]  # Has one for each width that a row may have.
    scale: float
    codes: np.ndarray  # Holds the bands end to end, as [line][64].
    row_scales: np.ndarray
    transform: Transform
    mean: Matrix | None = None

    def check(self) -> None:
        self.expect("row_scales", np.float16, self.outputs)
        if missing := self._heights.keys() - {grid.bits for grid in self.grids}:
            raise ValueError(f"rows of {min(missing)} bits, but not their level table")
        self.expect("codes", np.uint8, None, 64)
        if len(self.codes) < sum(self._line_counts):
            raise ValueError("fewer codes than its rows' widths call for")
        if self.transform.channel_scales.shape != (self.inputs,):
            raise ValueError(f"no {self.inputs} channel scales")
        if self.mean and not (isinstance(self.mean, DenseMatrix) and self.mean.values.shape == (1, self.inputs)):
            raise ValueError("a mean that is not one plain row")

    @property
    def widths(self) -> np.ndarray:
        return _widths_of(self.row_scales)

    @cached_property
    def _heights(self) -> dict[int, int]:
        counts = np.bincount(self.widths).tolist()
        return {bits: counts[bits] for bits in reversed(range(len(counts))) if counts[bits]}

    @property
    def _line_counts(self) -> list[int]:
        counts = ((bits, *tile_counts(height, self.inputs)) for bits, height in self._heights.items())
        return [bits * tiles * units for bits, tiles, units in counts]

    @cached_property
    def bands(self) -> list[Band]:
        bands, start, grids = [], 0, {grid.bits: grid for grid in self.grids}
        for (bits, height), lines in zip(self._heights.items(), self._line_counts, strict=True):
            bands.append(Band.of(height, grids[bits], self.scale, self.codes[start : start + lines], self.transform))
            start += lines
        return bands

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the bands, which a pickle would hold as a second copy of the codes."""
        return {own.name: getattr(self, own.name) for own in fields(self)}

    @cached_property
    def sources(self) -> np.ndarray:
        return stored_places(self.row_scales)

    @property
    def label(self) -> str:
        return "trellis codes"

    def leaves(self) -> Iterator[Matrix]:
        yield from self.bands

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.row_scales.nbytes + (self.mean.nbytes if self.mean else 0)

    def decode_rows(self, rows: slice) -> np.ndarray:
        """Decode a run of rows. Those of one width lie together in their band."""
        widths, sources = self.widths[rows], self.sources[rows]
        weights, above = np.empty((len(widths), self.inputs), np.float32), 0
        for band in self.bands:
            if len(own := np.flatnonzero(widths == band.grid.bits)):
                weights[own] = band.decode_rows(int(sources[own[0]]) - above, len(own))
            above += band.outputs
        weights *= (scales := scale_values(self.row_scales[rows, None]))
        return np.asarray(weights + self.mean.decode() * (scales != 0)) if self.mean else weights

    def decode(self) -> np.ndarray:
        return self.export(np.dtype(np.float32))

    def export(self, dtype: np.dtype[Any]) -> np.ndarray:
        weights = np.empty((self.outputs, self.inputs), dtype)
        for rows in slab_rows(self.outputs, self.inputs):
            weights[rows] = narrow(self.decode_rows(rows), dtype)
        return weights

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        scales = scale_values(self.row_scales)
        products = np.hstack([band.multiply(rows) for band in self.bands])[:, self.sources] * scales
        return np.asarray(products + self.mean.multiply(rows) * (scales != 0) if self.mean else products)
