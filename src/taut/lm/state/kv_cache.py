"""Serve a model's attention layers: one pool of pages, and optionally a policy that evicts tokens from them."""

from collections import abc
from typing import Any

import numpy as np

from taut.graph.executor import BATCH_ROWS
from taut.graph.lowering import StateFields
from taut.kernels.device import PAGE_SLOTS, Device
from taut.lm.state.eviction import Eviction, eviction_of
from taut.lm.state.kv_pages import KvPages
from taut.lm.state.layout import Layout
from taut.lm.state.pool import PagePool
from taut.lm.state.sequence import Cache, Rows, Sequence, State
from taut.lm.state.windows import Windows


class KvCache(Cache):
    def __init__(self, layout: Layout, device: Device, new_eviction: abc.Callable[[], Eviction] | None = None) -> None:
        self.layout, self.device, self.pool = layout, device, PagePool(device.new_arena())
        self._new_eviction = new_eviction
        self._policy = new_eviction() if new_eviction else None
        self.prompt_tail = self._policy.observed if self._policy else 1
        self.windows = Windows(layout)
        self._save: abc.Callable[[Sequence], None] | None = None

    def save_before_freeing(self, save: abc.Callable[[Sequence], None], tokens: int) -> None:
        """Keep at least this many tokens in every window, and call `save` on a sequence after each of its batches."""
        if self.windows:
            self.windows, self._save = Windows(self.layout, tokens), save

    @property
    def fields(self) -> StateFields:
        return self.layout.fields

    def new_states(self) -> list[State]:
        pages = KvPages(self.pool, self.layout, self.windows, self.device)
        return [pages, self._new_eviction()] if self._new_eviction else [pages]

    @property
    def used_bytes(self) -> int:
        return self.pool.used_bytes

    def bytes_for(self, length: int) -> int:
        return self.windows.bytes_for(length)

    def peak_bytes(self, length: int, sequence: Sequence | None) -> int:
        page = self.bytes_for(PAGE_SLOTS)
        # During a batch, its pages exist both open and packed.
        peak = self.windows.bytes_for(length, BATCH_ROWS)
        peak += min(length, BATCH_ROWS + PAGE_SLOTS) // PAGE_SLOTS * self.layout.packs * page
        if self._policy and length > (self._policy.budget or 0):
            peak += 2 * page  # Even the smallest sparse index has room to grow, and its bounds.
            if sequence and eviction_of(sequence).evicted_at and length <= len(sequence.tokens) + PAGE_SLOTS:
                peak = min(peak, sequence[KvPages].nbytes + eviction_of(sequence).nbytes + 2 * page)
        return peak

    def before_batch(self, rows: Rows, memory: dict[str, Any]) -> None:
        memory["pages"] = self.pool.memory
        if self._policy and any(eviction_of(own).observes(own, len(own.tokens), count) for own, count in rows):
            memory["observed"] = np.empty((sum(count for _, count in rows), self.layout.observed_width), np.float32)

    def after_batch(self, rows: Rows, memory: dict[str, Any]) -> None:
        del memory["pages"]  # The arena cannot grow in place while a view of it exists.
        if self._save:
            for sequence in (sequence for sequence, _ in rows if sequence.is_shareable):
                self._save(sequence)
        if "observed" not in memory:
            return
        row = 0
        for sequence, count in rows:
            if (policy := eviction_of(sequence)).observes(sequence, len(sequence.tokens) - count, count):
                policy.observe(sequence, memory["observed"][row : row + count])
                if not policy.is_shareable:
                    sequence.snapshots.clear()  # They would hold on to the evicted pages.
            row += count

    def trim(self) -> None:
        self.pool.trim()
