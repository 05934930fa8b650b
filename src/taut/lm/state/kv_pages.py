"""Keep one sequence's keys and values in pages, with a page table for each layer and KV head."""

from typing import Self

import numpy as np

from taut.graph.executor import Segment
from taut.kernels.device import PAGE_SLOTS, Device
from taut.kernels.program import Record, floats
from taut.lm.state.layout import Layer, Layout, past_angles
from taut.lm.state.pool import PagePool
from taut.lm.state.sequence import UNLIMITED, Sequence, State
from taut.lm.state.windows import SPARE_TOKENS, Windows

OPEN, PACKED = 0, 1  # A page is filled at 16 bits. A quantized cache then packs it.


class KvPages(State):
    """This is the state of all attention layers. A fork shares its pages until it writes to them.

    The pages behind a layer's window are freed, and leave a gap in its tables.
    """

    def __init__(self, pool: PagePool, layout: Layout, windows: Windows, device: Device) -> None:
        self.pool, self.layout, self._windows, self._device = pool, layout, windows, device
        self.rewind_reach = SPARE_TOKENS if windows else UNLIMITED
        self.pages = np.zeros((layout.tables, 2, 0), np.int32)  # [table][open, packed][page]
        self.long_context = False  # The cached keys were rotated by LongRoPE's long frequencies.
        self._length = 0
        self._oldest = 0  # The windows still have the pages that a sequence of this length needs.
        self._absent = np.zeros(layout.tables, np.int32)  # Each table's pages lack this many of the tokens.
        self._lines = self.pages
        self._room = 0  # Up to this length, the pages need no change.

    def __del__(self) -> None:
        self.pool.give_back(self.pages)

    @property
    def slots(self) -> np.ndarray:
        """Return the number of tokens in each table."""
        return self._length - self._absent

    @property
    def nbytes(self) -> int:
        return self.pool.bytes_of(self.pages)

    @property
    def bytes_read(self) -> int:
        total = 0
        for layer in (*self.layout.layers, *self.layout.readers.values()):
            first = int(layer.step.first_visible(np.array(self._length))) // PAGE_SLOTS
            total += self.pool.bytes_of(self.pages[layer.tables, :, first:])
        return total

    def _needed(self, rows: slice, start: np.ndarray, count: int) -> np.ndarray:
        """Return which pages must exist for `count` more tokens after `start` slots."""
        start = start[:, None]
        first, last, full = start // PAGE_SLOTS, (start + count - 1) // PAGE_SLOTS, (start + count) // PAGE_SLOTS
        if (missing := int(last.max(initial=-1)) + 1 - self.pages.shape[2]) > 0:
            self.pages = np.pad(self.pages, [(0, 0), (0, 0), (0, missing)])
        numbers, needed = np.arange(self.pages.shape[2]), np.zeros(self.pages[rows].shape, bool)
        needed[:, OPEN] = numbers <= last
        if self.layout.packs:
            needed[:, OPEN] &= (numbers == 0) | (numbers >= first)
            needed[:, PACKED] = (numbers > 0) & (numbers < full)
        if self._windows:
            needed &= numbers >= self._windows.first_pages(self._next_oldest())[rows, None, None]
        return needed

    def _next_oldest(self) -> int:
        return max(self._oldest, self._windows.oldest_rewind(self._length))

    def growth_bytes(self, count: int) -> int:
        if self._length + count <= self._room:
            return 0
        with self.pool.lock:
            needed = self._needed(slice(None), self.slots, count)
            missing = (needed & (self.pages == 0)).sum(axis=2)
            missing[self._shared_ends(slice(None), self.slots)[0], OPEN] += 1
            return int((missing * self.layout.page_bytes).sum())

    def _shared_ends(self, rows: slice, start: np.ndarray) -> tuple[np.ndarray, int, np.ndarray]:
        """Return the index of the pages that are written next and that another sequence holds too."""
        tables, numbers = np.arange(len(start)), start // PAGE_SLOTS
        shared = self.pool.is_shared(self.pages[rows][tables, OPEN, numbers])
        return tables[shared], OPEN, numbers[shared]

    def reserve(self, count: int, segment: Segment | None) -> None:
        start = self.slots
        if self._length + count > self._room and self.layout.tables:
            self._fit(slice(None), start, count)
            # A page that fills up stays open until the next tokens come, so that the last ones can be taken back.
            in_one_page = (start // PAGE_SLOTS == (start + count) // PAGE_SLOTS).all()
            self._room = self._length + PAGE_SLOTS - 1 - int((start % PAGE_SLOTS).max()) if in_one_page else 0
            self._lines = self.pool.lines[self.pages]
        if segment is None:
            return
        segment.long_context = self.long_context
        segment.state["tables"], segment.state["slots"] = self._lines, start
        if self.layout.has_latents:
            pages = 1 << self.pages.shape[2].bit_length()
            for layer in (layer for layer in self.layout.layers if layer.rope):
                segment.state[f"past angles {layer.tables.start}"] = past_angles(layer.rope, pages, self.long_context)

    def advance(self, count: int) -> None:
        self._length += count

    def _fit(self, rows: slice, start: np.ndarray, count: int) -> None:
        """Free the pages that are no longer needed, copy the shared ones that will be written, and add the missing."""
        self._room = 0
        with self.pool.lock:
            needed = self._needed(rows, start, count)
            pages, self._oldest = self.pages[rows], self._next_oldest()
            self._release(pages, ~needed)
            ends = self._shared_ends(rows, start)
            if (shared := pages[ends]).size:
                pages[ends] = self.pool.copy(shared)
                self.pool.give_back(shared)
            if (missing := np.nonzero(needed & (pages == 0)))[0].size:
                pages[missing] = self.pool.take(self.layout.page_bytes[rows][missing[:2]])

    def _release(self, pages: np.ndarray, which: np.ndarray) -> None:
        freed = pages[which]
        pages[which], self._room = 0, 0
        self.pool.give_back(freed)

    def rewind_point(self, length: int) -> int:
        """Go back to the start of a packed page, which cannot be opened again. Go to 0 if needed tokens are gone."""
        if self._absent.any():
            return 0
        is_open = not (length % PAGE_SLOTS and self.layout.tables) or self.pages[:, OPEN, length // PAGE_SLOTS].all()
        length -= 0 if is_open else length % PAGE_SLOTS
        if self._windows and length < self._oldest:
            is_held = np.array_equal(self._windows.first_pages(length), self._windows.first_pages(self._oldest))
            return length if is_held else 0
        return length

    def snapshot(self) -> Self | None:
        if not (self._windows or self.layout.packs):
            return None
        other = self.fork()
        # The last batch has left pages that the next one would free.
        needed, other._oldest = other._needed(slice(None), other.slots, 0), other._next_oldest()
        other._release(other.pages, ~needed)
        return other

    def rewind(self, length: int) -> None:
        started = -(-length // PAGE_SLOTS)
        beyond = np.arange(self.pages.shape[2]) >= np.array([[started], [length // PAGE_SLOTS]])
        self._release(self.pages, np.broadcast_to(beyond, self.pages.shape))
        self.pages, self._length, self._absent = self.pages[..., :started].copy(), length, np.zeros_like(self._absent)
        self._oldest = min(self._oldest, length)

    def suits(self, length: int) -> bool:
        """Say whether LongRoPE rotates the keys of a sequence of this length as it did the cached ones."""
        return self.layout.is_long(length) == self.long_context

    def restart(self, length: int) -> None:
        self.long_context = self.layout.is_long(length)

    def draft_limit(self, sequence: Sequence) -> int:
        """Keep draft tokens from crossing the length at which LongRoPE changes its frequencies."""
        long_after = self.layout.long_after
        return long_after - self._length - 1 if long_after and self._length < long_after else UNLIMITED

    def fork(self) -> Self:
        with self.pool.lock:
            pages, absent = self.pages.copy(), self._absent.copy()
            other = type(self)(self.pool, self.layout, self._windows, self._device)
            self.pool.share(pages)
            self._room = 0
            other.pages, other._absent = pages, absent
            other._length, other._oldest, other.long_context = self._length, self._oldest, self.long_context
        return other

    def _run_job(self, kind: str, layer: Layer, rows: slice, slots: np.ndarray, arrays: list[np.ndarray]) -> None:
        keys, values, angles = arrays
        with self.pool.lock:
            lines = self.pool.lines[self.pages[rows]]
            sizes = {
                "tables": len(lines),
                "table_length": lines.shape[2],
                "tokens": len(keys),
                "rotary": angles.shape[1],
            }
            given = layer.arrays | {"lines": lines, "slots": np.ascontiguousarray(slots, np.int32), "angles": angles}
            tokens, pages = {"keys": keys, "values": values}, {"pages": self.pool.memory}
            read, written = (tokens, pages) if kind == "write_pages" else (pages, tokens)
            self._device.run_job(Record(kind, layer.numbers | sizes, given | read, written, names=layer.names))

    def read(self, layer: Layer, rows: slice, slots: np.ndarray, angles: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the keys and values in these slots of some of a layer's tables, as [slot][table][dimension]."""
        tables = rows.stop - rows.start
        found = [np.empty((len(slots), tables, size), np.float32) for size in layer.sizes]
        if len(slots):
            rotation = np.zeros((len(slots), 0), np.float32) if angles is None else floats(angles)
            self._run_job("read_pages", layer, rows, np.tile(slots, tables), [*found, rotation])
        return found

    def write(
        self,
        layer: Layer,
        rows: slice,
        start: int,
        keys: np.ndarray,
        values: np.ndarray,
        angles: np.ndarray | None = None,
    ) -> None:
        """Append keys and values to some of a layer's tables, which end at the slot `start`."""
        if len(keys):
            starts = np.full(rows.stop - rows.start, start)
            self._fit(rows, starts, len(keys))
            rotation = np.zeros((len(keys), 0), np.float32) if angles is None else floats(angles)
            self._run_job("write_pages", layer, rows, starts, [floats(keys), floats(values), rotation])
            pages = self.pages[rows]
            self._release(pages[:, OPEN], pages[:, PACKED] > 0)

    def evict(self, rows: slice, kept: int) -> None:
        """Free these tables' pages. The caller then writes the `kept` tokens again."""
        self._release(self.pages[rows], self.pages[rows] > 0)
        self._absent[rows] = self._length - kept
