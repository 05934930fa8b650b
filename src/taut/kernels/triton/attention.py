"""Attend over a paged KV cache: write tokens, pack full pages, and read both kinds of page.

Bytes:  pages have the CPU's sizes and numbers, in an order that suits a GPU. An open page has int16 keys as
        [slot][dimension], fp16 values as [slot][padded dimension], then an fp32 scale for each key and each value.
        A packed one has keys, then values: a word for each channel with a BF16 offset above a BF16 step, then codes as
        [slot][padded dimension]. At 4 bits, the slots s and s + 32 share a byte.
Needs:  pieces, which are runs of one sequence's new tokens that lie in one page. PIECE_FIELDS lists their numbers.
Twin:   taut.graph.torch_executor for open pages, and taut.lm.state.reference_attention for packed ones.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from taut.errors import ModelError
from taut.kernels.device import PAGE_SLOTS
from taut.kernels.program import Record
from taut.kernels.triton.inputs import nearest, nearest_tf32
from taut.kernels.triton.launcher import Launcher

PIECE_FIELDS = ("first row", "tokens", "first slot", "start of its tables", "pages in a table")
MAX_HEAD_SIZE = 256
_FIELDS, _PAGE = tl.constexpr(len(PIECE_FIELDS)), tl.constexpr(PAGE_SLOTS)
_TILE_ROWS = 16
_MOST_SPLITS = 32
_ENCODING_BITS = {"f16": 16, "q8": 8, "q4": 4}


@triton.jit
def _piece(pieces: tl.tensor, number: int) -> tuple[int, int, int]:
    fields = pieces + number * _FIELDS
    return tl.load(fields).to(tl.int64), tl.load(fields + 1), tl.load(fields + 2)


@triton.jit
def _page(
    arena: tl.tensor, pieces: tl.tensor, number: int, tables: tl.tensor, table: int, packed: int, page: int
) -> tl.tensor:
    start, length = tl.load(pieces + number * _FIELDS + 3), tl.load(pieces + number * _FIELDS + 4)
    return arena + tl.load(tables + start + (2 * table + packed) * length + page).to(tl.int64) * 64


@triton.jit
def _rotated(
    heads: tl.tensor,
    angles: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    dims = tl.arange(0, DIMS)[None, :]
    values = tl.load(heads[:, None] + dims, inside[:, None] & (dims < SIZE), 0.0)
    if angles is not None:
        rotates, is_first = inside[:, None] & (dims < 2 * HALF), dims < HALF
        partners = tl.load(heads[:, None] + tl.where(is_first, dims + HALF, dims - HALF), rotates, 0.0)
        cosines = angles + rows[:, None] * (2 * HALF) + dims % HALF
        values *= tl.load(cosines, rotates, 1.0)
        values += tl.where(is_first, -partners, partners) * tl.load(cosines + HALF, rotates, 0.0)
    return values


@triton.jit
def _open_parts(page: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    values, scales = page + 2 * _PAGE * SIZE, page + 2 * _PAGE * (SIZE + PADDED)
    return (
        page.to(tl.pointer_type(tl.int16)),
        values.to(tl.pointer_type(tl.float16)),
        scales.to(tl.pointer_type(tl.float32)),
    )


@triton.jit
def _read_open(
    page: tl.tensor,
    slots: tl.tensor,
    written: tl.tensor,
    dims: tl.tensor,
    SIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    keys, values, scales = _open_parts(page, SIZE, PADDED)
    places = values + slots[:, None] * PADDED if SIDE else keys + slots[:, None] * SIZE
    numbers = tl.load(places + dims[None, :], written[:, None] & (dims < SIZE)[None, :], 0).to(tl.float32)
    return numbers * tl.load(scales + SIDE * _PAGE + slots, written, 0.0)[:, None]


@triton.jit
def _packed_parts(
    page: tl.tensor, SIDE: tl.constexpr, PADDED: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    start = page + SIDE * PADDED * (4 + _PAGE * BITS // 8)
    return start.to(tl.pointer_type(tl.int32)), start + 4 * PADDED


@triton.jit
def _read_packed(
    page: tl.tensor, slots: tl.tensor, dims: tl.tensor, SIDE: tl.constexpr, PADDED: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    ranges, codes = _packed_parts(page, SIDE, PADDED, BITS)
    words, lines = tl.load(ranges + dims, dims < PADDED, 0)[None, :], _PAGE * BITS // 8
    found = tl.load(codes + (slots % lines)[:, None] * PADDED + dims[None, :], (dims < PADDED)[None, :], 0).to(tl.int32)
    levels = (found >> (slots // lines * BITS)[:, None] & (1 << BITS) - 1).to(tl.float32) - ((1 << BITS) - 1) / 2
    return (words & -65536).to(tl.float32, bitcast=True) + (words << 16).to(tl.float32, bitcast=True) * levels


@triton.jit(do_not_specialize=["first_table"])
def write_kernel(
    keys: tl.tensor,
    key_stride: int,
    values: tl.tensor,
    value_stride: int,
    angles: tl.tensor,
    head_stride: int,
    arena: tl.tensor,
    pieces: tl.tensor,
    tables: tl.tensor,
    first_table: int,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HALF: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
):
    number, head, tokens = tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    first_row, count, first_slot = _piece(pieces, number)
    rows, slots, inside, dims = (
        first_row + tokens,
        first_slot % _PAGE + tokens,
        tokens < count,
        tl.arange(0, DIMS)[None, :],
    )
    page = _page(arena, pieces, number, tables, first_table + head, 0, first_slot // _PAGE)
    page_keys, page_values, scales = _open_parts(page, SIZE, PADDED)
    own = inside[:, None] & (dims < SIZE)

    key = _rotated(keys + rows * key_stride + head * head_stride, angles, rows, inside, SIZE, HALF, DIMS)
    largest = tl.maximum(tl.max(tl.abs(key), 1), 2.0**-40)
    tl.store(page_keys + slots[:, None] * SIZE + dims, nearest(key * (32767.0 / largest)[:, None]).to(tl.int16), own)
    tl.store(scales + slots, largest / 32767.0, inside)

    value = tl.load(values + rows[:, None] * value_stride + head * head_stride + dims, own, 0.0)
    exponent = tl.minimum(tl.maximum(tl.max(tl.abs(value), 1).to(tl.int32, bitcast=True) >> 23, 127 - 24), 127 + 126)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(page_values + slots[:, None] * PADDED + dims, (value * inverse[:, None]).to(tl.float16), own)
    tl.store(scales + _PAGE + slots, (exponent << 23).to(tl.float32, bitcast=True), inside)


@triton.jit
def _codes(numbers: tl.tensor, offsets: tl.tensor, steps: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    places = (numbers - offsets[None, :]) * tl.div_rn(1.0, steps)[None, :] + ((1 << BITS) - 1) / 2
    return nearest(tl.minimum(tl.maximum(places, 0.0), (1 << BITS) - 1.0)).to(tl.int32)


@triton.jit(do_not_specialize=["first_table"])
def pack_kernel(
    arena: tl.tensor,
    pieces: tl.tensor,
    tables: tl.tensor,
    first_table: int,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
):
    """Pack 16 channels of a page that a piece has filled. The first page stays open."""
    number, table, dims = tl.program_id(0), first_table + tl.program_id(1), tl.program_id(2) * 16 + tl.arange(0, 16)
    _, count, first_slot = _piece(pieces, number)
    if ((first_slot + count) % _PAGE == 0) & (first_slot >= _PAGE):
        source = _page(arena, pieces, number, tables, table, 0, first_slot // _PAGE)
        target = _page(arena, pieces, number, tables, table, 1, first_slot // _PAGE)
        slots = tl.arange(0, _PAGE // 2)
        for side in tl.static_range(2):
            early = _read_open(source, slots, slots >= 0, dims, side, SIZE, PADDED)
            late = _read_open(source, slots + _PAGE // 2, slots >= 0, dims, side, SIZE, PADDED)
            least, most = tl.min(tl.minimum(early, late), 0), tl.max(tl.maximum(early, late), 0)
            offset_bits = (least * 0.5 + most * 0.5).to(tl.int32, bitcast=True) + 0x8000 & -65536
            offsets = offset_bits.to(tl.float32, bitcast=True)
            reach = tl.maximum(tl.maximum(most - offsets, offsets - least) * (1 / (1 << BITS - 1)), 2.0**-60)
            step_bits = reach.to(tl.int32, bitcast=True) + 0xFFFF & -65536
            steps = step_bits.to(tl.float32, bitcast=True)
            ranges, codes = _packed_parts(target, side, PADDED, BITS)
            tl.store(ranges + dims, offset_bits | step_bits >> 16)
            places = codes + slots[:, None] * PADDED + dims[None, :]
            low, high = _codes(early, offsets, steps, BITS), _codes(late, offsets, steps, BITS)
            if BITS == 4:
                tl.store(places, (low | high << 4).to(tl.uint8))
            else:
                tl.store(places, low.to(tl.uint8))
                tl.store(places + _PAGE // 2 * PADDED, high.to(tl.uint8))


@triton.jit(do_not_specialize=["first_table", "all_rows", "tiles", "window", "members"])
def attend_kernel(
    queries: tl.tensor,
    query_stride: int,
    angles: tl.tensor,
    head_stride: int,
    mixed: tl.tensor,
    logs: tl.tensor,
    all_rows: int,
    arena: tl.tensor,
    pieces: tl.tensor,
    tables: tl.tensor,
    first_table: int,
    tiles: int,
    members: int,
    window: int,
    scale: float,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HALF: tl.constexpr,
    BITS: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    TF32: tl.constexpr,
):
    """Attend a tile of one KV head's queries over one split of the past. Write the mean, and log2 of its weight."""
    number, tile, kv_head, split = (
        tl.program_id(0) // tiles,
        tl.program_id(0) % tiles,
        tl.program_id(1),
        tl.program_id(2),
    )
    first_row, count, first_slot = _piece(pieces, number)
    if tile * ROWS < count * members:
        lanes, dims = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DIMS)
        tokens, heads = lanes // members, kv_head * members + lanes % members
        rows, own_slots, inside, end = first_row + tokens, first_slot + tokens, tokens < count, first_slot + count
        query = (
            _rotated(queries + rows * query_stride + heads * head_stride, angles, rows, inside, SIZE, HALF, DIMS)
            * scale
        )
        # Scores take three TF32 products, which are nearly exact. Wider queries do not fit in registers twice.
        query = nearest_tf32(query, TF32 and DIMS > 128)
        first, last = tl.maximum(first_slot + 1 - window, 0) // SLOTS, tl.cdiv(end, SLOTS)
        each = tl.cdiv(last - first, tl.num_programs(2))
        peak, weight, total = (
            tl.full((ROWS,), -1e30, tl.float32),
            tl.zeros((ROWS,), tl.float32),
            tl.zeros((ROWS, DIMS), tl.float32),
        )
        for step in range(first + split * each, tl.minimum(first + (split + 1) * each, last)):
            page_number, seen = step * SLOTS // _PAGE, step * SLOTS + tl.arange(0, SLOTS)
            slots, is_packed = seen % _PAGE, (page_number > 0) & (page_number < first_slot // _PAGE) & (BITS < 16)
            page = _page(arena, pieces, number, tables, first_table + kv_head, tl.where(is_packed, 1, 0), page_number)
            keys = _read(page, is_packed, slots, seen < end, dims, 0, SIZE, PADDED, BITS)
            keys = tl.trans(nearest_tf32(keys, TF32 and DIMS > 128))
            scores = tl.dot(query, keys, input_precision="tf32" if DIMS > 128 else "tf32x3")
            ages = own_slots[:, None] - seen[None, :]
            scores = tl.where((ages >= 0) & (ages < window), scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shares, fade = nearest_tf32(tl.exp2(scores - new_peak[:, None]), TF32), tl.exp2(peak - new_peak)
            values = _read(page, is_packed, slots, seen < end, dims, 1, SIZE, PADDED, BITS)
            total = tl.dot(shares, nearest_tf32(values, TF32), total * fade[:, None])
            peak, weight = new_peak, weight * fade + tl.sum(shares, 1)
        places, weight = (split * all_rows + rows) * members * tl.num_programs(1) + heads, tl.maximum(weight, 1e-30)
        tl.store(
            mixed + places[:, None] * SIZE + dims[None, :],
            total / weight[:, None],
            inside[:, None] & (dims < SIZE)[None, :],
        )
        tl.store(logs + places, peak + tl.log2(weight), inside)


@triton.jit
def _read(
    page: tl.tensor,
    is_packed: tl.tensor,
    slots: tl.tensor,
    written: tl.tensor,
    dims: tl.tensor,
    SIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    if BITS == 16:
        numbers = _read_open(page, slots, written, dims, SIDE, SIZE, PADDED)
    elif is_packed:
        numbers = _read_packed(page, slots, dims, SIDE, PADDED, BITS)
    else:
        numbers = _read_open(page, slots, written, dims, SIDE, SIZE, PADDED)
    return numbers


@dataclass(frozen=True)
class Cache:
    """The part of the KV cache that a batch reads and writes."""

    arena: Tensor
    pieces: Tensor
    tables: Tensor
    longest_piece: int


class Attention:
    def __init__(self, launcher: Launcher, record: Record, first_table: int) -> None:
        numbers, encoding = record.numbers, record.names["encoding"]
        if encoding not in _ENCODING_BITS:
            raise ValueError(f"a GPU has no kernel for the KV encoding {encoding}")
        self._launcher, self._first_table, self._scale = launcher, first_table, numbers["scale"] * math.log2(math.e)
        self._heads, self.kv_heads, self._size, self._head_stride, window = (
            int(numbers[name]) for name in ("heads", "kv_heads", "head_size", "head_stride", "window")
        )
        self._window, self._bits = min(window or math.inf, 1 << 30), _ENCODING_BITS[encoding]
        if self._size > MAX_HEAD_SIZE:
            raise ModelError(
                f"This model's heads have {self._size} dimensions, and the GPU kernels take up to {MAX_HEAD_SIZE}. "
                "Run it on the CPU."
            )

    def __call__(self, cache: Cache, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor | None) -> Tensor:
        launcher, rows, pieces, size = self._launcher, len(queries), len(cache.pieces), self._size
        members, dims = self._heads // self.kv_heads, max(16, triton.next_power_of_2(size))
        paged = {"arena": cache.arena, "pieces": cache.pieces, "tables": cache.tables, "first_table": self._first_table}
        paged |= {"SIZE": size, "PADDED": -(-size // 16) * 16}
        rotated = {"angles": angles, "head_stride": self._head_stride, "DIMS": dims, "ROWS": _TILE_ROWS}
        rotated |= {"HALF": 0 if angles is None else angles.shape[1] // 2, "num_warps": 4 if dims <= 128 else 8}
        launcher.launch(
            write_kernel,
            (pieces, self.kv_heads, triton.cdiv(cache.longest_piece, _TILE_ROWS)),
            keys=keys,
            key_stride=keys.stride(0),
            values=values,
            value_stride=values.stride(0),
            **paged,
            **rotated,
        )
        if self._bits < 16:  # Without fused multiply-adds, ties are rounded as on the CPU.
            launcher.launch(
                pack_kernel,
                (pieces, self.kv_heads, triton.cdiv(size, 16)),
                BITS=self._bits,
                enable_fp_fusion=False,
                **paged,
            )
        tiles = triton.cdiv(cache.longest_piece * members, _TILE_ROWS)
        splits = min(_MOST_SPLITS, triton.cdiv(4 * launcher.processors, pieces * tiles * self.kv_heads))
        mixed, logs = launcher.empty(splits, rows, self._heads, size), launcher.empty(splits, rows, self._heads, 1)
        launcher.launch(
            attend_kernel,
            (pieces * tiles, self.kv_heads, splits),
            queries=queries,
            query_stride=queries.stride(0),
            mixed=mixed,
            logs=logs,
            all_rows=rows,
            tiles=tiles,
            members=members,
            window=self._window,
            scale=self._scale,
            BITS=self._bits,
            SLOTS=32 if dims <= 64 else 16,
            TF32=launcher.uses_tf32,
            num_stages=1,
            **paged,
            **rotated,
        )
        return (mixed[0] if splits == 1 else (mixed * torch.softmax(logs * math.log(2), 0)).sum(0)).flatten(1)
