"""One conversation's share of the cache."""

import copy
from collections import deque
from dataclasses import dataclass

import numpy as np

from taut.kernels.device import PAGE_SLOTS, Device
from taut.kernels.program import Record, floats
from taut.lm.state.layout import Layer, Layout, past_angles
from taut.lm.state.pool import PagePool
from taut.lm.state.sparse_index import Digest

OPEN, SEALED = 0, 1


def shared_length(left: np.ndarray, right: np.ndarray) -> int:
    """Of two arrays of tokens, from their start."""
    length = min(len(left), len(right))
    return int(np.append(left[:length] != right[:length], True).argmax())


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens, coded for rest."""

    stop: int
    data: bytes


@dataclass(frozen=True)
class Profile:
    """What FastGen knows of one table."""

    rung: int
    positions: np.ndarray
    attention: np.ndarray  # That each of those tokens has had.


class Sequence:
    """The tokens that it has read, and a page table for each layer's each KV head. For one thread at a time."""

    def __init__(self, pool: PagePool, layout: Layout, device: Device) -> None:
        self.pool, self.layout, self._device = pool, layout, device
        self.tokens: list[int] = []
        self.pages = np.zeros((layout.tables, 2, 0), np.int32)  # [table][open, sealed][page]
        self.long_context = False  # Whether the cached keys were turned by LongRoPE's long frequencies.
        self.known_length = 0  # That it will reach, if its tokens come in chunks.
        self.coded: list[Chunk] = []  # Kept so that no token is coded twice, which would add to its error.
        # Retention starts where the prompt ends. It last acted at the length `thinned`.
        self.prompt_length: int | None = None
        self.thinned = 0
        self.queries: deque[np.ndarray] = deque()
        self.digest: Digest | None = None
        self.profiles: dict[int, Profile] = {}
        self._absent = np.zeros(layout.tables, np.int32)  # Of the tokens, those that are not in a table's pages.
        self._lines = self.pages
        self._room = 0  # The length up to which the pages need no change.

    def __del__(self) -> None:
        self.pool.give_back(self.pages)

    @property
    def slots(self) -> np.ndarray:
        return len(self.tokens) - self._absent

    @property
    def nbytes(self) -> int:
        return self.pool.bytes_of(self.pages) + (self.digest.nbytes if self.digest else 0)

    def _needed(self, rows: slice, start: np.ndarray, count: int) -> np.ndarray:
        """Which pages must exist, for `count` more tokens after `start` slots."""
        start = start[:, None]
        first, last, full = start // PAGE_SLOTS, (start + count - 1) // PAGE_SLOTS, (start + count) // PAGE_SLOTS
        if (missing := int(last.max(initial=-1)) + 1 - self.pages.shape[2]) > 0:
            self.pages = np.pad(self.pages, [(0, 0), (0, 0), (0, missing)])
        numbers, needed = np.arange(self.pages.shape[2]), np.zeros(self.pages[rows].shape, bool)
        needed[:, OPEN] = numbers <= last
        if self.layout.seals:
            needed[:, OPEN] &= (numbers == 0) | (numbers >= first)
            needed[:, SEALED] = (numbers > 0) & (numbers < full)
        return needed

    def growth_bytes(self, count: int) -> int:
        """The most that `count` more tokens take from the pool."""
        if len(self.tokens) + count <= self._room:
            return 0
        with self.pool.lock:
            needed = self._needed(slice(None), self.slots, count)
            missing = (needed & (self.pages == 0)).sum(axis=2)
            missing[self._shared_ends(slice(None), self.slots)[0], OPEN] += 1
            return int((missing * self.layout.page_bytes).sum())

    def _shared_ends(self, rows: slice, start: np.ndarray) -> tuple[np.ndarray, int, np.ndarray]:
        """The places of the pages that are written next and that another sequence holds too."""
        tables, numbers = np.arange(len(start)), start // PAGE_SLOTS
        shared = self.pool.is_shared(self.pages[rows][tables, OPEN, numbers])
        return tables[shared], OPEN, numbers[shared]

    def reserve(self, count: int) -> None:
        """Readies the pages for `count` more tokens, one at least."""
        if len(self.tokens) + count <= self._room or not self.layout.tables:
            return
        start = self.slots
        self._fit(slice(None), start, count)
        # A page that fills up stays open until the next tokens come, so that the last ones can be taken back.
        in_one_page = (start // PAGE_SLOTS == (start + count) // PAGE_SLOTS).all()
        self._room = len(self.tokens) + PAGE_SLOTS - 1 - int((start % PAGE_SLOTS).max()) if in_one_page else 0
        self._lines = self.pool.lines[self.pages]

    def _fit(self, rows: slice, start: np.ndarray, count: int) -> None:
        self._room = 0
        with self.pool.lock:
            needed = self._needed(rows, start, count)
            pages = self.pages[rows]
            self._release(pages, ~needed)
            if (shared := pages[ends := self._shared_ends(rows, start)]).size:
                pages[ends] = self.pool.copy(shared)
                self.pool.give_back(shared)
            if (missing := np.nonzero(needed & (pages == 0)))[0].size:
                pages[missing] = self.pool.take(self.layout.page_bytes[rows][missing[:2]])

    def _release(self, pages: np.ndarray, which: np.ndarray) -> None:
        freed = pages[which]
        pages[which], self._room = 0, 0
        self.pool.give_back(freed)

    def describe(self, index: int) -> dict[str, np.ndarray]:
        """Its arrays in a batch, after `reserve`."""
        arrays = {f"tables {index}": self._lines, f"slots {index}": self.slots}
        if self.digest:
            arrays |= {f"digest {index}": self.digest.data, f"selection {index}": self.digest.facts}
        if self.layout.layers and "key_bases" in self.layout.layers[0].arrays:
            pages = 1 << self.pages.shape[2].bit_length()
            for layer in (layer for layer in self.layout.layers if layer.rope):
                arrays[f"past angles {layer.tables.start} {index}"] = past_angles(layer.rope, pages, self.long_context)
        return arrays

    def truncate(self, length: int) -> None:
        """Keeps at most `length` tokens: fewer if the cut is in a sealed page, and none if retention has acted."""
        if length >= len(self.tokens):
            return
        if self.thinned:
            length = self.thinned = 0
            self.digest, self.profiles, self._absent = None, {}, np.zeros_like(self._absent)
        if length % PAGE_SLOTS and not self.pages[:, OPEN, length // PAGE_SLOTS].all():
            length -= length % PAGE_SLOTS
        beyond = np.arange(self.pages.shape[2]) >= np.array([[-(-length // PAGE_SLOTS)], [length // PAGE_SLOTS]])
        self._release(self.pages, np.broadcast_to(beyond, self.pages.shape))
        self.pages = self.pages[..., : -(-length // PAGE_SLOTS)].copy()
        del self.tokens[length:]
        self.coded = [chunk for chunk in self.coded if chunk.stop <= length]
        self.queries.clear()

    def start_over_for(self, count: int) -> list[int]:
        """Empties the sequence if `count` more tokens change the frequencies by which LongRoPE turns every key.

        Returns the tokens that must then be read again.
        """
        long_context = self.layout.is_long(max(len(self.tokens) + count, self.prompt_length or 0, self.known_length))
        if long_context == self.long_context:
            return []
        forgotten, self.long_context = [*self.tokens], long_context
        self.truncate(0)
        return forgotten

    def fork(self) -> "Sequence":
        """Another sequence with the same tokens. The two share their pages until one writes to them."""
        with self.pool.lock:
            pages, digest = self.pages.copy(), copy.deepcopy(self.digest)
            self.pool.share(pages)
            self._room = 0
            other = Sequence(self.pool, self.layout, self._device)
            lists = {
                name: copy.copy(getattr(self, name)) for name in ("tokens", "coded", "queries", "profiles", "_absent")
            }
            vars(other).update(vars(self) | lists | {"pages": pages})
            other.set_digest(digest)
        return other

    def set_digest(self, digest: Digest | None) -> None:
        self.digest = digest
        with self.pool.lock:
            if digest:
                self.pool.digests.add(digest)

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
            self._device.run_job(Record(kind, layer.numbers | sizes, given | read, written))

    def read(self, layer: Layer, rows: slice, slots: np.ndarray, angles: np.ndarray | None = None) -> list[np.ndarray]:
        """The keys and values in these slots of some of a layer's tables, as [slot][table][dimension]."""
        tables = rows.stop - rows.start
        found = [np.empty((len(slots), tables, layer.step.heads.size), np.float32) for _ in range(2)]
        if len(slots):
            turns = np.zeros((len(slots), 0), np.float32) if angles is None else floats(angles)
            self._run_job("read_pages", layer, rows, np.tile(slots, tables), [*found, turns])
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
        """The reverse of `read`, for consecutive slots from `start`, where those tables end."""
        if len(keys):
            starts = np.full(rows.stop - rows.start, start)
            self._fit(rows, starts, len(keys))
            turns = np.zeros((len(keys), 0), np.float32) if angles is None else floats(angles)
            self._run_job("write_pages", layer, rows, starts, [floats(keys), floats(values), turns])
            pages = self.pages[rows]
            self._release(pages[:, OPEN], pages[:, SEALED] > 0)

    def evict(self, rows: slice, kept: int) -> None:
        """Frees these tables' pages. The caller then writes the `kept` tokens again."""
        self._release(self.pages[rows], self.pages[rows] > 0)
        self._absent[rows], self.thinned, self.coded = len(self.tokens) - kept, len(self.tokens), []
