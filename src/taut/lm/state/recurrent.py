"""Keep the state of a model's recurrent steps, in two pages for each sequence.

The carried page holds what all those steps carried into the open chunk, and the open page has a row for each token of
that chunk. csrc/recurrent/contract.h gives their floats. The pages come from the KV cache's pool.
"""

import math
from collections import abc
from typing import Any, Self

import numpy as np

from taut.graph.executor import Segment
from taut.graph.lowering import StateFields
from taut.graph.recurrent import Recurrent
from taut.graph.steps import Step
from taut.kernels.device import CHUNK
from taut.lm.state.layout import LINE_BYTES, round_up
from taut.lm.state.pool import PagePool
from taut.lm.state.sequence import UNLIMITED, Cache, Rows, Sequence, State

_CARRIED = 0  # The open page follows it.
_FLOAT_BYTES = 4
_LINE_FLOATS = LINE_BYTES // _FLOAT_BYTES


def _chunk_start(length: int) -> int:
    return length - length % CHUNK


class RecurrentCache(Cache):
    def __init__(self, steps: abc.Sequence[Step], pool: PagePool) -> None:
        self.pool = pool
        self._offsets: dict[Recurrent, tuple[int, int]] = {}  # They lie in the carried page, and in an open row.
        carried = row = 0
        for step in steps:
            if isinstance(step, Recurrent):
                self._offsets[step] = carried, row
                carried += round_up(step.carried_floats, _LINE_FLOATS)
                row += round_up(step.token_floats, _LINE_FLOATS)
        self.carried_floats = max(carried, _LINE_FLOATS)
        self.row_floats = row | _LINE_FLOATS  # An odd number of cache lines spreads a column over all cache sets.
        self.page_bytes = _FLOAT_BYTES * np.array([self.carried_floats, (CHUNK - 1) * self.row_floats], np.int64)

    @property
    def fields(self) -> StateFields:
        return {
            step: ({"carried_offset": carried, "open_offset": row, "open_stride": self.row_floats}, {}, {})
            for step, (carried, row) in self._offsets.items()
        }

    def new_states(self) -> list[State]:
        return [RecurrentState(self)]

    @property
    def used_bytes(self) -> int:
        """Return 0, since the KV cache counts every page of the pool."""
        return 0

    def bytes_for(self, length: int) -> int:
        return int(self.page_bytes.sum())

    def shapes(self, length: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of the floats that each page holds at this length."""
        return {"carried": (self.carried_floats,), "open": (length % CHUNK, self.row_floats)}

    def clear_padding(self, carried: np.ndarray, rows: np.ndarray) -> None:
        """Zero the floats between the steps, which still hold what an earlier owner of the pages left there."""
        carried_end = row_end = 0
        for step, (carried_start, row_start) in self._offsets.items():
            carried[carried_end:carried_start] = rows[:, row_end:row_start] = 0
            carried_end, row_end = carried_start + step.carried_floats, row_start + step.token_floats
        carried[carried_end:] = rows[:, row_end:] = 0

    def before_batch(self, rows: Rows, memory: dict[str, Any]) -> None:
        for sequence, count in rows:
            sequence[RecurrentState].begin_writing(count)


class RecurrentState(State):
    """This is the state of all recurrent steps. It can go back within its open chunk.

    A fork shares the pages until it writes to them.
    """

    rewind_reach = 0

    def __init__(self, cache: RecurrentCache) -> None:
        self._cache, self._pool = cache, cache.pool
        self._pages = self._lines = np.zeros(2, np.int32)
        self._length = 0
        self._room = 0  # Up to this length, the pages need no change.
        self._is_torn = False  # A batch stopped midway, when only some layers had closed the chunk.

    def __del__(self) -> None:
        self._pool.give_back(self._pages)

    @property
    def nbytes(self) -> int:
        return self._pool.bytes_of(self._pages)

    @property
    def bytes_read(self) -> int:
        return _FLOAT_BYTES * sum(math.prod(shape) for shape in self._cache.shapes(self._length).values())

    def _pages_with_content(self) -> np.ndarray:
        return np.array([self._length > 0, self._length % CHUNK > 0])

    def fork(self) -> Self:
        other = type(self)(self._cache)
        with self._pool.lock:
            other._pages = self._pages * self._pages_with_content()
            self._pool.share(other._pages)
        other._length, other._is_torn = self._length, self._is_torn
        self._room = 0
        return other

    def _closes(self, count: int) -> bool:
        return self._length % CHUNK + count >= CHUNK

    def _pages_to_replace(self, count: int) -> np.ndarray:
        """Say for each page whether it is missing, or is shared and would be written by `count` more tokens."""
        written = self._closes(count), True
        return np.asarray((self._pages == 0) | (self._pool.is_shared(self._pages) & written))

    def growth_bytes(self, count: int) -> int:
        if self._length + count <= self._room or not count:
            return 0
        with self._pool.lock:
            return int(self._cache.page_bytes @ self._pages_to_replace(count))

    def reserve(self, count: int, segment: Segment | None) -> None:
        if self._length + count > self._room and count:
            with self._pool.lock:
                self._replace(self._pages_to_replace(count), self._pages_with_content())
                shares_carried = self._pool.is_shared(self._pages)[_CARRIED]
            self._room = _chunk_start(self._length) + CHUNK - 1 if shares_carried else UNLIMITED
        if segment is not None:
            segment.state["recurrent"] = self._lines

    def _replace(self, replaced: np.ndarray, copied: np.ndarray) -> None:
        """Trade some pages for new ones. Those that are `copied` keep their content."""
        pool, self._pages = self._pool, self._pages.copy()
        for index in np.flatnonzero(replaced):
            old = self._pages[[index]]
            has_content = copied[index] and old[0]
            (self._pages[index],) = pool.copy(old) if has_content else pool.take(self._cache.page_bytes[[index]])
            pool.give_back(old)
        self._lines = pool.lines[self._pages]

    def begin_writing(self, count: int) -> None:
        """Note that a batch is about to write `count` tokens. Until `advance`, a chunk may be half closed."""
        self._is_torn = self._closes(count)

    def advance(self, count: int) -> None:
        self._length += count
        self._is_torn = False

    def suits(self, length: int) -> bool:
        return not self._is_torn

    def restart(self, length: int) -> None:
        self.rewind(0)

    def draft_limit(self, sequence: Sequence) -> int:
        return CHUNK - 1 - (self._length + 1) % CHUNK

    def rewind_point(self, length: int) -> int:
        return length if length >= _chunk_start(self._length) and not self._is_torn else 0

    def rewind(self, length: int) -> None:
        self._length = length
        if not length:
            self._pool.give_back(self._pages)
            self._pages, self._room, self._is_torn = np.zeros(2, np.int32), 0, False

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return a copy of the state at its present length, which must not be 0."""
        shapes = self._cache.shapes(self._length)
        with self._pool.lock:
            arrays = {
                name: self._pool.read(page, _FLOAT_BYTES * math.prod(shape)).view(np.float32).reshape(shape)
                for page, (name, shape) in zip(self._pages.tolist(), shapes.items(), strict=True)
            }
        self._cache.clear_padding(*arrays.values())
        return arrays

    def restore(self, arrays: abc.Mapping[str, np.ndarray], length: int) -> None:
        """Replace the state with the one that `to_arrays` gave at this length."""
        shapes = self._cache.shapes(length)
        if {name: array.shape for name, array in arrays.items() if array.dtype == np.float32} != shapes:
            raise ValueError(f"These arrays are not the recurrent state of this model after {length} tokens.")
        with self._pool.lock:
            self._replace(self._pages_to_replace(CHUNK), np.zeros(2, bool))
            for page, name in zip(self._pages.tolist(), shapes, strict=True):
                self._pool.write(page, np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8))
        self._length, self._room, self._is_torn = length, 0, False
