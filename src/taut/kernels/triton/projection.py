"""Run the products of a "project" record, which share their prepared inputs where they can."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from taut.formats.trellis import TrellisGrid
from taut.kernels.triton.launcher import Launcher
from taut.kernels.triton.matrix import GpuMatrix
from taut.kernels.triton.trellis import BandStack, GpuBand

View = tuple[int, int, int]  # This is a buffer, an offset and a width.


class Projection:
    def __init__(
        self,
        launcher: Launcher,
        matrices: Sequence[GpuMatrix | GpuBand],
        views: Sequence[View],
        grids: Sequence[TrellisGrid],
    ) -> None:
        self._products: list[tuple[GpuMatrix, View, View]] = []
        stacks: dict[tuple[View, Hashable], list[tuple[GpuBand, View]]] = defaultdict(list)
        for matrix, x, y in zip(matrices, views, views[len(matrices) :], strict=False):
            if isinstance(matrix, GpuBand):
                stacks[x, matrix.input_key].append((matrix, y))
            else:
                self._products.append((matrix, x, y))
        self._stacks = [
            (BandStack(launcher, [band for band, _ in own], grids), x, _joined([y for _, y in own]))
            for (x, _), own in stacks.items()
        ]

    def __call__(self, view: Callable[[int, int, int], Tensor]) -> None:
        prepared: dict[Hashable, dict[str, Any]] = {}
        for matrix, x, y in self._products:
            if (key := (x, matrix.input_key)) not in prepared:
                prepared[key] = matrix.prepare(view(*x))
            matrix.multiply(prepared[key], view(*y))
        for stack, x, outputs in self._stacks:
            parts = stack.multiply(view(*x)).split([width for _, _, width in outputs], dim=2)
            for part, y in zip(parts, outputs, strict=True):
                torch.sum(part, 0, out=view(*y))


def _joined(views: list[View]) -> list[View]:
    """Join the views that continue each other, as those of a matrix's bands do."""
    joined = views[:1]
    for buffer, offset, width in views[1:]:
        last_buffer, last_offset, last_width = joined[-1]
        if (buffer, offset) == (last_buffer, last_offset + last_width):
            joined[-1] = buffer, last_offset, last_width + width
        else:
            joined.append((buffer, offset, width))
    return joined
