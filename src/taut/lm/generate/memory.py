"""Decide how much KV cache replies may use, and what stays cached when they end."""

import bisect
import time
from collections.abc import Callable

from taut.kernels.device import PAGE_SLOTS
from taut.lm.generate.engine import Engine
from taut.lm.generate.prefix_cache import Idle, PrefixCache, Work, run_through
from taut.lm.generate.snapshots import spare_snapshots
from taut.lm.state.sequence import UNLIMITED, Sequence, Snapshot

HEADROOM_TOKENS = PAGE_SLOTS  # A reply joins the batch only if there is room for it to grow by this much.
_MOST_IDLE = 256
_FEW_REPLIES = 4


class Memory:
    """This policy has no cap, and keeps only the last conversation. Use it from the thread that runs the scheduler."""

    limit = UNLIMITED  # Replies may use this many bytes.
    longest = UNLIMITED  # A conversation of this many tokens fits in the limit.

    def __init__(self, prefixes: PrefixCache) -> None:
        self.prefixes = prefixes

    def claim(self, length: int, sequence: Sequence | None = None) -> int:
        """Return how much of the limit a reply needs to reach `length` tokens, if it shares nothing."""
        return 0

    def make_room(self, growth: Callable[[], int]) -> None:
        """Free snapshots and idle conversations until `growth()` more bytes fit in the limit."""

    def may_keep(self, replies: int) -> bool:
        """Say whether one of this many replies in a batch is likely enough to be kept to deserve snapshots."""
        return replies <= _FEW_REPLIES

    def make_room_to_restore(self) -> None:
        """Make room for one chunk of an offloaded conversation."""

    def make_room_to_draft(self, count: int) -> None:
        """Make room for `count` more tokens in the draft model's cache."""

    def on_start(self) -> None:
        """Drop the last conversation, since a new one has taken what it can share."""
        self.prefixes.idle.clear()

    def keep(self, sequence: Sequence) -> None:
        """Keep a finished sequence. It is also offloaded at once, since nothing runs between a model's calls."""
        self.prefixes.idle.clear()
        self.prefixes.keep(sequence)
        run_through(self.prefixes.offload(sequence))


def _drop_snapshots(sequences: list[Sequence], chosen: Callable[[Sequence], list[Snapshot]]) -> Work:
    for sequence in sequences:
        while chosen(sequence):
            sequence.snapshots.remove(chosen(sequence)[0])
            yield


class CappedMemory(Memory):
    """This policy caps the cache. Snapshots and idle conversations use what the replies leave free.

    An idle conversation is offloaded after a time.
    """

    def __init__(
        self, prefixes: PrefixCache, engine: Engine, draft: Engine | None, limit: int, idle_seconds: float
    ) -> None:
        super().__init__(prefixes)
        self._engines = [engine, *([draft] if draft else [])]
        self.limit, self._idle_seconds = limit, idle_seconds
        self._offloading: tuple[Idle, Work] | None = None
        self.longest = bisect.bisect(range(1, engine.plan.context + 1), limit, key=self.claim)

    @property
    def used(self) -> int:
        return sum(engine.used_bytes for engine in self._engines)

    def claim(self, length: int, sequence: Sequence | None = None) -> int:
        return self._engines[0].peak_bytes(length, sequence) + self._draft_bytes(length)

    def _draft_bytes(self, length: int) -> int:
        """Count a draft model's states, with a snapshot of those that have a fixed size."""
        return sum(draft.peak_bytes(length + PAGE_SLOTS) + draft.bytes_for(0) for draft in self._engines[1:])

    def make_room(self, growth: Callable[[], int]) -> None:
        while len(self.prefixes.idle) > _MOST_IDLE:
            self._release(self.prefixes.idle[0])
        if self._has_extras():
            releases = self._releases()
            while self.used + growth() > self.limit and next(releases, True) is None:
                pass

    def _has_extras(self) -> bool:
        return bool(self.prefixes.idle) or any(sequence.snapshots for sequence in self.prefixes.begun)

    def _releases(self) -> Work:
        """Free what the replies can do without, the least useful first, and pause after each piece."""
        idle, begun = self.prefixes.idle, self.prefixes.begun
        yield from _drop_snapshots([own.sequence for own in idle], spare_snapshots)
        while idle:
            self._release(idle[0])
            yield
        yield from _drop_snapshots([*begun], spare_snapshots)
        yield from _drop_snapshots([*begun], lambda sequence: sequence.snapshots)

    def may_keep(self, replies: int) -> bool:
        return True

    def make_room_to_restore(self) -> None:
        from taut.lm.state.offloaded import CHUNK_TOKENS  # Only a model with a prompt store needs this module.

        self.make_room(lambda: self.claim(2 * CHUNK_TOKENS))

    def make_room_to_draft(self, count: int) -> None:
        if self._engines[1:]:
            self.make_room(lambda: self._draft_bytes(count))

    def on_start(self) -> None:
        pass

    def keep(self, sequence: Sequence) -> None:
        self.prefixes.keep(sequence)

    def _release(self, idle: Idle) -> None:
        started, self._offloading = self._offloading, None
        self.prefixes.idle.remove(idle)
        run_through(started[1] if started and started[0] is idle else self.prefixes.offload(idle.sequence))

    def seconds_to_expiry(self) -> float | None:
        """Return the time until `expire` has work, or None if no conversation is idle."""
        idle = self.prefixes.idle
        return max(0, idle[0].since + self._idle_seconds - time.monotonic()) if idle else None

    def expire(self) -> None:
        """Offload one chunk of a conversation that has been idle for too long. Free its cache after the last chunk."""
        if self._offloading and self._offloading[0] not in self.prefixes.idle:
            self._offloading = None
        while self.seconds_to_expiry() == 0:
            oldest = self.prefixes.idle[0]
            self._offloading = self._offloading or (oldest, self.prefixes.offload(oldest.sequence))
            if next(self._offloading[1], True) is None:
                return
            self._release(oldest)
            del oldest
            if self._idle_seconds:
                self._engines[0].trim()

    def close(self) -> None:
        """Free the idle conversations, after offloading them if the prompt store is on disk."""
        while self.prefixes.idle and self.prefixes.offloading and self.prefixes.offloading.store.folder:
            self._release(self.prefixes.idle[0])
        self.prefixes.idle.clear()
        self._offloading = None
