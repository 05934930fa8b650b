"""Decide which replies are in the batch, and which wait for a place or for memory."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from taut.lm.generate.draft_policy import SPECULATION_ROWS
from taut.lm.generate.drafts import Drafter
from taut.lm.generate.generation import Client, Generation
from taut.lm.generate.memory import HEADROOM_TOKENS, Memory
from taut.lm.generate.prefix_cache import Work
from taut.lm.generate.snapshots import SnapshotPlan
from taut.lm.state.sequence import Sequence

_TURN_TOKENS = 512  # After this many tokens, a reply gives its place to a waiting reply of another request.


@dataclass(eq=False)
class Stream:
    """A stream is a generation together with the state that the scheduler keeps for it."""

    generation: Generation
    arrived: float = field(default_factory=time.monotonic)
    sequence: Sequence | None = None
    restoring: Work | None = None  # This restores the sequence from the prompt store.
    snapshots: SnapshotPlan = field(default_factory=SnapshotPlan)
    drafter: Drafter | None = None
    has_started: bool = False
    turn_start: int = 0  # The generation had this many tokens when its turn in the batch began.

    @cached_property
    def prompt(self) -> np.ndarray:
        return np.array(self.generation.prompt, np.int32)

    def begin_turn(self) -> None:
        self.turn_start = len(self.generation.tokens)

    def has_had_turn(self, share: float) -> bool:
        """Say whether its turn is over. A turn adds at least `share` times as many tokens as the stream had before."""
        return len(self.generation.tokens) - self.turn_start >= max(_TURN_TOKENS, share * self.turn_start)

    @property
    def uncached(self) -> int:
        """Return how many of the generation's tokens the model has yet to run."""
        return len(self.generation.tokens) - (len(self.sequence.tokens) if self.sequence else 0)


class Admission:
    """This holds the running and the waiting streams. Other threads may `add`, and read both while they hold `lock`."""

    def __init__(self, memory: Memory, max_streams: int, on_preemption: Callable[[], None]) -> None:
        self._memory, self._max_streams, self._on_preemption = memory, max_streams, on_preemption
        self.lock = threading.RLock()
        self.running: list[Stream] = []  # The oldest comes first.
        self.waiting: deque[Stream] = deque()

    def add(self, generations: Iterable[Generation]) -> None:
        with self.lock:
            self.waiting += map(Stream, generations)

    def ended(self) -> list[Stream]:
        """Return the streams that have finished, failed or been cancelled."""
        with self.lock:
            return [s for s in (*self.running, *self.waiting) if s.generation.outcome or s.generation.cancelled]

    def remove(self, streams: list[Stream]) -> None:
        with self.lock:
            self.running = [stream for stream in self.running if stream not in streams]
            self.waiting = deque(stream for stream in self.waiting if stream not in streams)

    def choose_batch(self) -> list[Stream]:
        """Return the streams for the next step. One that is paused keeps its cache while there is room for it.

        When the cap is reached, the youngest stream is preempted. Prefilling its tokens again changes no logit.
        """
        with self.lock:
            for stream in self.running[:]:
                if stream.generation.client.is_behind:
                    self._pause(stream)
            while len(self.running) > 1 and self._claimed() > self._memory.limit:
                self.waiting.appendleft(self._preempted(self.running.pop()))
                for stream in self.running:
                    stream.begin_turn()
            if self.waiting:
                self._admit_waiting()
                self._fit_waiting()
            return self.running

    def has_room(self) -> bool:
        """Say whether the running streams may take another step without a new choice of the batch."""
        with self.lock:
            waiting = sum(self._claim(stream, 0) for stream in self.waiting if stream.sequence)
            return self._claimed() + waiting <= self._memory.limit

    def _admit_waiting(self) -> None:
        while newcomer := next(filter(self._make_place_for, self._next_in_line()), None):
            self.waiting.remove(newcomer)
            self.running.append(newcomer)
            newcomer.begin_turn()

    def _fit_waiting(self) -> None:
        """Preempt the waiting streams whose caches do not fit beside the batch."""
        if holding := [at for at, stream in enumerate(self.waiting) if stream.sequence]:
            spare = self._memory.limit - self._claimed()
            for at in holding:
                if (claim := self._claim(self.waiting[at], 0)) <= spare:
                    spare -= claim
                else:
                    self.waiting[at] = self._preempted(self.waiting[at])

    def _claim(self, stream: Stream, ahead: int) -> int:
        return self._memory.claim(min(len(stream.generation.tokens) + ahead, self._memory.longest), stream.sequence)

    def _claimed(self) -> int:
        return sum(self._claim(stream, SPECULATION_ROWS) for stream in self.running)

    def _pause(self, stream: Stream) -> None:
        self.running.remove(stream)
        self.waiting.append(stream)

    def _preempted(self, stream: Stream) -> Stream:
        """Return a stream for the same generation that holds no cache."""
        self._on_preemption()
        return Stream(stream.generation, stream.arrived)

    def _places(self) -> Counter[Client]:
        return Counter(stream.generation.client for stream in self.running)

    def _next_in_line(self) -> list[Stream]:
        """Return the streams to try next. The request with the fewest streams in the batch goes first."""
        if not (ready := [stream for stream in self.waiting if not stream.generation.client.is_behind]):
            return []
        places = self._places()
        line = sorted(ready, key=lambda stream: places[stream.generation.client])
        # A paused reply may have to wait for a long one to end. A reply that has not begun may then overtake it.
        is_stuck = line[0].generation.generated and any(stream.has_had_turn(0) for stream in self.running)
        return line[:1] + ([stream for stream in line if not stream.generation.generated][:1] if is_stuck else [])

    def _make_place_for(self, newcomer: Stream) -> bool:
        """Pause streams until the newcomer fits. Requests share the batch evenly, and take turns if it is too small."""
        while self.running:
            if self._claimed() + self._claim(newcomer, HEADROOM_TOKENS) > self._memory.limit:
                # Turns that grow with a stream's length keep the cost of all repeated prefills linear.
                share = 1.0 if newcomer.generation.generated else 1 / 16
            elif len(self.running) >= self._max_streams:
                share = 0.0
            else:
                break
            places = self._places()
            own = places[newcomer.generation.client]
            yielding = [
                stream
                for stream in reversed(self.running)
                if places[stream.generation.client] > own + (0 if stream.has_had_turn(share) else 1)
            ]
            if not yielding:
                return False
            self._pause(max(yielding, key=lambda stream: places[stream.generation.client]))
        return True
