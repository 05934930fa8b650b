"""Keep the pages of a KV cache in a GPU's memory."""

import contextlib

import numpy as np
import torch
from torch import Tensor

from taut.kernels.triton.launcher import Launcher, download

_LEAST_BYTES = 1 << 24
_WORD_BYTES = 8
_GROWTHS = (1.5, 1.2, 1.05)


class GpuArena:
    """An arena that grows by half when it can, since each move discards the captured graphs."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._bytes = launcher, launcher.empty(64, dtype=torch.uint8)

    def view(self, used: int) -> Tensor:
        return self._bytes

    def grow(self, needed: int, used: int) -> None:
        if needed <= len(self._bytes):
            return
        for growth in _GROWTHS:
            with contextlib.suppress(MemoryError):
                return self._move(max(int(growth * needed) // _WORD_BYTES * _WORD_BYTES, _LEAST_BYTES), used)
        raise MemoryError("The GPU has no room for the cache.")

    def _move(self, size: int, used: int) -> None:
        with self._launcher.working():
            larger = self._launcher.empty(size, dtype=torch.uint8)
            larger[:used] = self._bytes[:used]
            self._bytes = larger

    def copy(self, sources: np.ndarray, targets: np.ndarray, sizes: np.ndarray) -> None:
        with self._launcher.working():
            words = self._bytes.view(torch.int64)
            for size in np.unique(sizes).tolist():
                within = torch.arange(size // _WORD_BYTES, device=words.device)
                old, new = (
                    self._launcher.upload(side[sizes == size, None] // _WORD_BYTES) for side in (sources, targets)
                )
                words[new + within] = words[old + within]

    def read(self, start: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        with self._launcher.working():
            download(self._bytes[start : start + size], data)
        return data

    def write(self, start: int, data: np.ndarray) -> None:
        with self._launcher.working():
            self._bytes[start : start + len(data)] = self._launcher.upload(data)

    def release(self, start: int, stop: int) -> None:
        """Do nothing, since a tensor cannot give back a part of itself."""
