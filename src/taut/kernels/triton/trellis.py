"""Multiply by trellis codes and look up their rows. One launch takes all the bands that share an input.

Bytes:  a band is [tile][group][line][64 outputs][32], for groups of 256 inputs. An output's 32 bytes are
        [half][unit][2], where a half is the first or the last two of its four bytes on disk. A stream then runs on 16
        bytes further along, within 128, and each quad decodes to one operand of the tensor cores.
Needs:  inputs in the same order, which is [group][quad][half][unit][2]. `round_rows` makes it.
Speed:  decoding takes about three integer instructions for each weight, so few rows are bound by those and by memory.
Twin:   Band.multiply and Band.decode.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from taut.formats.grouped import MAX_GROUP
from taut.formats.transform import padded
from taut.formats.trellis import Band, TrellisGrid
from taut.kernels.triton.inputs import round_rows, transform
from taut.kernels.triton.launcher import ALL_REGISTERS, Launcher
from taut.kernels.triton.matrix import FEW_ROWS, split_work
from taut.kernels.triton.trellis_assembly import quad_assemblies

_OUTS, _GROUP, _LINE, _MOST_ENTRIES = map(tl.constexpr, (64, MAX_GROUP, 64 * 32, 1024))
_TILE_FIELDS = ("first line", "number of its grid", "first output", "outputs", "bits of its scale")
_FIELDS = tl.constexpr(len(_TILE_FIELDS))


@triton.jit
def _load_lines(start: tl.tensor, places: tl.tensor, BITS: tl.constexpr):
    """Return a group's lines as [output][32], and after them the line into which the streams run on."""
    lines = ()
    for line in tl.static_range(BITS):
        lines += (tl.load(start + line * _LINE + places),)  # type: ignore[assignment]
    following = tl.max_contiguous(tl.multiple_of(places & -128 | places + 16 & 127, (1, 16)), (1, 16))
    return lines + (tl.load(start + following),)  # noqa: RUF005 (Triton cannot unpack)


@triton.jit
def _bits_at(lines, FIRST: tl.constexpr, LAST: tl.constexpr, BIT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Return WIDTH bits from BIT on, of the lines from FIRST to LAST and then the one that follows."""
    found = 0
    for line in tl.static_range(BIT // 8, (BIT + WIDTH + 7) // 8):
        found |= lines[FIRST + line if FIRST + line <= LAST else len(lines) - 1].to(tl.int32) << 8 * (line - BIT // 8)
    return found >> BIT % 8 & (1 << WIDTH) - 1


@triton.jit
def _levels(lines, table: tl.tensor, QUAD: tl.constexpr, BITS: tl.constexpr, ASSEMBLY: tl.constexpr) -> tl.tensor:
    """Decode a quad as int8. Without assembly, it reads `table`, which is the grid's `window_levels`."""
    STREAM: tl.constexpr = BITS if BITS < 4 else 4
    if ASSEMBLY != "":
        return tl.inline_asm_elementwise(ASSEMBLY, "=r,r" + ",r" * BITS, lines, tl.int8, True, 4)
    elif BITS == 8:
        return (lines[QUAD] ^ 128).to(tl.int8)
    else:
        entries = _bits_at(lines, 0, STREAM - 1, STREAM * QUAD, 10 if BITS < 4 else 8)
        if BITS > 4:
            entries |= _bits_at(lines, 4, BITS - 1, (BITS - 4) * QUAD, BITS - 4) << 8
        return tl.load(table + entries)


@triton.jit(do_not_specialize=["rows", "outputs", "groups", "groups_each"])
def bands_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    y: tl.tensor,
    codes: tl.tensor,
    tables: tl.tensor,
    tiles: tl.tensor,
    rows: int,
    outputs: int,
    groups: int,
    groups_each: int,
    WIDTHS: tl.constexpr,
    ASSEMBLIES: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Write y[split][row][output]. Each grid has an entry in WIDTHS, and eight in ASSEMBLIES."""
    row_numbers, fields = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tiles + tl.program_id(1) * _FIELDS
    own, outs, split = tl.minimum(row_numbers, rows - 1).to(tl.int64), tl.arange(0, _OUTS), tl.program_id(2)
    start, places = codes + tl.load(fields).to(tl.int64) * _LINE, outs[:, None] * 32 + tl.arange(0, 32)[None, :]
    x_lines = x + own[None, :] * groups * _GROUP + tl.arange(0, 32)[:, None]
    total, own_grid = tl.zeros((_OUTS, ROWS), tl.float32), tl.load(fields + 1)
    for grid in tl.static_range(len(WIDTHS)):
        if grid == own_grid:
            table = tables + grid * _MOST_ENTRIES
            for group in range(split * groups_each, tl.minimum((split + 1) * groups_each, groups)):
                lines = _load_lines(start + group * WIDTHS[grid] * _LINE, places, WIDTHS[grid])
                sums = tl.zeros((_OUTS, ROWS), tl.int32)
                for quad in tl.static_range(8):
                    weights = _levels(lines, table, quad, WIDTHS[grid], tl.constexpr(ASSEMBLIES[8 * grid + quad]))
                    sums = tl.dot(weights, tl.load(x_lines + group * _GROUP + 32 * quad), sums, out_dtype=tl.int32)
                total += sums.to(tl.float32) * tl.load(x_scales + group * rows + own)[None, :]
    total *= tl.load(fields + 4).to(tl.float32, bitcast=True)
    inside = (outs < tl.load(fields + 3))[:, None] & (row_numbers < rows)[None, :]
    tl.store(y + (split * rows + own[None, :]) * outputs + tl.load(fields + 2) + outs[:, None], total, inside)


@triton.jit(do_not_specialize=["rows", "groups"])
def band_rows_kernel(
    ids: tl.tensor,
    y: tl.tensor,
    codes: tl.tensor,
    table: tl.tensor,
    width: int,
    rows: int,
    groups: int,
    scale: float,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Write rows of a band, before its transform is undone."""
    numbers, group = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    outs, lanes = tl.load(ids + numbers, numbers < rows, 0), tl.arange(0, 32)[None, :]
    start = codes + (outs.to(tl.int64) // _OUTS * groups + group) * (BITS * _LINE)
    lines = _load_lines(start, outs % _OUTS * 32 + lanes, BITS)
    for quad in tl.static_range(8):
        columns = group * _GROUP + lanes % 16 // 2 * 32 + 4 * quad + lanes // 16 * 2 + lanes % 2
        weights = _levels(lines, table, quad, BITS, "").to(tl.float32) * scale
        tl.store(y + numbers * width + columns, weights, (numbers < rows) & (columns < width))


def _repack(band: Band) -> np.ndarray:
    """Return the codes as [line][_LINE]."""
    tiles, units = band.codes.shape[:2]
    whole = np.pad(band.codes, ((0, -tiles % 4), (0, -units % 8), (0, 0), (0, 0))).view(np.uint16)
    # These are [tile][quarter of it][group][unit][line][output][half].
    pairs = whole.reshape(len(whole) // 4, 4, -1, 8, band.grid.bits, 16, 2)
    return np.ascontiguousarray(pairs.transpose(0, 2, 4, 1, 5, 6, 3)).view(np.uint8).reshape(-1, _LINE.value)


def _tables(launcher: Launcher, grids: Sequence[TrellisGrid]) -> Tensor:
    tables = np.zeros((len(grids), _MOST_ENTRIES.value), np.int8)
    for table, grid in zip(tables, grids, strict=True):
        if grid.table:
            table[: grid.window_levels.size] = grid.window_levels.ravel()
    return launcher.upload(tables)


class GpuBand:
    def __init__(self, launcher: Launcher, band: Band) -> None:
        assert band.transform
        self._launcher, self.outputs, self.inputs = launcher, band.outputs, band.inputs
        self.grid, self.scale, self.groups = band.grid, band.scale, triton.cdiv(band.inputs, MAX_GROUP)
        self.codes, self._table = launcher.upload(_repack(band)), _tables(launcher, [band.grid])
        self.block, self.channel_scales = band.transform.block, launcher.upload(band.transform.channel_scales)
        # Bands with the same key can share their prepared inputs.
        self.input_key: Hashable = self.block, band.transform.channel_scales.tobytes()

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes

    def look_up(self, ids: Tensor) -> Tensor:
        """Return rows of the band as float32. The caller has checked the ids."""
        rows = self._launcher.empty(len(ids), padded(self.inputs))
        self._launcher.launch(
            band_rows_kernel,
            (triton.cdiv(len(ids), FEW_ROWS), self.groups),
            ids=ids,
            y=rows,
            codes=self.codes,
            table=self._table,
            width=rows.shape[1],
            rows=len(ids),
            groups=self.groups,
            scale=self.scale,
            BITS=self.grid.bits,
            ROWS=FEW_ROWS,
        )
        return transform(self._launcher, rows, None, self.block)[:, : self.inputs] * self.channel_scales


class BandStack:
    """Bands with the same `input_key`, one above the other.

    A kernel is compiled for each list of `grids`. The stacks of a model are given all of its grids, and so share one.
    """

    def __init__(self, launcher: Launcher, bands: Sequence[GpuBand], grids: Sequence[TrellisGrid]) -> None:
        self._launcher, self._first, self._outputs = launcher, bands[0], 0
        codes = launcher.empty(sum(len(band.codes) for band in bands), _LINE.value, dtype=torch.uint8)
        tiles, line = [], 0
        for band in bands:
            band.codes = codes[line : line + len(band.codes)].copy_(band.codes)  # This frees the band's own copy.
            number, scale = grids.index(band.grid), np.float32(band.scale).view(np.int32)
            for first in range(0, band.outputs, _OUTS.value):
                tiles.append((line, number, self._outputs + first, band.outputs - first, scale))
                line += band.groups * band.grid.bits
            self._outputs += band.outputs
        assemblies = tuple(text if launcher.is_native else "" for grid in grids for text in quad_assemblies(grid))
        self._tiles = launcher.upload(np.array(tiles, np.int32))
        self._arguments = {"codes": codes, "tables": _tables(launcher, grids), "tiles": self._tiles}
        self._constants = {"WIDTHS": tuple(grid.bits for grid in grids), "ASSEMBLIES": assemblies}

    def multiply(self, x: Tensor) -> Tensor:
        """Return the product as [split][row][output]. Its splits are still to be summed."""
        launcher, first, rows = self._launcher, self._first, len(x)
        mixed = transform(launcher, x, first.channel_scales, first.block)
        rounded = round_rows(launcher, mixed, first.groups * MAX_GROUP, MAX_GROUP, 8, 0, for_trellis=True)
        grid, tile_rows, groups_each = split_work(launcher, rows, len(self._tiles), first.groups, 1)
        parts = launcher.empty(grid[2], rows, self._outputs)
        launcher.launch(
            bands_kernel,
            grid,
            x=rounded.codes,
            x_scales=rounded.scales,
            y=parts,
            rows=rows,
            outputs=self._outputs,
            groups=first.groups,
            groups_each=groups_each,
            ROWS=tile_rows,
            num_warps=4,
            num_stages=3,
            **self._arguments,
            **self._constants,
            **ALL_REGISTERS,
        )
        return parts
