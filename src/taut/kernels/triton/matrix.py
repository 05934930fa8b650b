"""Hold a matrix in a GPU's memory, and launch the kernels that multiply by it and read its rows."""

from collections.abc import Hashable
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional

from taut.formats.grouped import GroupedMatrix
from taut.formats.matrix import Matrix
from taut.formats.transform import padded
from taut.kernels.triton import products
from taut.kernels.triton.inputs import round_rows, transform
from taut.kernels.triton.launcher import ALL_REGISTERS, Launcher
from taut.kernels.triton.repacking import repack

FEW_ROWS = 16
_OUTS, _MANY_ROWS = 64, 64
_PROGRAMS_A_PROCESSOR = 4
_ARRAYS = ("codes", "table", "values", "starts", "scales", "offsets", "ends", "columns", "outliers")


def split_work(
    launcher: Launcher, rows: int, tiles: int, steps: int, least_steps: int
) -> tuple[tuple[int, int, int], int, int]:
    """Return a product's grid as (rows, outputs, splits), and each program's rows and steps along the inputs."""
    is_few = rows <= FEW_ROWS
    wanted_splits = triton.cdiv(_PROGRAMS_A_PROCESSOR * launcher.processors, tiles) if is_few else 1
    steps_each, tile_rows = max(least_steps, triton.cdiv(steps, wanted_splits)), FEW_ROWS if is_few else _MANY_ROWS
    return (triton.cdiv(rows, tile_rows), tiles, triton.cdiv(steps, steps_each)), tile_rows, steps_each


class GpuMatrix:
    def __init__(self, launcher: Launcher, matrix: Matrix, bias: Tensor | None = None) -> None:
        self._launcher, self.outputs, self.inputs, self._bias = launcher, matrix.outputs, matrix.inputs, bias
        repacked = repack(matrix)
        tensors = {name: launcher.upload(array) for name, array in repacked.arrays.items()}
        self.nbytes = sum(tensor.nbytes for tensor in tensors.values())
        self._arguments: dict[str, Any] = dict.fromkeys(_ARRAYS) | tensors
        self._arguments |= {name: getattr(repacked, name) for name in ("pairs", "base", "scale")}
        self._arguments |= {"SOURCE": repacked.source, "BITS": repacked.bits, "STEP": repacked.step}
        self._arguments |= {"outputs": self.outputs, "inputs": self.inputs, "GROUP_CHUNKS": repacked.group_chunks}
        self._arguments["row_bytes"] = tensors["codes"].shape[1] if "codes" in tensors else 0
        self._arithmetic, self._width = repacked.arithmetic, 2 * repacked.pairs * repacked.step
        self._assembly, self._rounding, self._block = ["", ""], (0, 0, 0), 1
        self._channel_scales: Tensor | None = None
        scales_key = b""
        if isinstance(matrix, GroupedMatrix) and repacked.arithmetic == "int8":
            self._rounding = matrix.grid.group, matrix.input_bits, matrix.wide_groups
            if launcher.is_native and repacked.source is products.CODES and matrix.grid.table:
                shifts = 0, 4 * (repacked.bits == 4)  # Narrower codes are first joined from their planes.
                self._assembly = [products.table_assembly(matrix.grid.table, shift) for shift in shifts]
            if matrix.transform:
                self._block, scales_key = matrix.transform.block, matrix.transform.channel_scales.tobytes()
                self._channel_scales = launcher.upload(matrix.transform.channel_scales)
        # Matrices with the same key can share their prepared inputs.
        self.input_key: Hashable = self._arithmetic, self._width, self._rounding, self._block, scales_key

    def prepare(self, x: Tensor) -> dict[str, Any]:
        """Return the kernel's arguments for the inputs `x`, which are float32 and contiguous along a row."""
        launcher, given = self._launcher, {"plain": x, "plain_stride": x.stride(0), "x_scales": None, "x_sums": None}
        if self._arithmetic == "int8":
            mixed = x if self._channel_scales is None else transform(launcher, x, self._channel_scales, self._block)
            codes, scales, sums = round_rows(launcher, mixed, self._width, *self._rounding)
            return given | {"x": codes, "x_scales": scales, "x_sums": sums}
        if not self._width:
            return given | {"x": None}
        if self._arithmetic == "bf16":
            x = x.bfloat16() if launcher.is_native else x.bfloat16().float()
        return given | {"x": functional.pad(x, (0, self._width - self.inputs)).contiguous()}

    def multiply(self, prepared: dict[str, Any], y: Tensor) -> None:
        """Write the product to `y`. Splits are summed in a fixed order, so a result is the same at every run."""
        launcher, rows, pairs = self._launcher, len(y), max(1, self._arguments["pairs"])
        grid, tile_rows, pairs_each = split_work(launcher, rows, triton.cdiv(self.outputs, _OUTS), pairs, 2)
        splits = grid[2]
        parts = launcher.empty(splits, rows, self.outputs) if splits > 1 else y
        launcher.launch(
            products.multiply_kernel,
            grid,
            **prepared,
            **self._arguments,
            y=parts,
            y_stride=parts.stride(-2),
            bias=self._bias,
            rows=rows,
            pairs_each=pairs_each,
            LOW_ASSEMBLY=self._assembly[0],
            HIGH_ASSEMBLY=self._assembly[1],
            TF32=launcher.uses_tf32 and self._arithmetic == "tf32",
            OUTS=_OUTS,
            ROWS=tile_rows,
            num_warps=4 if rows <= FEW_ROWS else 8,
            num_stages=3,
            **(ALL_REGISTERS if self._arguments["BITS"] == 7 else {}),
        )
        if splits > 1:
            torch.sum(parts, 0, out=y)

    def look_up(self, ids: Tensor) -> Tensor:
        """Return rows of the matrix as float32. The caller has checked the ids."""
        launcher, width = self._launcher, padded(self.inputs)
        rows = launcher.empty(len(ids), width)
        grid = triton.cdiv(len(ids), FEW_ROWS), self._arguments["pairs"]
        launcher.launch(
            products.look_up_kernel, grid, ids=ids, y=rows, width=width, rows=len(ids), ROWS=FEW_ROWS, **self._arguments
        )
        if self._channel_scales is None:
            return rows[:, : self.inputs]
        return transform(launcher, rows, None, self._block)[:, : self.inputs] * self._channel_scales
