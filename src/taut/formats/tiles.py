"""Arrange weights in tiles of 16 outputs, units of 32 inputs and quads of 4, as docs/formats.md describes."""

import numpy as np

from taut.formats.transform import UNIT_INPUTS, padded

TILE_OUTPUTS = 16
UNIT_QUADS = 8
# A unit's worth of values and one line follow the last run, so a kernel checks its place only once for each unit.
RUN_PADDING = 576


def tile_counts(outputs: int, inputs: int) -> tuple[int, int]:
    """Return the number of tiles, and of units in each."""
    return -(-outputs // TILE_OUTPUTS), padded(inputs) // UNIT_INPUTS


def tiled(rows: np.ndarray) -> np.ndarray:
    """Rearrange [output][column] as [tile][column][16], with zeros for the outputs that fill the last tile."""
    if extra := -len(rows) % TILE_OUTPUTS:
        rows = np.pad(rows, ((0, extra), (0, 0)))
    return np.ascontiguousarray(rows.reshape(-1, TILE_OUTPUTS, rows.shape[1]).transpose(0, 2, 1))


def untiled(tiles: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(tiles.transpose(0, 2, 1)).reshape(-1, tiles.shape[1])


def to_quads(rows: np.ndarray, quads: int = UNIT_QUADS) -> np.ndarray:
    """Rearrange uint8 [output][padded input] as [tile][unit][quad][64]."""
    words = tiled(np.ascontiguousarray(rows).view(np.uint32))
    return words.view(np.uint8).reshape(len(words), -1, quads, 64)


def from_quads(quads: np.ndarray) -> np.ndarray:
    return untiled(np.ascontiguousarray(quads).view(np.uint32).reshape(len(quads), -1, TILE_OUTPUTS)).view(np.uint8)


def _places(bits: int, quads: int) -> list[tuple[int, int, int, int, int]]:
    """List (quad, line, shift within the byte, shift within the code, mask) for each piece of a unit's codes."""
    places, below = [], 0
    for width in (8, 4, 2, 1):
        if bits & width:
            first = below * quads // 8
            places += [(q, first + q * width // 8, q * width % 8, below, (1 << width) - 1) for q in range(quads)]
            below += width
    return places


def to_planes(quads: np.ndarray, bits: int) -> np.ndarray:
    # With the quad as the first axis, every operation runs on one long array.
    by_quad = np.ascontiguousarray(np.moveaxis(quads, 2, 0))
    lines = np.zeros((bits * len(by_quad) // 8, *by_quad.shape[1:]), np.uint8)
    for quad, line, in_byte, in_code, mask in _places(bits, len(by_quad)):
        part = by_quad[quad] & mask << in_code  # No bit can then cross into another byte of a wider word.
        words = part.view(np.uint64)
        words = words << in_byte - in_code if in_byte >= in_code else words >> in_code - in_byte
        lines[line] |= words.view(np.uint8)
    return np.ascontiguousarray(np.moveaxis(lines, 0, 2))


def from_planes(lines: np.ndarray, count: int = UNIT_QUADS) -> np.ndarray:
    quads = np.zeros((*lines.shape[:2], count, 64), np.uint8)
    for quad, line, in_byte, in_code, mask in _places(lines.shape[2] * 8 // count, count):
        quads[:, :, quad] |= (lines[:, :, line] >> in_byte & mask) << in_code
    return quads


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Rearrange uint8 [output][padded input] as [tile][unit][line][64]."""
    if bits != 4:
        return to_planes(to_quads(codes), bits)
    # A line holds two quads. To join them first halves what is rearranged, which a large checkpoint waits for.
    pairs = np.ascontiguousarray(codes).view(np.uint64) & np.uint64(0x0F0F0F0F0F0F0F0F)
    pairs |= pairs >> np.uint64(28)
    return to_quads(pairs.astype(np.uint32).view(np.uint8), 4)


def unpack_codes(lines: np.ndarray) -> np.ndarray:
    return from_quads(from_planes(lines))


def join_runs(runs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Join and pad the tiles' runs, and also return where each starts."""
    starts = np.cumsum([0, *map(len, runs[:-1])], dtype=np.uint64)
    return np.concatenate([*runs, np.zeros(RUN_PADDING, np.uint8)]), starts


def read_run(data: np.ndarray, start: int, count: int) -> np.ndarray:
    if start + count > len(data):
        raise ValueError("fewer values than its masks call for")
    return data[start : start + count]


def check_runs(data: np.ndarray, starts: np.ndarray) -> None:
    if int(starts.max()) + RUN_PADDING > data.shape[-1]:
        raise ValueError("a tile that starts beyond its values")
