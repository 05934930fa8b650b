"""Attend over a paged KV cache. Twin: taut.graph.torch_attention, and taut.lm.state.reference_attention."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from taut.kernels.device import PAGE_SLOTS
from taut.kernels.program import Record
from taut.kernels.triton.inputs import nearest_tf32
from taut.kernels.triton.launcher import Launcher
from taut.kernels.triton.pages import find_page, load_rotated, pack_kernel, read_piece, read_slots, write_kernel

_PAGE = tl.constexpr(PAGE_SLOTS)
_TILE_ROWS = 16
_MOST_SPLITS = 32
_UNLIMITED = 1 << 30
_ENCODING_BITS = {"f16": 16, "q8": 8, "q4": 4}


@triton.jit(do_not_specialize=["first_table", "all_rows", "tiles", "window", "chunk", "members", "period", "offset"])
def attend_kernel(
    queries: tl.tensor,
    query_stride: int,
    latent_queries: tl.tensor,
    latent_stride: int,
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
    chunk: int,
    scale: float,
    cap: float,
    sinks: tl.tensor,
    beta: float,
    period: int,
    offset: int,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BITS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    TF32: tl.constexpr,
):
    """Attend a tile of one KV head's queries over one split of the past. Write the mean, and log2 of its weight.

    With two PARTS, a program mixes one half of each value, and takes its scores a half at a time.
    """
    LATENT: tl.constexpr = 0 if latent_queries is None else 1
    number, tile, kv_head, split = (
        tl.program_id(0) // tiles,
        tl.program_id(0) % tiles,
        tl.program_id(1) // PARTS,
        tl.program_id(2),
    )
    first_row, count, first_slot = read_piece(pieces, number)
    if tile * ROWS < count * members:
        lanes, part = tile * ROWS + tl.arange(0, ROWS), tl.program_id(1) % PARTS
        tokens, heads = lanes // members, kv_head * members + lanes % members
        rows, own_slots, inside, end = first_row + tokens, first_slot + tokens, tokens < count, first_slot + count
        value_dims = part * (VALUE_DIMS // PARTS) + tl.arange(0, VALUE_DIMS // PARTS)
        dims = tl.arange(0, DIMS) if LATENT else value_dims
        factors = tl.full((ROWS, 1), 1.0, tl.float32) * scale
        if beta is not None:  # A GPU evicts nothing, so a slot is a position.
            factors *= 1 + beta * tl.log(1.0 + ((own_slots + offset) // period).to(tl.float32))[:, None]
        starts = queries + rows * query_stride + heads * head_stride
        query = load_rotated(starts, angles, rows, inside, dims[None, :], SIZE, HALF)
        # Scores take three TF32 products, which are nearly exact. Wider queries do not fit in registers twice.
        query = nearest_tf32(query * factors, TF32 and VALUE_DIMS > 128)
        if LATENT:
            starts = latent_queries + rows * latent_stride + heads * VALUE_SIZE
            latent_query = load_rotated(starts, None, rows, inside, value_dims[None, :], VALUE_SIZE, 0)
            latent_query = nearest_tf32(latent_query * factors, TF32)
        if PARTS == 2:
            other_dims = (1 - part) * (VALUE_DIMS // 2) + tl.arange(0, VALUE_DIMS // 2)
            other_query = load_rotated(
                starts, None if LATENT else angles, rows, inside, other_dims[None, :], VALUE_SIZE, HALF
            )
            other_query = nearest_tf32(other_query * factors, TF32)
        oldest = tl.maximum(own_slots + 1 - window, own_slots - own_slots % chunk)
        first, last = tl.maximum(first_slot + 1 - window, first_slot - first_slot % chunk) // SLOTS, tl.cdiv(end, SLOTS)
        each = tl.cdiv(last - first, tl.num_programs(2))
        peak, weight, total = (
            tl.full((ROWS,), -1e30, tl.float32),
            tl.zeros((ROWS,), tl.float32),
            tl.zeros((ROWS, VALUE_DIMS // PARTS), tl.float32),
        )
        if sinks is not None:  # A sink is a score without a value, which the first split counts.
            peak, weight = tl.where(split == 0, tl.load(sinks + heads), peak), tl.where(split == 0, 1.0, weight)
        for step in range(first + split * each, tl.minimum(first + (split + 1) * each, last)):
            page_number, seen = step * SLOTS // _PAGE, step * SLOTS + tl.arange(0, SLOTS)
            slots, is_packed = seen % _PAGE, (page_number > 0) & (page_number < first_slot // _PAGE) & (BITS < 16)
            page = find_page(
                arena, pieces, number, tables, first_table + kv_head, tl.where(is_packed, 1, 0), page_number
            )
            keys = read_slots(page, is_packed, slots, seen < end, dims, 0, SIZE, VALUE_SIZE, BITS)
            keys = tl.trans(nearest_tf32(keys, TF32 and VALUE_DIMS > 128))
            scores = tl.dot(query, keys, input_precision="tf32" if VALUE_DIMS > 128 else "tf32x3")
            if PARTS == 2:
                others = read_slots(page, is_packed, slots, seen < end, other_dims, LATENT, SIZE, VALUE_SIZE, BITS)
                scores = tl.dot(other_query, tl.trans(nearest_tf32(others, TF32)), scores)
            if LATENT:
                values = read_slots(page, is_packed, slots, seen < end, value_dims, 1, SIZE, VALUE_SIZE, BITS)
                scores = tl.dot(latent_query, tl.trans(nearest_tf32(values, TF32)), scores)
            if cap is not None:
                scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)
            is_visible = (seen[None, :] <= own_slots[:, None]) & (seen[None, :] >= oldest[:, None])
            scores = tl.where(is_visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shares, fade = nearest_tf32(tl.exp2(scores - new_peak[:, None]), TF32), tl.exp2(peak - new_peak)
            if not LATENT:
                values = read_slots(page, is_packed, slots, seen < end, value_dims, 1, SIZE, VALUE_SIZE, BITS)
            total = tl.dot(shares, nearest_tf32(values, TF32), total * fade[:, None])
            peak, weight = new_peak, weight * fade + tl.sum(shares, 1)
        places, weight = (
            (split * all_rows + rows) * members * (tl.num_programs(1) // PARTS) + heads,
            tl.maximum(weight, 1e-30),
        )
        tl.store(
            mixed + places[:, None] * VALUE_SIZE + value_dims[None, :],
            total / weight[:, None],
            inside[:, None] & (value_dims < VALUE_SIZE)[None, :],
        )
        tl.store(logs + places, peak + tl.log2(weight), inside & (part == 0))


@dataclass(frozen=True)
class Cache:
    """The part of the KV cache that a batch reads and writes."""

    arena: Tensor
    pieces: Tensor
    tables: Tensor
    longest_piece: int


class Attention:
    def __init__(self, launcher: Launcher, record: Record) -> None:
        numbers, encoding = record.numbers, record.names["encoding"]
        if encoding not in _ENCODING_BITS:
            raise ValueError(f"a GPU has no kernel for the KV encoding {encoding}")
        self._launcher, self._bits, self._writes = launcher, _ENCODING_BITS[encoding], numbers["writes"]
        self._heads, self._kv_heads, size, self._latent, self._value_size = (
            int(numbers[name]) for name in ("heads", "kv_heads", "head_size", "latent", "value_width")
        )
        self._sizes = {"first_table": int(numbers["first_table"]), "SIZE": size, "VALUE_SIZE": self._value_size}
        dims, value_dims = (max(16, triton.next_power_of_2(width)) for width in (size, self._value_size))
        self._tiling = {"head_stride": int(numbers["head_stride"]), "DIMS": dims, "VALUE_DIMS": value_dims}
        self._tiling |= {"ROWS": _TILE_ROWS, "num_warps": 4 if value_dims <= 128 else 8}
        self._parts = 2 if value_dims > 256 else 1  # Wider ones do not fit in registers and shared memory.
        to_base_2, sinks = math.log2(math.e), record.arrays.get("sinks")
        self._scoring = {
            "window": min(int(numbers["window"]) or _UNLIMITED, _UNLIMITED),
            "chunk": min(int(numbers["chunk"]) or _UNLIMITED, _UNLIMITED),
            "scale": numbers["scale"] * to_base_2,
            "cap": numbers["cap"] * to_base_2 or None,
            "sinks": None if sinks is None else launcher.upload(sinks) * to_base_2,
            "beta": float(numbers["growth_beta"]) or None,
            "period": int(numbers["growth_period"]),
            "offset": int(numbers["growth_offset"]),
            "SLOTS": 32 if value_dims <= 64 else 16,
        }

    def __call__(self, cache: Cache, queries: Tensor, keys: Tensor, values: Tensor, *others: Tensor) -> Tensor:
        """Attend. The `others` are the queries for a latent and the angles, if it has them."""
        launcher, rows, pieces, members = self._launcher, len(queries), len(cache.pieces), self._heads // self._kv_heads
        angles = others[-1] if len(others) > bool(self._latent) else None
        paged = {"arena": cache.arena, "pieces": cache.pieces, "tables": cache.tables, **self._sizes}
        rotated = {"angles": angles, "HALF": 0 if angles is None else angles.shape[1] // 2, **self._tiling}
        if self._writes:
            launcher.launch(
                write_kernel,
                (pieces, self._kv_heads, triton.cdiv(cache.longest_piece, _TILE_ROWS)),
                keys=keys,
                key_stride=keys.stride(0),
                values=values,
                value_stride=values.stride(0),
                **paged,
                **rotated,
            )
        if self._writes and self._bits < 16:  # Without fused multiply-adds, ties are rounded as on the CPU.
            grid = (pieces, self._kv_heads, triton.cdiv(max(self._sizes["SIZE"], self._value_size), 16))
            launcher.launch(pack_kernel, grid, BITS=self._bits, enable_fp_fusion=False, **paged)
        tiles = triton.cdiv(cache.longest_piece * members, _TILE_ROWS)
        splits = min(_MOST_SPLITS, triton.cdiv(4 * launcher.processors, pieces * tiles * self._kv_heads))
        mixed, logs = (launcher.empty(splits, rows, self._heads, width) for width in (self._value_size, 1))
        launcher.launch(
            attend_kernel,
            (pieces * tiles, self._kv_heads * self._parts, splits),
            queries=queries,
            query_stride=queries.stride(0),
            latent_queries=others[0] if self._latent else None,
            latent_stride=others[0].stride(0) if self._latent else 0,
            mixed=mixed,
            logs=logs,
            all_rows=rows,
            tiles=tiles,
            members=members,
            PARTS=self._parts,
            BITS=self._bits,
            TF32=launcher.uses_tf32,
            num_stages=1,
            **self._scoring,
            **paged,
            **rotated,
        )
        return (mixed[0] if splits == 1 else (mixed * torch.softmax(logs * math.log(2), 0)).sum(0)).flatten(1)
