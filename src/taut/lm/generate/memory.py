"""The cap on the server's cache, and the idle conversations that use what replies leave free."""

import bisect
import time
from collections.abc import Callable

from taut.errors import InputError
from taut.kernels.device import PAGE_SLOTS
from taut.lm.generate.engine import Engine
from taut.lm.generate.prefix_cache import Idle, PrefixCache, Work, run_through
from taut.lm.state.sequence import Sequence

_MOST_IDLE = 256


class Memory:
    """For the scheduler's thread."""

    def __init__(
        self, engine: Engine, draft: Engine | None, prefixes: PrefixCache, limit: int, idle_seconds: float
    ) -> None:
        self._engines = [engine, *([draft] if draft else [])]
        self._prefixes, self.limit, self._idle_seconds = prefixes, limit, idle_seconds
        self._parking: tuple[Idle, Work] | None = None
        self.longest = bisect.bisect(range(1, engine.plan.context + 1), limit, key=self.claim)
        if self.longest < (least := min(PAGE_SLOTS, engine.plan.context)):
            raise InputError(
                f"--cache-memory is {limit / 1e6:,.3f} MB, and {least} tokens of this model take "
                f"{self.claim(least) / 1e6:,.3f} MB. Give more."
            )

    @property
    def used(self) -> int:
        return sum(engine.used_bytes for engine in self._engines)

    def claim(self, length: int, sequence: Sequence | None = None) -> int:
        """The most that a reply needs to reach `length` tokens, if it shares nothing."""
        engine, *drafts = self._engines
        return engine.peak_bytes(length, sequence) + sum(draft.bytes_for(length + PAGE_SLOTS) for draft in drafts)

    def make_room(self, growth: Callable[[], int]) -> None:
        while self._prefixes.idle and (self.used + growth() > self.limit or len(self._prefixes.idle) > _MOST_IDLE):
            self._release(self._prefixes.idle[0])

    def _release(self, idle: Idle) -> None:
        started, self._parking = self._parking, None
        self._prefixes.idle.remove(idle)
        run_through(started[1] if started and started[0] is idle else self._prefixes.offload(idle.sequence))

    def seconds_to_wait(self) -> float | None:
        """Until `tend` has work."""
        idle = self._prefixes.idle
        return max(0, idle[0].since + self._idle_seconds - time.monotonic()) if idle else None

    def tend(self) -> None:
        """Parks a chunk of the conversation that has been idle for too long, and then frees its pages."""
        if self._parking and self._parking[0] not in self._prefixes.idle:
            self._parking = None
        while self.seconds_to_wait() == 0:
            oldest = self._prefixes.idle[0]
            self._parking = self._parking or (oldest, self._prefixes.offload(oldest.sequence))
            if next(self._parking[1], True) is None:
                return
            self._release(oldest)
            del oldest
            if self._idle_seconds:
                self._engines[0].trim()

    def close(self) -> None:
        """Conversations go to a store on disk, if there is one."""
        while self._prefixes.idle and self._prefixes.offloading and self._prefixes.offloading.store.folder:
            self._release(self._prefixes.idle[0])
        self._prefixes.idle.clear()
        self._parking = None
