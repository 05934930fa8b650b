"""Grouped codes: weight = matrix scale x group scale x level[code], in tiles of 16 outputs. See docs/formats.md."""

from dataclasses import dataclass

import numpy as np

from taut.formats.transform import UNIT_INPUTS, Transform, padded

LAYOUT = "grouped-16x32"
TILE_OUTPUTS = 16
MAX_TABLE_BITS = 4
MAX_GROUP = 256


@dataclass(frozen=True)
class Grid:
    bits: int
    group: int
    table: tuple[int, ...] = ()  # Up to 4 bits, a level for each code. Wider codes count up from -2^(bits-1).

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 8 or self.group not in range(UNIT_INPUTS, MAX_GROUP + 1, UNIT_INPUTS):
            raise ValueError(f"{self.bits} bits in groups of {self.group}")
        size = 1 << self.bits if self.bits <= MAX_TABLE_BITS else 0
        if len(self.table) != size or any(level not in range(-64, 64) for level in self.table):
            raise ValueError(f"the level table {self.table}")

    @property
    def levels(self) -> np.ndarray:
        half = 1 << self.bits - 1
        return np.array(self.table or range(-half, half), np.float32)

    def shapes(self, outputs: int, inputs: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the stored codes and scales."""
        tiles = -(-outputs // TILE_OUTPUTS)
        return (tiles, padded(inputs) // UNIT_INPUTS, self.bits, 64), (tiles, -(-inputs // self.group), TILE_OUTPUTS)


def _places(bits: int) -> list[tuple[int, int, int, int, int]]:
    """(quad, line, shift within the byte, shift within the code, mask) for each piece of a unit's codes."""
    places, below = [], 0
    for width in (8, 4, 2, 1):
        if bits & width:
            places += [
                (quad, below + quad * width // 8, quad * width % 8, below, (1 << width) - 1) for quad in range(8)
            ]
            below += width
    return places


def _tiled(rows: np.ndarray) -> np.ndarray:
    """[output][column] to [tile][column][16], with zeros for the outputs that fill the last tile."""
    rows = np.pad(rows, ((0, -len(rows) % TILE_OUTPUTS), (0, 0)))
    return np.ascontiguousarray(rows.reshape(-1, TILE_OUTPUTS, rows.shape[1]).transpose(0, 2, 1))


def _untiled(tiles: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(tiles.transpose(0, 2, 1)).reshape(-1, tiles.shape[1])


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint8 [output][padded input] to [tile][unit][line][64]."""
    quads = _tiled(np.ascontiguousarray(codes).view(np.uint32))
    quads = quads.view(np.uint8).reshape(len(quads), -1, 8, 64)
    lines = np.zeros((*quads.shape[:2], bits, 64), np.uint8)
    for quad, line, in_byte, in_code, mask in _places(bits):
        lines[:, :, line] |= (quads[:, :, quad] >> in_code & mask) << in_byte
    return lines


def unpack_codes(lines: np.ndarray) -> np.ndarray:
    quads = np.zeros((*lines.shape[:2], 8, 64), np.uint8)
    for quad, line, in_byte, in_code, mask in _places(lines.shape[2]):
        quads[:, :, quad] |= (lines[:, :, line] >> in_byte & mask) << in_code
    return _untiled(quads.view(np.uint32).reshape(len(quads), -1, TILE_OUTPUTS)).view(np.uint8)


def pack_scales(scales: np.ndarray) -> np.ndarray:
    return _tiled(scales.astype(np.float16))


@dataclass(frozen=True, eq=False)
class GroupedMatrix:
    outputs: int
    inputs: int
    grid: Grid
    scale: float
    codes: np.ndarray
    scales: np.ndarray
    transform: Transform | None

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def decode_folded(self) -> np.ndarray:
        """P, as float32 [output][padded input]."""
        levels = self.grid.levels[unpack_codes(self.codes)]
        scales = np.repeat(_untiled(self.scales).astype(np.float32) * np.float32(self.scale), self.grid.group, axis=1)
        return np.asarray((levels * scales[:, : levels.shape[1]])[: self.outputs])

    def decode(self) -> np.ndarray:
        """P T: the float32 matrix that this one stands for."""
        folded = self.decode_folded()
        return self.transform.unfold(folded) if self.transform else folded[:, : self.inputs]


def round_inputs(rows: np.ndarray, group: int) -> np.ndarray:
    """Transformed inputs as the kernels see them: each group of a row on its own grid of -127..127."""
    rounded = np.zeros_like(rows)
    for start in range(0, rows.shape[1], group):
        values = rows[:, start : start + group]
        peak = np.abs(values).max(axis=1, keepdims=True)
        inverse = np.divide(127, peak, out=np.zeros_like(peak), where=peak > 1e-30)
        rounded[:, start : start + group] = np.rint(values * inverse) * (peak / 127)
    return rounded
