"""Multiply by a packed matrix and look up its rows, with one decoder for every format but trellis codes.

Bytes:  a row is cut into an even number of chunks of STEP inputs. Its codes are split into planes of 8, 4, 2 and 1
        bits, low bits first. Byte k of a plane's line holds input k of 8 / width consecutive chunks, so that decoding
        moves nothing between lanes and its result is the tensor cores' operand as it lies.
Needs:  inputs padded with zeros to whole chunks. taut.kernels.triton.repacking makes the rest.
Speed:  for few rows it is bound by memory, so the inputs are split among programs until every processor has work.
Twin:   Matrix.multiply and Matrix.decode.
"""

import triton
import triton.language as tl

from taut.kernels.triton.inputs import nearest_tf32

# These say where a weight comes from.
CODES, PAIRS, MASKED, EXPONENTS, DENSE, NOTHING = map(tl.constexpr, range(6))


@triton.jit
def _plane(
    lines: tl.tensor,
    pair: int,
    pairs: int,
    HALF: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    LINE: tl.constexpr,
) -> tl.tensor:
    """Return this plane's share of the codes of chunk 2 x pair + HALF."""
    if BITS & WIDTH:
        start = 0
        if WIDTH < 8:
            start += BITS // 8 * 2 * pairs
        if WIDTH < 4:
            start += BITS // 4 % 2 * pairs
        if WIDTH < 2:
            start += BITS // 2 % 2 * ((pairs + 1) // 2)
        first_bit = (2 * pair + HALF) * WIDTH
        line = 2 * pair + HALF if WIDTH == 8 else pair // (4 // WIDTH)
        field = tl.load(lines + (start + line) * LINE).to(tl.int32) >> first_bit % 8 & (1 << WIDTH) - 1
        return field << BITS - BITS % (2 * WIDTH)
    else:
        return 0


@triton.jit
def _codes(
    lines: tl.tensor, pair: int, pairs: int, HALF: tl.constexpr, BITS: tl.constexpr, LINE: tl.constexpr
) -> tl.tensor:
    wide = _plane(lines, pair, pairs, HALF, BITS, 8, LINE) | _plane(lines, pair, pairs, HALF, BITS, 4, LINE)
    return wide | _plane(lines, pair, pairs, HALF, BITS, 2, LINE) | _plane(lines, pair, pairs, HALF, BITS, 1, LINE)


@triton.jit
def _decode(
    outs: tl.tensor,
    pair: int,
    pairs: int,
    codes: tl.tensor,
    row_bytes: int,
    table: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    inputs: int,
    base: int,
    HALF: tl.constexpr,
    SOURCE: tl.constexpr,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    ASSEMBLY: tl.constexpr,
) -> tl.tensor:
    """Decode a chunk as [output][STEP]: int8 levels, floats, or the bits of BF16 weights as int16."""
    chunk, lanes = 2 * pair + HALF, tl.arange(0, STEP)[None, :]
    if SOURCE == DENSE:
        columns = chunk * STEP + lanes
        return tl.load(values + outs[:, None] * inputs + columns, columns < inputs, 0)
    elif SOURCE == PAIRS:
        lines = codes + outs[:, None] * row_bytes + (lanes // 8 * 4 + lanes % 4)
        return tl.load(table + _codes(lines, pair, pairs, HALF, BITS, STEP // 2) + (lanes // 4 % 2 << BITS))
    elif BITS == 4 and ASSEMBLY != "":
        both = tl.load(codes + outs[:, None] * row_bytes + pair * STEP + lanes)
        return tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [both], tl.int8, True, 4)
    else:
        found = _codes(codes + outs[:, None] * row_bytes + lanes, pair, pairs, HALF, BITS, STEP)
        if SOURCE == EXPONENTS:
            exponents = found >> 8
            bits = (found & 128) << 8 | (exponents + base) << 7 | found & 127
            return tl.where(exponents == 0, 0, bits).to(tl.int16)
        elif SOURCE == MASKED:
            places = tl.load(starts + outs * 2 * pairs + chunk)[:, None] + tl.cumsum(found, 1) - found
            if table is None:
                return tl.load(values + places, found != 0, 0)
            else:
                return tl.load(table + (tl.load(values + places // 2, found != 0, 0) >> places % 2 * 4 & 15))
        elif ASSEMBLY != "":
            return tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [found.to(tl.uint8)], tl.int8, True, 4)
        elif table is None:
            return (found - (1 << BITS - 1)).to(tl.int8)
        else:
            return tl.load(table + found)


@triton.jit
def _widen(weights: tl.tensor) -> tl.tensor:
    if weights.dtype == tl.int16:
        return (weights.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return weights.to(tl.float32)


@triton.jit
def _scaled(levels: tl.tensor, scales: tl.tensor, offsets: tl.tensor, places: tl.tensor) -> tl.tensor:
    weights = _widen(levels)
    if scales is not None:
        weights *= tl.load(scales + places).to(tl.float32)[:, None]
    if offsets is not None:
        weights -= tl.load(offsets + places).to(tl.float32)[:, None]
    return weights


@triton.jit
def _outlier_runs(ends: tl.tensor, outs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    firsts = tl.load(ends + outs)
    return firsts, tl.load(ends + outs + 1) - firsts


@triton.jit(do_not_specialize=["rows", "pairs", "pairs_each", "base"])
def multiply_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_sums: tl.tensor,
    plain: tl.tensor,
    plain_stride: int,
    y: tl.tensor,
    y_stride: int,
    bias: tl.tensor,
    rows: int,
    pairs_each: int,
    codes: tl.tensor,
    row_bytes: int,
    table: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    ends: tl.tensor,
    columns: tl.tensor,
    outliers: tl.tensor,
    outputs: int,
    inputs: int,
    pairs: int,
    base: int,
    scale: float,
    SOURCE: tl.constexpr,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP_CHUNKS: tl.constexpr,
    LOW_ASSEMBLY: tl.constexpr,
    HIGH_ASSEMBLY: tl.constexpr,
    TF32: tl.constexpr,
    OUTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Write y[split][row][output]. The type of x sets the arithmetic: int8 as on the CPU, bf16, or tf32."""
    row_numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    out_numbers, split = tl.program_id(1) * OUTS + tl.arange(0, OUTS), tl.program_id(2)
    # Lanes beyond an edge repeat its last row, so that no load needs a mask.
    own, outs = tl.minimum(row_numbers, rows - 1).to(tl.int64), tl.minimum(out_numbers, outputs - 1).to(tl.int64)
    total = tl.zeros((OUTS, ROWS), tl.float32)
    if SOURCE != NOTHING:
        x_lines = x + own[None, :] * pairs * (2 * STEP) + tl.arange(0, STEP)[:, None]
        for pair in range(split * pairs_each, tl.minimum((split + 1) * pairs_each, pairs)):
            for half in tl.static_range(2):
                chunk = 2 * pair + half
                group, given = chunk // GROUP_CHUNKS, tl.load(x_lines + chunk * STEP)
                weights = _decode(
                    outs, pair, pairs, codes, row_bytes, table, values, starts, inputs, base,
                    half, SOURCE, BITS, STEP, HIGH_ASSEMBLY if half else LOW_ASSEMBLY,
                )  # fmt: skip
                if x_scales is not None:
                    steps = 1.0 if scales is None else tl.load(scales + group * outputs + outs).to(tl.float32)[:, None]
                    sums = tl.dot(weights, given, out_dtype=tl.int32).to(tl.float32)
                    total += sums * tl.load(x_scales + group * rows + own)[None, :] * steps
                    if offsets is not None:
                        taken = tl.load(offsets + group * outputs + outs, chunk % GROUP_CHUNKS == 0, 0.0)
                        total -= taken.to(tl.float32)[:, None] * tl.load(x_sums + group * rows + own)[None, :]
                elif weights.dtype == tl.int16 and given.dtype == tl.bfloat16:
                    total = tl.dot(weights.to(tl.bfloat16, bitcast=True), given, total)
                else:
                    floats = _scaled(weights, scales, offsets, group * outputs + outs)
                    total = tl.dot(nearest_tf32(floats.to(given.dtype), TF32), nearest_tf32(given, TF32), total)
    if ends is not None:  # noqa: SIM102 (the outer test is made when compiling)
        if split == 0:
            firsts, counts = _outlier_runs(ends, outs)
            for number in range(tl.max(counts, 0)):
                listed = number < counts
                places = own[None, :] * plain_stride + tl.load(columns + firsts + number, listed, 0)[:, None]
                weight = _widen(tl.load(outliers + firsts + number, listed, 0))
                total += weight[:, None] * tl.load(plain + places, listed[:, None], 0.0)
    total *= scale
    if bias is not None:
        total += tl.load(bias + outs, split == 0, 0.0)[:, None]
    inside = (out_numbers < outputs)[:, None] & (row_numbers < rows)[None, :]
    tl.store(y + (split * rows + own[None, :]) * y_stride + out_numbers[:, None], total, inside)


@triton.jit(do_not_specialize=["rows", "pairs", "base"])
def look_up_kernel(
    ids: tl.tensor,
    y: tl.tensor,
    width: int,
    rows: int,
    codes: tl.tensor,
    row_bytes: int,
    table: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    ends: tl.tensor,
    columns: tl.tensor,
    outliers: tl.tensor,
    outputs: int,
    inputs: int,
    pairs: int,
    base: int,
    scale: float,
    SOURCE: tl.constexpr,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP_CHUNKS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Write rows of the matrix, before its transform is undone."""
    numbers, pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    outs = tl.load(ids + numbers, numbers < rows, 0).to(tl.int64)
    for half in tl.static_range(2):
        chunk = 2 * pair + half
        places = chunk * STEP + tl.arange(0, STEP)[None, :]
        levels = _decode(
            outs, pair, pairs, codes, row_bytes, table, values, starts, inputs, base, half, SOURCE, BITS, STEP, ""
        )
        weights = _scaled(levels, scales, offsets, chunk // GROUP_CHUNKS * outputs + outs)
        if ends is not None:
            firsts, counts = _outlier_runs(ends, outs)
            for number in range(tl.max(counts, 0)):
                column = tl.load(columns + firsts + number, number < counts, -1)
                weight = _widen(tl.load(outliers + firsts + number, number < counts, 0))
                weights = tl.where(places == column[:, None], weight[:, None], weights)
        tl.store(y + numbers[:, None] * width + places, weights * scale, (numbers < rows)[:, None] & (places < width))


def table_assembly(table: tuple[int, ...], shift: int) -> str:
    """Return PTX that turns the nibbles at `shift` in four bytes into their levels. A permutation picks among 8."""
    words = [sum((level & 255) << 8 * at for at, level in enumerate(table[i : i + 4])) for i in range(0, 16, 4)]
    lines = [
        f"shr.u32 a, $1, {shift}",
        "and.b32 a, a, 0x0f0f0f0f",
        "shr.u32 b, a, 4",
        "or.b32 a, a, b",
        "prmt.b32 a, a, a, 0x20",
        "and.b32 b, a, 0x7777",
        f"prmt.b32 c, {words[0]:#x}, {words[1]:#x}, b",
        f"prmt.b32 b, {words[2]:#x}, {words[3]:#x}, b",
        "shr.u32 a, a, 1",
        "and.b32 a, a, 0x4444",
        "or.b32 a, a, 0x3210",
        "prmt.b32 $0, c, b, a",
    ]
    return f"{{ .reg .b32 a, b, c; {'; '.join(lines)}; }}"
