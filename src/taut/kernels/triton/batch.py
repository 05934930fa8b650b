"""Check a batch's tokens, positions and page tables, and lay them end to end so that one copy uploads them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from taut.kernels.device import PAGE_SLOTS
from taut.kernels.program import Record
from taut.kernels.triton.attention import Cache
from taut.kernels.triton.pages import PIECE_FIELDS
from taut.kernels.triton.recurrence import Round

_NO_TABLES = np.zeros((0, 2, 0), np.int32)  # A program without attention has no page tables.


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    positions: Tensor
    is_long: Tensor  # Says whether LongRoPE rotates the row by its long frequencies.
    wanted: Tensor
    cache: Cache
    wanted_cache: Cache  # Its pieces hold only the wanted rows, for attention that follows their selection.
    rounds: Sequence[Round] = ()  # Only the recurrent steps read these.

    def cache_for(self, rows: Tensor) -> Cache:
        return self.cache if len(rows) == len(self.tokens) else self.wanted_cache


@dataclass(frozen=True)
class Shape:
    """The sizes that a batch's launches depend on."""

    rows: int
    wanted: int
    pieces: int
    longest_piece: int
    wanted_pieces: int
    longest_wanted_piece: int

    def batch(self, numbers: Tensor, arena: Tensor, rounds: Sequence[Round] = ()) -> Batch:
        fields = len(PIECE_FIELDS)
        sizes = [self.rows] * 3 + [self.wanted, self.pieces * fields, self.wanted_pieces * fields]
        starts = np.cumsum([0, *map(_aligned, sizes)]).tolist()
        tokens, positions, is_long, wanted, *pieces = (
            numbers[at:][:size] for at, size in zip(starts, sizes, strict=False)
        )
        cache, wanted_cache = (
            Cache(arena, own.view(-1, fields), numbers[starts[-1] :], longest)
            for own, longest in zip(pieces, (self.longest_piece, self.longest_wanted_piece), strict=True)
        )
        return Batch(tokens, positions, is_long, wanted, cache, wanted_cache, rounds)


def _aligned(count: int) -> int:
    """Round up to 16 bytes, since Triton compiles a kernel again for a pointer that is aligned otherwise."""
    return -(-count // 4) * 4


def _wanted_pieces(pieces: list[tuple[int, ...]], wanted: np.ndarray) -> list[tuple[int, ...]]:
    """Cut the pieces down to their wanted rows, which are the last of their sequence, and number those anew."""
    found = []
    for row, size, slot, *tables in pieces:
        first, end = wanted.searchsorted((row, row + size)).tolist()
        if first < end:
            found.append((first, end - first, slot + size - (end - first), *tables))
    return found


def flatten(batch: Record) -> tuple[Shape, np.ndarray]:
    arrays, pieces, tables, row, start = batch.arrays, list[tuple[int, ...]](), [], 0, 0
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
    wanted = pieces if len(arrays["wanted"]) == row else _wanted_pieces(pieces, arrays["wanted"])
    parts = [arrays["tokens"], arrays["positions"], np.repeat(is_long, counts), arrays["wanted"]]
    parts += [np.ravel(pieces), np.ravel(wanted)]
    numbers = [np.append(part, [0] * (_aligned(len(part)) - len(part))).astype(np.int32) for part in parts]
    longest, longest_wanted = (max((piece[1] for piece in own), default=0) for own in (pieces, wanted))
    shape = Shape(row, len(arrays["wanted"]), len(pieces), longest, len(wanted), longest_wanted)
    return shape, np.concatenate([*numbers, *tables], dtype=np.int32)
