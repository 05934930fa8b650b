"""Define sparse matrices, which have either a mask and the values that it keeps, or a list for each row."""

from dataclasses import dataclass, replace

import numpy as np

from taut.formats.grouped import ALL_TILES, GroupedMatrix
from taut.formats.matrix import Matrix, NativeForm
from taut.formats.tiles import UNIT_QUADS, check_runs, from_quads, join_runs, read_run, tile_counts, to_quads
from taut.formats.transform import pad_columns
from taut.interrupts import interruptible
from taut.store.dtypes import BF16, widen

MAX_LISTED_INPUTS = 1 << 16


def pack_masks(kept: np.ndarray) -> np.ndarray:
    """Pack bool [output][input] into a uint64 for each quad, as [tile][unit][8]."""
    bits = np.packbits(to_quads(pad_columns(kept.astype(np.uint8))), axis=-1, bitorder="little")
    return np.asarray(bits.view(np.uint64)[..., 0])


def _kept(masks: np.ndarray) -> np.ndarray:
    """Unpack one tile's masks as bool [quad][64]."""
    return np.unpackbits(masks.view(np.uint8), bitorder="little").reshape(-1, 64).view(bool)


def pack_kept(codes: np.ndarray, masks: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the kept codes and each tile's start. At 4 bits, even quads fill the low nibbles and odd ones the high."""
    runs, streams = [], 8 // bits
    for quads, tile_masks in zip(to_quads(pad_columns(codes)), masks, strict=True):
        values, kept = quads.reshape(-1, 64), _kept(tile_masks)
        parts = [values[stream::streams][kept[stream::streams]] for stream in range(streams)]
        runs.append(np.zeros(max(map(len, parts)), np.uint8))
        for stream, part in enumerate(parts):
            runs[-1][: len(part)] |= part << bits * stream
    return join_runs(runs)


def unpack_kept(data: np.ndarray, starts: np.ndarray, masks: np.ndarray, bits: int) -> np.ndarray:
    """Return the codes as uint8 [padded output][padded input], with code 0 for each pruned weight."""
    quads, streams = np.zeros((*masks.shape, 64), np.uint8), 8 // bits
    for tile, start, tile_masks in zip(quads, starts.tolist(), masks, strict=True):
        for stream in range(streams):
            kept = _kept(tile_masks)[stream::streams]
            run = read_run(data, start, int(np.count_nonzero(kept)))
            tile.reshape(-1, 64)[stream::streams][kept] = run >> bits * stream & (1 << bits) - 1
    return from_quads(quads)


def _check_masks(matrix: "MaskedCodes | MaskedFloats", data: np.ndarray) -> None:
    tiles, units = tile_counts(matrix.outputs, matrix.inputs)
    matrix.expect("masks", np.uint64, tiles, units, UNIT_QUADS)
    matrix.expect("starts", np.uint64, tiles)
    check_runs(data, matrix.starts)


@dataclass(frozen=True, eq=False, kw_only=True)
class MaskedCodes(GroupedMatrix, layout="masked-codes-16x32"):
    """Grouped codes that keep only what a mask marks.

    Code 0 is level 0: at 4 bits the table says so, and at 8 bits a code is the level's two's complement.
    """

    masks: np.ndarray
    starts: np.ndarray

    def check_codes(self, shape: tuple[int, ...]) -> None:
        if self.grid.bits not in (4, 8) or self.grid.paired or any(self.grid.table[:1]):
            raise ValueError("masked codes that are neither 8 bits nor 4 with a first level of zero")
        self.expect("codes", np.uint8, None)
        _check_masks(self, self.codes)

    @property
    def label(self) -> str:
        return f"masked {super().label}"

    def native_form(self) -> NativeForm:
        arrays = self.native_arrays() | {"codes": self.masks, "runs": self.codes, "starts": self.starts}
        return replace(super().native_form(), storage="masked codes", arrays=arrays)

    def levels(self, tiles: slice = ALL_TILES) -> np.ndarray:
        codes = unpack_kept(self.codes, self.starts[tiles], self.masks[tiles], self.grid.bits)
        return np.asarray(self.grid.levels[codes] if self.grid.table else codes.view(np.int8).astype(np.float32))


@dataclass(frozen=True, eq=False)
class MaskedFloats(Matrix, layout="masked-bf16-16x32"):
    values: np.ndarray  # Holds the low bytes of the kept BF16 values, then the high ones: [2][count].
    masks: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, kept: np.ndarray) -> "MaskedFloats":
        masks, halves = pack_masks(kept), np.ascontiguousarray(values).view(np.uint8)
        (low, starts), (high, _) = (pack_kept(halves[:, half::2], masks, 8) for half in (0, 1))
        return cls(kept.shape[0], kept.shape[1], np.stack([low, high]), masks, starts)

    def check(self) -> None:
        self.expect("values", np.uint8, 2, None)
        _check_masks(self, self.values)

    @property
    def label(self) -> str:
        return "masked bfloat16"

    def native_form(self) -> NativeForm:
        return NativeForm("masked bfloat16", {"codes": self.masks, "runs": self.values, "starts": self.starts})

    @interruptible
    def decode(self) -> np.ndarray:
        halves = [unpack_kept(half, self.starts, self.masks, 8) for half in self.values]
        return widen(np.stack(halves, axis=-1).view(BF16)[: self.outputs, : self.inputs, 0])


@dataclass(frozen=True, eq=False)
class ListedMatrix(Matrix, layout="row-lists"):
    """A matrix of outliers, which lists a few weights of each row with their columns."""

    scale: float
    ends: np.ndarray  # Says where each row's entries end.
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, weights: np.ndarray, scale: float) -> "ListedMatrix":
        """Make the matrix that equals `scale` times `weights`."""
        rows, columns = np.nonzero(weights)
        ends = np.cumsum(np.bincount(rows, minlength=len(weights)), dtype=np.uint32)
        values = np.clip(weights[rows, columns], -65504, 65504).astype(np.float16)
        return cls(weights.shape[0], weights.shape[1], scale, ends, columns.astype(np.uint16), values)

    def check(self) -> None:
        self.expect("ends", np.uint32, self.outputs)
        self.expect("columns", np.uint16, int(self.ends[-1]))
        self.expect("values", np.float16, int(self.ends[-1]))
        inside = self.inputs <= MAX_LISTED_INPUTS and int(self.columns.max(initial=0)) < self.inputs
        if not inside or (self.ends[1:] < self.ends[:-1]).any():
            raise ValueError("an outlier outside the matrix")

    @property
    def label(self) -> str:
        return "outliers"

    def native_form(self) -> NativeForm:
        arrays = {"ends": self.ends, "columns": self.columns, "values": self.values}
        return NativeForm("listed", arrays, {"scale": self.scale})

    @interruptible
    def decode(self) -> np.ndarray:
        weights = np.zeros((self.outputs, self.inputs), np.float32)
        rows = np.searchsorted(self.ends, np.arange(len(self.values)), side="right")
        np.add.at(weights, (rows, self.columns), self.values.astype(np.float32) * np.float32(self.scale))
        return weights
