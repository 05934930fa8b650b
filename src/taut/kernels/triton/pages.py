"""Keep a paged KV cache on a GPU: write tokens, pack full pages, and read both kinds of page.

Bytes:  pages have the CPU's sizes and numbers, in an order that suits a GPU. An open page has int16 keys as
        [slot][dimension], fp16 values as [slot][padded dimension], then an fp32 scale for each key and each value.
        A packed one has keys, then values: a word for each channel with a BF16 offset above a BF16 step, then codes as
        [slot][padded dimension]. At 4 bits, the slots s and s + 32 share a byte.
Needs:  pieces, which are runs of one sequence's new tokens that lie in one page. PIECE_FIELDS lists their numbers.
Twin:   taut.graph.torch_attention for open pages, and taut.lm.state.reference_attention for packed ones.
"""

import triton
import triton.language as tl

from taut.kernels.device import PAGE_SLOTS
from taut.kernels.triton.inputs import nearest

PIECE_FIELDS = ("first row", "tokens", "first slot", "start of its tables", "pages in a table")
_FIELDS, _PAGE = tl.constexpr(len(PIECE_FIELDS)), tl.constexpr(PAGE_SLOTS)


@triton.jit
def read_piece(pieces: tl.tensor, number: int) -> tuple[int, int, int]:
    fields = pieces + number * _FIELDS
    return tl.load(fields).to(tl.int64), tl.load(fields + 1), tl.load(fields + 2)


@triton.jit
def find_page(
    arena: tl.tensor, pieces: tl.tensor, number: int, tables: tl.tensor, table: int, packed: int, page: int
) -> tl.tensor:
    start, length = tl.load(pieces + number * _FIELDS + 3), tl.load(pieces + number * _FIELDS + 4)
    return arena + tl.load(tables + start + (2 * table + packed) * length + page).to(tl.int64) * 64


@triton.jit
def load_rotated(
    heads: tl.tensor,
    angles: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    dims: tl.tensor,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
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
    VALUE_SIZE: tl.constexpr,
) -> tl.tensor:
    PADDED: tl.constexpr = (VALUE_SIZE + 15) // 16 * 16
    keys, values, scales = _open_parts(page, SIZE, PADDED)
    inside = dims < (VALUE_SIZE if SIDE else SIZE)
    places = values + slots[:, None] * PADDED if SIDE else keys + slots[:, None] * SIZE
    numbers = tl.load(places + dims[None, :], written[:, None] & inside[None, :], 0).to(tl.float32)
    return numbers * tl.load(scales + SIDE * _PAGE + slots, written, 0.0)[:, None]


@triton.jit
def _packed_parts(
    page: tl.tensor, SIDE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    start = page + SIDE * ((SIZE + 15) // 16 * 16) * (4 + _PAGE * BITS // 8)
    return start.to(tl.pointer_type(tl.int32)), start + 4 * PADDED


@triton.jit
def _read_packed(
    page: tl.tensor,
    slots: tl.tensor,
    dims: tl.tensor,
    SIDE: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    PADDED: tl.constexpr = ((VALUE_SIZE if SIDE else SIZE) + 15) // 16 * 16
    ranges, codes = _packed_parts(page, SIDE, SIZE, PADDED, BITS)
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
    VALUE_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    ROWS: tl.constexpr,
):
    PADDED: tl.constexpr = (VALUE_SIZE + 15) // 16 * 16
    number, head, tokens = tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    first_row, count, first_slot = read_piece(pieces, number)
    rows, slots, inside, dims = (
        first_row + tokens,
        first_slot % _PAGE + tokens,
        tokens < count,
        tl.arange(0, DIMS)[None, :],
    )
    page = find_page(arena, pieces, number, tables, first_table + head, 0, first_slot // _PAGE)
    page_keys, page_values, scales = _open_parts(page, SIZE, PADDED)
    own = inside[:, None] & (dims < SIZE)

    key = load_rotated(keys + rows * key_stride + head * head_stride, angles, rows, inside, dims, SIZE, HALF)
    largest = tl.maximum(tl.max(tl.abs(key), 1), 2.0**-40)
    tl.store(page_keys + slots[:, None] * SIZE + dims, nearest(key * (32767.0 / largest)[:, None]).to(tl.int16), own)
    tl.store(scales + slots, largest / 32767.0, inside)

    dims = tl.arange(0, VALUE_DIMS)[None, :]
    own = inside[:, None] & (dims < VALUE_SIZE)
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
    VALUE_SIZE: tl.constexpr,
    BITS: tl.constexpr,
):
    """Pack 16 channels of a page that a piece has filled. The first page stays open."""
    number, table, first_dim = tl.program_id(0), first_table + tl.program_id(1), tl.program_id(2) * 16
    _, count, first_slot = read_piece(pieces, number)
    if ((first_slot + count) % _PAGE == 0) & (first_slot >= _PAGE):
        source = find_page(arena, pieces, number, tables, table, 0, first_slot // _PAGE)
        target = find_page(arena, pieces, number, tables, table, 1, first_slot // _PAGE)
        if first_dim < SIZE:
            _pack_channels(source, target, first_dim + tl.arange(0, 16), 0, SIZE, VALUE_SIZE, BITS)
        if first_dim < VALUE_SIZE:
            _pack_channels(source, target, first_dim + tl.arange(0, 16), 1, SIZE, VALUE_SIZE, BITS)


@triton.jit
def _pack_channels(
    source: tl.tensor,
    target: tl.tensor,
    dims: tl.tensor,
    SIDE: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BITS: tl.constexpr,
):
    PADDED: tl.constexpr = ((VALUE_SIZE if SIDE else SIZE) + 15) // 16 * 16
    slots = tl.arange(0, _PAGE // 2)
    early = _read_open(source, slots, slots >= 0, dims, SIDE, SIZE, VALUE_SIZE)
    late = _read_open(source, slots + _PAGE // 2, slots >= 0, dims, SIDE, SIZE, VALUE_SIZE)
    least, most = tl.min(tl.minimum(early, late), 0), tl.max(tl.maximum(early, late), 0)
    offset_bits = (least * 0.5 + most * 0.5).to(tl.int32, bitcast=True) + 0x8000 & -65536
    offsets = offset_bits.to(tl.float32, bitcast=True)
    reach = tl.maximum(tl.maximum(most - offsets, offsets - least) * (1 / (1 << BITS - 1)), 2.0**-60)
    step_bits = reach.to(tl.int32, bitcast=True) + 0xFFFF & -65536
    steps = step_bits.to(tl.float32, bitcast=True)
    ranges, codes = _packed_parts(target, SIDE, SIZE, PADDED, BITS)
    tl.store(ranges + dims, offset_bits | step_bits >> 16)
    places = codes + slots[:, None] * PADDED + dims[None, :]
    low, high = _codes(early, offsets, steps, BITS), _codes(late, offsets, steps, BITS)
    if BITS == 4:
        tl.store(places, (low | high << 4).to(tl.uint8))
    else:
        tl.store(places, low.to(tl.uint8))
        tl.store(places + _PAGE // 2 * PADDED, high.to(tl.uint8))


@triton.jit
def read_slots(
    page: tl.tensor,
    is_packed: tl.tensor,
    slots: tl.tensor,
    written: tl.tensor,
    dims: tl.tensor,
    SIDE: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    if BITS == 16:
        numbers = _read_open(page, slots, written, dims, SIDE, SIZE, VALUE_SIZE)
    elif is_packed:
        numbers = _read_packed(page, slots, dims, SIDE, SIZE, VALUE_SIZE, BITS)
    else:
        numbers = _read_open(page, slots, written, dims, SIDE, SIZE, VALUE_SIZE)
    return numbers
