"""Provide the memory in which a device keeps the pages of a KV cache."""

from typing import Any, Protocol

import numpy as np

from taut.system.memory import MemoryMap, allocate, discard, try_resize

_GROWTH_BYTES = 1 << 21


class Arena(Protocol):
    """A block of memory that grows at its end."""

    def view(self, used: int) -> Any:
        """Return the first `used` bytes, in the form that a batch's record takes."""

    def grow(self, needed: int, used: int) -> None:
        """Make room for `needed` bytes and keep the first `used`, or raise MemoryError."""

    def copy(self, sources: np.ndarray, targets: np.ndarray, sizes: np.ndarray) -> None: ...

    def read(self, start: int, size: int) -> np.ndarray:
        """Return a copy of these bytes, in the CPU's memory."""

    def write(self, start: int, data: np.ndarray) -> None: ...

    def release(self, start: int, stop: int) -> None:
        """Let the system take back this range. Its contents may be lost."""


class HostArena:
    """An arena in the CPU's memory."""

    def __init__(self) -> None:
        self._mapping: MemoryMap | None = None

    def view(self, used: int) -> np.ndarray:
        return np.frombuffer(self._mapping, np.uint8, used) if self._mapping and used else np.zeros(64, np.uint8)

    def grow(self, needed: int, used: int) -> None:
        if self._mapping and needed <= len(self._mapping):
            return
        size = -(-(needed + needed // 4) // _GROWTH_BYTES) * _GROWTH_BYTES
        if self._mapping and try_resize(self._mapping, size):
            return
        try:
            mapping = allocate(size)
        except OSError:
            raise MemoryError from None
        mapping[:used] = self.view(used)[:used].data
        self._mapping = mapping

    def copy(self, sources: np.ndarray, targets: np.ndarray, sizes: np.ndarray) -> None:
        memory = self.view(len(self._mapping or b""))
        for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
            memory[target : target + size] = memory[source : source + size]

    def read(self, start: int, size: int) -> np.ndarray:
        return self.view(start + size)[start : start + size].copy()

    def write(self, start: int, data: np.ndarray) -> None:
        self.view(start + len(data))[start : start + len(data)] = data

    def release(self, start: int, stop: int) -> None:
        if self._mapping:
            discard(self._mapping, start, stop)
