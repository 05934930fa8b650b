"""Hold the memory of the KV cache: one growing arena, cut into pages that several sequences may share."""

import threading
import weakref
from collections import deque
from typing import Any, Protocol

import numpy as np

from taut.kernels.arena import Arena
from taut.lm.state.layout import LINE_BYTES
from taut.system.process import call_in_forked_children

_MOST_BYTES = LINE_BYTES << 31  # A page table can address this much.
_MOST_SPARE_BYTES = 1 << 26  # This much of free pages stays resident while pages of another size are added.


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


class PagePool:
    """Page 0 stands for none. Hold `lock` for everything but `give_back`."""

    def __init__(self, arena: Arena) -> None:
        self.lock = threading.RLock()
        self.lines = np.array([-1], np.int32)  # Each page starts at this cache line of the arena.
        self._beside: weakref.WeakSet[Sized] = weakref.WeakSet()
        self._sizes = np.zeros(1, np.int64)
        self._holders = np.zeros(1, np.int32)
        self._resident = np.zeros(1, bool)
        self._returned: deque[np.ndarray] = deque()
        self._arena = arena
        self._end = self._used = 0
        _pools.add(self)

    @property
    def memory(self) -> Any:
        """Return a view of the arena. Do not keep it, since the arena moves as it grows."""
        return self._arena.view(self._end)

    @property
    def size(self) -> int:
        return len(self.lines) - 1

    @property
    def in_use(self) -> int:
        with self.lock:
            self._collect()
            return int(np.count_nonzero(self._holders))

    @property
    def used_bytes(self) -> int:
        with self.lock:
            self._collect()
            return self._used + sum(other.nbytes for other in self._beside)

    def count_in(self, other: Sized) -> None:
        """Count memory outside the arena in `used_bytes`, for as long as its owner lives."""
        with self.lock:
            self._beside.add(other)

    def bytes_of(self, pages: np.ndarray) -> int:
        return int(self._sizes[pages].sum())

    def take(self, sizes: np.ndarray) -> np.ndarray:
        """Take a page of each of these sizes in bytes, the lowest free ones first."""
        self._collect()
        pages = np.zeros(len(sizes), np.int32)
        for size in np.unique(sizes)[::-1].tolist():
            places = np.flatnonzero(sizes == size)
            free = np.flatnonzero((self._holders == 0) & (self._sizes == size))[: len(places)]
            self._hold(free)
            pages[places[: len(free)]] = free
            if missing := len(places) - len(free):
                try:
                    pages[places[len(free) :]] = self._hold(self._add(missing, size))
                except MemoryError:
                    self.give_back(pages)
                    raise
        return pages

    def _hold(self, pages: np.ndarray) -> np.ndarray:
        self._holders[pages], self._resident[pages] = 1, True
        self._used += self.bytes_of(pages)
        return pages

    def share(self, pages: np.ndarray) -> None:
        self._holders[pages[pages > 0]] += 1

    def is_shared(self, pages: np.ndarray) -> np.ndarray:
        self._collect()
        return np.asarray(self._holders[pages] > 1)

    def copy(self, pages: np.ndarray) -> np.ndarray:
        copies = self.take(self._sizes[pages])
        sources, targets = (LINE_BYTES * self.lines[side].astype(np.int64) for side in (pages, copies))
        self._arena.copy(sources, targets, self._sizes[pages])
        return copies

    def read(self, page: int, size: int) -> np.ndarray:
        """Return a copy of a page's first `size` bytes."""
        return self._arena.read(LINE_BYTES * int(self.lines[page]), size) if size else np.zeros(0, np.uint8)

    def write(self, page: int, data: np.ndarray) -> None:
        """Overwrite a page's first bytes."""
        self._arena.write(LINE_BYTES * int(self.lines[page]), data)

    def give_back(self, pages: np.ndarray) -> None:
        """Let go of these pages. Any thread may call this, and so may a finalizer."""
        if (held := pages[pages > 0]).size:
            self._returned.append(held)

    def _collect(self) -> None:
        while self._returned:
            pages = self._returned.popleft()
            self._holders[pages] -= 1
            self._used -= self.bytes_of(pages[self._holders[pages] == 0])

    def trim(self) -> None:
        """Return the memory of free pages to the system."""
        with self.lock:
            self._collect()
            free = self._holders[1:] == 0
            if not (free & self._resident[1:]).any():
                return
            bounds = np.append(LINE_BYTES * self.lines[1:].astype(np.int64), self._end)
            for start, stop in (
                bounds[np.flatnonzero(np.diff(free, prepend=False, append=False))].reshape(-1, 2).tolist()
            ):
                self._arena.release(start, stop)
            self._resident[1:] &= ~free

    def _add(self, count: int, size: int) -> np.ndarray:
        if self._sizes[self._resident].sum() - self._used > _MOST_SPARE_BYTES:
            self.trim()
        if (needed := self._end + count * size) > _MOST_BYTES:
            raise MemoryError
        self._arena.grow(needed, self._end)
        starts = (self._end + size * np.arange(count)) // LINE_BYTES
        self._end += count * size
        self.lines = np.append(self.lines, starts.astype(np.int32))
        self._sizes = np.append(self._sizes, np.full(count, size))
        self._holders = np.append(self._holders, np.zeros(count, np.int32))
        self._resident = np.append(self._resident, np.zeros(count, bool))
        return np.arange(len(self.lines) - count, len(self.lines))


_pools: "weakref.WeakSet[PagePool]" = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """Give the child new locks, since the threads that held the old ones did not come along."""
    for pool in _pools:
        pool.lock = threading.RLock()


call_in_forked_children(_unlock_after_fork)
