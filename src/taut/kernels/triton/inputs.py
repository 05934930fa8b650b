"""Transform a product's inputs and round them to int8. Twins: Transform.apply and round_inputs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from taut.formats.transform import padded
from taut.kernels.triton.launcher import Launcher

_LEAST_TILE = 512


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """Round values below 2^22 in size to integers, with ties to even."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def nearest_tf32(x: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """Keep 10 bits of the mantissa. Left to themselves, tensor cores truncate, which shrinks every product."""
    if ROUNDS:
        rounded = (x.to(tl.int32, bitcast=True) + 0x1000 & -0x2000).to(tl.float32, bitcast=True)
        return tl.where(x == x, rounded, x)  # The carry would turn a GPU's NaN into zero.
    else:
        return x


@triton.jit
def transform_kernel(
    x: tl.tensor,
    stride: int,
    channel_scales: tl.tensor,
    result: tl.tensor,
    inputs: int,
    width: int,
    STAGES: tl.constexpr,
    TILE: tl.constexpr,
):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + lanes
    values = tl.load(x + row * stride + columns, columns < inputs, 0.0)
    if channel_scales is not None:
        values *= tl.load(channel_scales + columns, columns < inputs, 0.0)
    for stage in tl.static_range(STAGES):
        partners = tl.gather(values, lanes ^ (1 << stage), 0)
        mixed = tl.where((lanes & (1 << stage)) == 0, values + partners, partners - values) * 0.7071067811865476
        # What is left after the whole blocks takes falling powers of two, and so skips the last stages.
        values = tl.where((columns | ((2 << stage) - 1)) < width, mixed, values)
    tl.store(result + row * width + columns, values, columns < width)


def transform(launcher: Launcher, x: Tensor, channel_scales: Tensor | None, block: int) -> Tensor:
    rows, inputs = x.shape
    result, tile = launcher.empty(rows, padded(inputs)), max(block, _LEAST_TILE)
    launcher.launch(
        transform_kernel,
        (rows, triton.cdiv(result.shape[1], tile)),
        x=x,
        stride=x.stride(0),
        channel_scales=channel_scales,
        result=result,
        inputs=inputs,
        width=result.shape[1],
        STAGES=block.bit_length() - 1,
        TILE=tile,
        num_warps=4 if tile <= 1024 else 16,
    )
    return result


class Rounded(NamedTuple):
    codes: Tensor  # int8 [row][padded input]
    scales: Tensor  # The scales and the sums of the rounded values are both [group][row].
    sums: Tensor


@triton.jit(do_not_specialize=["rows", "top", "wide_groups"])
def round_kernel(
    x: tl.tensor,
    stride: int,
    codes: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    rows: int,
    inputs: int,
    width: int,
    top: int,
    wide_groups: int,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    GROUPS: tl.constexpr,
    FOR_TRELLIS: tl.constexpr,
):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * GROUP + lanes
    values = tl.load(x + row * stride + columns, (lanes < GROUP) & (columns < inputs), 0.0)
    tops, peaks = tl.where(groups < wide_groups, 127, top).to(tl.float32), tl.max(tl.abs(values), 1)
    if FOR_TRELLIS:  # Twin: taut.formats.trellis.pair_peaks.
        columns += lanes // 4 % 8 * 32 + lanes // 2 % 2 * 16 + lanes // 32 * 2 + lanes % 2 - lanes
        halves = tl.reshape(values / 2, (GROUPS, LANES // 8, 2, 2, 2))
        above, below = tl.sum(tl.sum(tl.maximum(halves, 0.0), 2), 3), tl.sum(tl.sum(tl.maximum(-halves, 0.0), 2), 3)
        peaks = tl.maximum(peaks, tl.max(tl.max(tl.maximum(above, below), 2), 1))
    levels = nearest(values * tl.where(peaks > 1e-30, tl.div_rn(tops, peaks), 0.0)[:, None])
    tl.store(codes + row * width + columns, levels.to(tl.int8), (lanes < GROUP) & (columns < width))
    # A maximum drops NaN and a sum keeps it, so a broken input still shows in the product.
    steps, inside = peaks / tops + 0.0 * tl.sum(levels, 1), groups * GROUP < width
    tl.store(scales + groups * rows + row, steps, inside)
    tl.store(sums + groups * rows + row, steps * tl.sum(levels, 1), inside)


def round_rows(
    launcher: Launcher, x: Tensor, width: int, group: int, bits: int, wide_groups: int, for_trellis: bool = False
) -> Rounded:
    """Round rows to int8, and pad them with zeros to `width`. Trellis codes have their own peaks and order."""
    (rows, inputs), groups, lanes = x.shape, triton.cdiv(width, group), triton.next_power_of_2(group)
    codes = launcher.empty(rows, width, dtype=torch.int8)
    rounded = Rounded(codes, launcher.empty(groups, rows), launcher.empty(groups, rows))
    launcher.launch(
        round_kernel,
        (rows, triton.cdiv(groups, _LEAST_TILE // lanes)),
        x=x,
        stride=x.stride(0),
        **rounded._asdict(),
        rows=rows,
        inputs=inputs,
        width=width,
        top=(1 << bits - 1) - 1,
        wide_groups=wide_groups,
        GROUP=group,
        LANES=lanes,
        GROUPS=_LEAST_TILE // lanes,
        FOR_TRELLIS=for_trellis,
    )
    return rounded
