"""Write the PTX that decodes trellis codes in registers, four weights at a time.

`prmt` picks four bytes among eight, by four nibbles. A nibble with its top bit set picks a byte's sign instead, which
is zero if no entry exceeds 127. Two of them and an addition therefore look up four entries in a table of 16.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from taut.formats.tiles import UNIT_QUADS
from taut.formats.trellis import TrellisGrid

_EACH_BYTE = 0x01010101


class _Field(NamedTuple):
    """One of the indices that a level is looked up by. Quad q has it at bit `start` + q x `stride` of `lines`."""

    lines: list[str]
    start: int
    stride: int
    width: int
    table: tuple[int, ...]


@functools.cache
def quad_assemblies(grid: TrellisGrid) -> tuple[str, ...]:
    """Return the PTX for each quad of a unit. It takes four bytes of each line, and then of the line that follows.

    Two quads are decoded together. Each keeps its own half, and the assembler merges the work that they share.
    """
    lines = [f"${1 + line}" for line in range(grid.bits + 1)]
    if not grid.table:
        return tuple(f"xor.b32 $0, {line}, 0x80808080;" for line in lines[:-1])
    stream, plain = [*lines[: grid.stream_bits], lines[-1]], lines[grid.stream_bits : -1]
    fields = [
        _Field(stream, 0, grid.stream_bits, 4, grid.table[:16]),
        _Field(stream, grid.window_bits - 4, grid.stream_bits, 4, grid.table[16:32]),
        *([_Field(plain, 0, len(plain), len(plain), grid.table[32:])] if plain else []),
    ]
    return tuple(
        f"{{ .reg .b32 low, high, at, part; {'; '.join(_decode(fields, quad))}; }}" for quad in range(UNIT_QUADS)
    )


def _decode(fields: list[_Field], quad: int) -> Iterator[str]:
    """The sums count from -128, so that no byte carries into the next."""
    least = 128 + sum(min(field.table) for field in fields)
    yield from (f"mov.b32 {total}, {least * _EACH_BYTE:#x}" for total in ("low", "high"))
    for field in fields:
        yield from _gather_indices(field, quad - quad % 2)
        yield from _add_entries("low", field.table)
        yield "shr.u32 at, at, 16"
        yield from _add_entries("high", field.table)
    yield f"prmt.b32 low, low, high, {0x7531 if quad % 2 else 0x6420:#x}"
    yield "xor.b32 $0, low, 0x80808080"


def _gather_indices(field: _Field, quad: int) -> Iterator[str]:
    """Put this quad's indices in the low nibbles of `at`, and the next quad's in the high ones."""
    moves: dict[tuple[int, int], list[int]] = defaultdict(list)
    for target in (*range(field.width), *range(4, 4 + field.width)):
        line, source = divmod(field.start + (quad + target // 4) * field.stride + target % 4, 8)
        moves[line, target - source].append(1 << target)
    yield "mov.b32 at, 0"
    for (line, shift), bits in moves.items():
        yield f"{'shl.b32' if shift > 0 else 'shr.u32'} part, {field.lines[line]}, {abs(shift)}"
        yield f"and.b32 part, part, {functools.reduce(operator.or_, bits) * _EACH_BYTE:#x}"
        yield "or.b32 at, at, part"


def _add_entries(total: str, table: tuple[int, ...]) -> Iterator[str]:
    """Add the entries that the low half of `at` picks. A table that spans more than 127 is the sum of two."""
    entries = np.pad(np.subtract(table, min(table)), (0, -len(table) % 8))
    for share in (entries,) if entries.max() <= 127 else (entries // 2, entries - entries // 2):
        for half, (first, second) in enumerate(share.astype(np.uint8).view("<u4").reshape(-1, 2).tolist()):
            yield f"xor.b32 part, at, {0x88888888 * half:#x}"
            yield f"prmt.b32 part, {first:#x}, {second:#x}, part"
            yield f"add.u32 {total}, {total}, part"
