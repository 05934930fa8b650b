"""Say where the bits of ggml's blocks lie, and move them between blocks and arrays in either direction.

A block's fields are its `codes`, its `scales` and `offsets` as bytes, and the `steps` and `zeros` of its sub-blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from taut.formats.ggml.types import GgmlType

Fields = dict[str, np.ndarray]  # Each is uint8 [block][entry].


@dataclass(frozen=True)
class Piece:
    """Some bytes of a block, which give `width` bits to consecutive entries of a field.

    The first `run` entries take the lowest bits of `run` bytes, the next ones take the bits above those, and so on.
    """

    field: str
    start: int
    size: int
    width: int = 8
    run: int = 0  # Zero stands for all of its bytes.
    shift: int = 0  # These bits lie this far up in an entry.
    first: int = 0  # This is the first entry that it fills.
    only_at: int | None = None  # The rest of each byte then belongs to other pieces.

    @property
    def places(self) -> range:
        return range(0, 8, self.width) if self.only_at is None else range(self.only_at, self.only_at + 1)

    @property
    def entries(self) -> slice:
        return slice(self.first, self.first + self.size * len(self.places))

    def read(self, blocks: np.ndarray) -> np.ndarray:
        stored = np.ascontiguousarray(blocks[:, self.start : self.start + self.size])
        if self.width == 8:
            return stored
        # NumPy is slow on short rows, so each byte's entries, or else each run, move as one element.
        if self.run == 1:
            table = np.stack(self._parts(np.arange(256, dtype=np.uint8)), axis=1)
            return np.asarray(table.view(f"u{len(self.places)}").ravel().take(stored).view(np.uint8))
        runs = [part.view((np.void, self.run or self.size)) for part in self._parts(stored)]
        return np.stack(runs, axis=2).view(np.uint8).reshape(len(blocks), -1)

    def _parts(self, stored: np.ndarray) -> list[np.ndarray]:
        words, mask = stored.view(np.uint32), ((1 << self.width) - 1) * 0x01010101
        return [((words >> at & mask) << self.shift).view(np.uint8) for at in self.places]

    def write(self, entries: np.ndarray, blocks: np.ndarray) -> None:
        bits = entries[:, self.entries] >> self.shift & (1 << self.width) - 1
        runs = bits.reshape(len(blocks), -1, len(self.places), self.run or self.size)
        for index, at in enumerate(self.places):
            blocks[:, self.start : self.start + self.size] |= (runs[:, :, index] << at).reshape(len(blocks), -1)


_SCALE, _OFFSET = Piece("scales", 0, 2), Piece("offsets", 2, 2)
# The first four of each take six bits of a byte. The others take a nibble, and the two bits that are left there.
_SIX_BIT_STEPS = tuple(
    piece
    for name, start, nibble in (("steps", 4, 0), ("zeros", 8, 4))
    for piece in (
        Piece(name, start, 4, 6, only_at=0),
        Piece(name, 12, 4, 4, first=4, only_at=nibble),
        Piece(name, start, 4, 2, shift=4, first=4, only_at=6),
    )
)
PIECES = {
    "Q1_0": (_SCALE, Piece("codes", 2, 16, 1, run=1)),
    "Q2_0": (_SCALE, Piece("codes", 2, 16, 2, run=1)),
    "Q4_0": (_SCALE, Piece("codes", 2, 16, 4)),
    "Q4_1": (_SCALE, _OFFSET, Piece("codes", 4, 16, 4)),
    "Q5_0": (_SCALE, Piece("codes", 6, 16, 4), Piece("codes", 2, 4, 1, run=1, shift=4)),
    "Q5_1": (_SCALE, _OFFSET, Piece("codes", 8, 16, 4), Piece("codes", 4, 4, 1, run=1, shift=4)),
    "Q8_0": (_SCALE, Piece("codes", 2, 32)),
    "Q2_K": (Piece("steps", 0, 16), Piece("codes", 16, 64, 2, run=32), Piece("scales", 80, 2), Piece("offsets", 82, 2)),
    "Q3_K": (
        Piece("codes", 32, 64, 2, run=32),
        Piece("codes", 0, 32, 1, shift=2),
        Piece("steps", 96, 8, 4),
        Piece("steps", 104, 4, 2, shift=4),
        Piece("scales", 108, 2),
    ),
    "Q4_K": (_SCALE, _OFFSET, *_SIX_BIT_STEPS, Piece("codes", 16, 128, 4, run=32)),
    "Q5_K": (_SCALE, _OFFSET, *_SIX_BIT_STEPS, Piece("codes", 48, 128, 4, run=32), Piece("codes", 16, 32, 1, shift=4)),
    "Q6_K": (
        Piece("codes", 0, 128, 4, run=64),
        Piece("codes", 128, 64, 2, run=32, shift=4),
        Piece("steps", 192, 16),
        Piece("scales", 208, 2),
    ),
    "IQ4_NL": (_SCALE, Piece("codes", 2, 16, 4)),
    "IQ4_XS": (
        _SCALE,
        Piece("steps", 4, 4, 4, run=1),
        Piece("steps", 2, 2, 2, run=1, shift=4),
        Piece("codes", 8, 128, 4, run=16),
    ),
    "TQ2_0": (Piece("codes", 0, 64, 2, run=32), Piece("scales", 64, 2)),
    "MXFP4": (Piece("scales", 0, 1), Piece("codes", 1, 16, 4)),
    "NVFP4": (Piece("scales", 0, 4), Piece("codes", 4, 32, 4, run=8)),
}


def read_fields(kind: GgmlType, blocks: np.ndarray) -> Fields:
    """Take apart uint8 [block][byte]."""
    fields: Fields = {}
    for piece in PIECES[kind.name]:
        entries, earlier = piece.read(blocks), fields.get(piece.field)
        if earlier is None:
            fields[piece.field] = entries
        elif piece.shift:
            earlier[:, piece.entries] |= entries
        else:
            fields[piece.field] = np.hstack([earlier, entries])
    return fields


def write_fields(kind: GgmlType, fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Put together the rows of a tensor, from fields that are [output][the row's entries] in any type."""
    outputs, inputs = fields["codes"].shape
    blocks = np.zeros((outputs * inputs // kind.block, kind.block_bytes), np.uint8)
    for piece in PIECES[kind.name]:
        piece.write(np.ascontiguousarray(fields[piece.field]).view(np.uint8).reshape(len(blocks), -1), blocks)
    return blocks.reshape(outputs, -1)
