"""Bookkeeping of the paged KV cache. The pages themselves live in the executor."""

from collections import deque

import numpy as np

from taut.kernels.cpu import PAGE_SLOTS


class PagePool:
    """Numbers the pages. A page holds PAGE_SLOTS tokens of one KV head of one layer."""

    def __init__(self) -> None:
        self.size = 0
        self._free: deque[int] = deque()

    @property
    def in_use(self) -> int:
        return self.size - len(self._free)

    def take(self, count: int) -> np.ndarray:
        """One caller at a time."""
        if (missing := count - len(self._free)) > 0:
            self._free.extend(range(self.size, self.size + missing))
            self.size += missing
        return np.array([self._free.popleft() for _ in range(count)], np.int32)

    def give_back(self, pages: np.ndarray) -> None:
        """Safe from any thread, and from a finalizer."""
        self._free.extend(pages.ravel().tolist())


class Sequence:
    """The tokens that one sequence has in the cache, and a page table for each layer's each KV head."""

    def __init__(self, pool: PagePool, tables: int) -> None:
        self._pool = pool
        self.tokens: list[int] = []
        self.pages = np.zeros((tables, 0), np.int32)
        self.long_context = False  # Whether the cached keys were turned by LongRoPE's long frequencies.

    def reserve(self, length: int) -> None:
        tables, held = self.pages.shape
        if (missing := -(-length // PAGE_SLOTS) - held) > 0:
            self.pages = np.hstack([self.pages, self._pool.take(tables * missing).reshape(tables, missing)])

    def truncate(self, length: int) -> None:
        kept = -(-length // PAGE_SLOTS)
        freed, self.pages = self.pages[:, kept:], self.pages[:, :kept].copy()
        del self.tokens[length:]
        self._pool.give_back(freed)

    def __del__(self) -> None:
        self._pool.give_back(self.pages)
