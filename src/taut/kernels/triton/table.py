"""Look up the rows of an embedding on a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from taut.kernels.program import Record
from taut.kernels.triton.launcher import Launcher
from taut.kernels.triton.matrix import GpuMatrix
from taut.kernels.triton.trellis import GpuBand


class GpuTable:
    """The embedding of an "embed" record: its matrices one above the other, whose rows may be stored sorted."""

    def __init__(self, launcher: Launcher, record: Record, bands: Sequence[GpuMatrix | GpuBand]) -> None:
        self._bands, self._factor, self.rows = bands, record.numbers["factor"], sum(band.outputs for band in bands)
        self._held = {name: launcher.upload(array) for name, array in record.arrays.items()}

    def look_up(self, ids: Tensor) -> Tensor:
        """Every band reads a row for every id, so that the launches do not depend on the ids."""
        places = self._held["sources"].index_select(0, ids) if "sources" in self._held else ids
        first, *others = self._bands
        rows, above = first.look_up(places.clamp(max=first.outputs - 1) if others else places), first.outputs
        for band in others:
            own = band.look_up((places - above).clamp(0, band.outputs - 1))
            rows, above = torch.where(places[:, None] >= above, own, rows), above + band.outputs
        if "scales" in self._held:
            scales = self._held["scales"].index_select(0, ids)[:, None]
            rows = rows * scales + (scales != 0) * self._held.get("mean", 0)
        return rows * self._factor
