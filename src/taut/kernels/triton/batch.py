"""Check a batch's tokens, positions and page tables, and lay them end to end so that one copy uploads them."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from taut.kernels.device import PAGE_SLOTS
from taut.kernels.program import Record
from taut.kernels.triton.attention import PIECE_FIELDS, Cache

_NO_TABLES = np.zeros((0, 2, 0), np.int32)  # A program without attention has no page tables.


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    positions: Tensor
    is_long: Tensor  # Says whether LongRoPE rotates the row by its long frequencies.
    wanted: Tensor
    cache: Cache


@dataclass(frozen=True)
class Shape:
    """The sizes that a batch's launches depend on."""

    rows: int
    wanted: int
    pieces: int
    longest_piece: int

    def batch(self, numbers: Tensor, arena: Tensor) -> Batch:
        sizes = [self.rows] * 3 + [self.wanted, self.pieces * len(PIECE_FIELDS)]
        starts = np.cumsum([0, *map(_aligned, sizes)]).tolist()
        tokens, positions, is_long, wanted, pieces = (
            numbers[at:][:size] for at, size in zip(starts, sizes, strict=False)
        )
        cache = Cache(arena, pieces.view(-1, len(PIECE_FIELDS)), numbers[starts[-1] :], self.longest_piece)
        return Batch(tokens, positions, is_long, wanted, cache)


def _aligned(count: int) -> int:
    """Round up to 16 bytes, since Triton compiles a kernel again for a pointer that is aligned otherwise."""
    return -(-count // 4) * 4


def flatten(batch: Record) -> tuple[Shape, np.ndarray]:
    arrays, pieces, tables, row, start = batch.arrays, [], [], 0, 0
    for index, count in enumerate(arrays["sequences"][:, 0].tolist()):
        lines, slots = arrays.get(f"tables {index}", _NO_TABLES), arrays.get(f"slots {index}", _NO_TABLES)
        slot, end = int(slots.max(initial=0)), row + count
        if lines.size and ((slots != slot).any() or slot + count > lines.shape[2] * PAGE_SLOTS):
            raise ValueError("a sequence's tables must all hold its tokens")
        while row < end:
            size = min(end - row, PAGE_SLOTS - slot % PAGE_SLOTS)
            pieces.append((row, size, slot, start, lines.shape[2]))
            row, slot = row + size, slot + size
        tables.append(lines.ravel())
        start += lines.size
    counts, is_long = arrays["sequences"].T
    parts = [arrays["tokens"], arrays["positions"], np.repeat(is_long, counts), arrays["wanted"], np.ravel(pieces)]
    numbers = [np.append(part, [0] * (_aligned(len(part)) - len(part))).astype(np.int32) for part in parts]
    shape = Shape(row, len(arrays["wanted"]), len(pieces), max(piece[1] for piece in pieces))
    return shape, np.concatenate([*numbers, *tables], dtype=np.int32)
