"""Continuous batching: one thread puts every reply's next tokens, and a chunk of some prompts, into each pass."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from taut.errors import TautError
from taut.graph.executor import BATCH_ROWS
from taut.kernels.device import PAGE_SLOTS
from taut.lm.generate.drafts import Drafter
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.generation import Client, Generation
from taut.lm.generate.memory import Memory
from taut.lm.generate.prefix_cache import Offloading, PrefixCache, Work
from taut.lm.server.errors import ApiError, shutting_down
from taut.lm.server.metrics import Metrics
from taut.lm.server.settings import ServerSettings
from taut.lm.state import sequence as cache
from taut.lm.state.kvtc import CHUNK_TOKENS

_SHARED_PREFILL_ROWS = 64  # While replies are being written, each pass keeps them waiting.
_SPECULATION_ROWS = 16  # With more, arithmetic is the limit and guesses are not free.
_MOST_SPECULATING = 4
_TURN_TOKENS = 512  # After writing so many, a reply lets one of another request that waits have its place.
_log = logging.getLogger("taut")


@dataclass(eq=False)
class _Stream:
    generation: Generation
    arrived: float = field(default_factory=time.monotonic)
    sequence: cache.Sequence | None = None
    restoring: Work | None = None
    drafter: Drafter | None = None
    has_started: bool = False
    turn_start: int = 0  # How many tokens it had when its turn in the batch began.

    def begin_turn(self) -> None:
        self.turn_start = len(self.generation.tokens)

    def has_had_turn(self, share: float) -> bool:
        """Where it may have to be read again, a turn also lasts for a share of its length."""
        return len(self.generation.tokens) - self.turn_start >= max(_TURN_TOKENS, share * self.turn_start)

    @property
    def unread(self) -> int:
        return len(self.generation.tokens) - (len(self.sequence.tokens) if self.sequence else 0)


def _beside(long: list[_Stream]) -> list[_Stream]:
    """Of the other requests with long prompts, the one with the least to read need not wait for the first."""
    unread: Counter[Client] = Counter()
    for stream in long:
        unread[stream.generation.client] += stream.unread
    for stream in sorted(long, key=lambda stream: unread[stream.generation.client]):
        first, own = long[0].generation, stream.generation
        shared = max(len(own.prompt) // 2, len(first.tokens) - long[0].unread + 1)
        will_share = first.prompt[:shared] == own.prompt[:shared]  # It will start from the pages of the first.
        if own.client is not first.client and not will_share:
            return [stream]
    return []


class Scheduler:
    def __init__(
        self, engine: Engine, draft: Engine | None, offloading: Offloading | None, settings: ServerSettings
    ) -> None:
        self._engine, self._draft, self._settings = engine, draft, settings
        self._prefixes, self.metrics = PrefixCache(engine, offloading), Metrics()
        self.memory = Memory(engine, draft, self._prefixes, settings.cache_bytes, settings.idle_limit)
        self._changed = threading.Condition()
        self._waiting: deque[_Stream] = deque()
        self._running: list[_Stream] = []  # The oldest first.
        self._deadline: float | None = None
        self._thread = threading.Thread(target=self._serve, name="taut scheduler", daemon=True)
        self.metrics.cache_limit.set(self.memory.limit)
        self.metrics.waiting.set_function(lambda: len(self._waiting))
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return self._deadline is None and self._thread.is_alive()

    def submit(self, generations: Sequence[Generation]) -> None:
        """All of them or none."""
        with self._changed:
            if not self.is_open:
                raise shutting_down()
            held = sum(not (s.generation.cancelled or s.generation.finished) for s in (*self._running, *self._waiting))
            room = self._settings.max_streams + self._settings.max_queue
            # A few requests with many choices must not fill the queue for everyone.
            if held + len(generations) > (room * 3 // 4 if held and len(generations) > 1 else room):
                raise ApiError(
                    f"The server is full, with {held} replies under way or waiting. Try again soon.",
                    status=429,
                    code="queue_full",
                )
            self._waiting += map(_Stream, generations)
            self._changed.notify()

    def wake(self) -> None:
        """For when a client has caught up or left."""
        with self._changed:
            self._changed.notify()

    @property
    def deadline(self) -> float | None:
        return self._deadline

    def drain(self, seconds: float) -> None:
        """Takes no more requests, and fails those that are not done by then."""
        with self._changed:
            self._deadline = min(self._deadline or np.inf, time.monotonic() + seconds)
            self._changed.notify()

    def close(self) -> None:
        self.drain(0)
        self._thread.join()

    def _serve(self) -> None:
        try:
            while self._wait_for_work():
                try:
                    self._step()
                except BaseException as problem:  # The replies in this pass are lost, and the server goes on.
                    self._fail_all(self._failure(problem))
                self._retire()
        finally:
            self.drain(0)
            for stream in (*self._running, *self._waiting):
                stream.generation.fail(shutting_down())
        self._retire()
        self.memory.close()

    def _fail_all(self, error: ApiError) -> None:
        self._prefixes.idle.clear()
        for stream in self._running:
            stream.generation.fail(error)
            stream.sequence = None

    def _wait_for_work(self) -> bool:
        with self._changed:
            is_paused = all(s.generation.client.is_behind and not s.generation.cancelled for s in self._waiting)
            if not self._running and is_paused and not self._deadline:
                self._changed.wait(self.memory.seconds_to_wait())
            elif not self._running and is_paused and self._waiting and self._deadline:
                self._changed.wait(self._deadline - time.monotonic())
            return self._deadline is None or (
                bool(self._running or self._waiting) and time.monotonic() < self._deadline
            )

    def _failure(self, problem: BaseException) -> ApiError:
        if isinstance(problem, ApiError):
            return problem.with_traceback(None)  # Which would hold on to pages.
        if isinstance(problem, MemoryError):
            return ApiError("The server ran out of memory. Its --cache-memory should be lowered.", status=503)
        _log.error("A reply failed: %s", str(problem), exc_info=not isinstance(problem, TautError))
        return ApiError(
            str(problem) if isinstance(problem, TautError) else "The server failed; its log says why.", status=500
        )

    def _retire(self) -> None:
        with self._changed:
            ended = [s for s in (*self._running, *self._waiting) if s.generation.finished or s.generation.cancelled]
            if ended:
                self._running = [stream for stream in self._running if stream not in ended]
                self._waiting = deque(stream for stream in self._waiting if stream not in ended)
        for stream in ended:
            self.metrics.replies.labels(stream.generation.outcome or "cancelled").inc()
            if stream.sequence and stream.has_started and not stream.restoring:
                self._prefixes.keep(stream.sequence)
            stream.sequence = stream.drafter = stream.restoring = None
        self.metrics.running.set(len(self._running))
        self.metrics.idle.set(len(self._prefixes.idle))
        self.metrics.cache_bytes.set(self.memory.used)
        self.metrics.parked_bytes.set(self._prefixes.offloading.store.nbytes if self._prefixes.offloading else 0)

    def _step(self) -> None:
        self.memory.tend()
        self._retire()
        self._admit()
        start = time.perf_counter()
        for stream in self._running:
            if stream.sequence and stream.has_started and not stream.restoring:
                stream.sequence.expect(len(stream.generation.tokens))
        writing = [
            stream for stream in self._running if stream.has_started and stream.unread == 1 and not stream.restoring
        ]
        reading = self._chunks([stream for stream in self._running if stream not in writing], bool(writing))
        most = _SPECULATION_ROWS // len(writing) - 1 if 0 < len(writing) <= _MOST_SPECULATING and not reading else 0
        feeds = {stream: self._next_token(stream, most) for stream in writing} | reading
        if not feeds:
            return
        self.memory.make_room(lambda: sum(feed.sequence.growth_bytes(len(feed.tokens)) for feed in feeds.values()))
        logits, row = self._engine.forward(*feeds.values()), 0
        for stream, feed in feeds.items():
            try:
                self._deliver(stream, feed, logits[row : (row := row + feed.wanted)])
            except BaseException as problem:  # A panic in a Rust library is no Exception.
                stream.generation.fail(self._failure(problem))
        self.metrics.step.observe(time.perf_counter() - start)

    def _claim(self, stream: _Stream, ahead: int) -> int:
        return self.memory.claim(min(len(stream.generation.tokens) + ahead, self.memory.longest), stream.sequence)

    def _admit(self) -> None:
        """Choose the batch. A reply that is set aside keeps its pages while there is room for them.

        When the cap is reached, the youngest reply gives up its pages. Reading its tokens again changes no logit.
        """
        with self._changed:
            for stream in [stream for stream in self._running if stream.generation.client.is_behind]:
                self._set_aside(stream)
            while self._claimed() > self.memory.limit and len(self._running) > 1:
                self._waiting.appendleft(self._without_pages(self._running.pop()))
                for stream in self._running:
                    stream.begin_turn()
            while newcomer := next(filter(self._make_place_for, self._next_in_line()), None):
                self._waiting.remove(newcomer)
                self._running.append(newcomer)
                newcomer.begin_turn()
            if holding := [at for at, stream in enumerate(self._waiting) if stream.sequence]:
                spare = self.memory.limit - self._claimed()
                for at in holding:
                    if (claim := self._claim(self._waiting[at], 0)) <= spare:
                        spare -= claim
                    else:
                        self._waiting[at] = self._without_pages(self._waiting[at])
        self.metrics.running.set(len(self._running))

    def _claimed(self) -> int:
        return sum(self._claim(stream, _SPECULATION_ROWS) for stream in self._running)

    def _set_aside(self, stream: _Stream) -> None:
        self._running.remove(stream)
        self._waiting.append(stream)

    def _without_pages(self, stream: _Stream) -> _Stream:
        self.metrics.preemptions.inc()
        return _Stream(stream.generation, stream.arrived)

    def _places(self) -> Counter[Client]:
        return Counter(stream.generation.client for stream in self._running)

    def _next_in_line(self) -> list[_Stream]:
        """The first reply of the requests that have the fewest in the batch, and one that may pass it."""
        places, ready = self._places(), (s for s in self._waiting if not s.generation.client.is_behind)
        line = sorted(ready, key=lambda stream: places[stream.generation.client])
        # A reply that waits for a long one to end must not keep those that have not begun waiting too.
        is_stuck = line and line[0].generation.generated and any(s.has_had_turn(0) for s in self._running)
        return line[:1] + ([s for s in line if not s.generation.generated][:1] if is_stuck else [])

    def _make_place_for(self, newcomer: _Stream) -> bool:
        """Requests share the batch evenly, and take turns where there is not a place for each."""
        while self._running:
            if self._claimed() + self._claim(newcomer, PAGE_SLOTS) > self.memory.limit:
                share = 1.0 if newcomer.generation.generated else 1 / 16  # Which keeps all rereading linear.
            elif len(self._running) >= self._settings.max_streams:
                share = 0.0
            else:
                break
            places = self._places()
            yielding = [
                stream
                for stream in reversed(self._running)
                if places[stream.generation.client] - places[newcomer.generation.client]
                > (not stream.has_had_turn(share))
            ]
            if not yielding:
                return False
            self._set_aside(max(yielding, key=lambda stream: places[stream.generation.client]))
        return True

    def _begin(self, stream: _Stream) -> cache.Sequence:
        generation = stream.generation
        busy = [other.sequence for other in self._running if other.sequence and other.has_started]
        stream.sequence, stream.restoring = self._prefixes.begin([] if generation.unscored else generation.prompt, busy)
        stream.sequence.prompt_length = len(generation.prompt)
        return stream.sequence

    def _chunks(self, reading: list[_Stream], is_shared: bool) -> dict[_Stream, Feed]:
        """Long prompts are read one at a time, so that the next may share its pages. Others go beside them."""
        is_fresh = [stream for stream in reading if stream.sequence is None]
        for stream in is_fresh:
            self._begin(stream)
        short = [stream for stream in reading if stream.unread <= BATCH_ROWS]
        all_long = [stream for stream in reading if stream.unread > BATCH_ROWS]
        long = all_long[:1]
        short += _beside(all_long)
        room, feeds = _SHARED_PREFILL_ROWS if is_shared else BATCH_ROWS, {}
        spare = room // 2 * len(long)
        for stream in short + long:
            if (rows := room if stream in long else room - spare) <= 0 or not stream.sequence:
                continue
            if not stream.has_started and stream not in is_fresh:
                self._begin(stream)  # More may be cached by now.
            if not self._is_ready(stream):
                continue
            sequence, generation = stream.sequence, stream.generation
            tokens = generation.tokens[len(sequence.tokens) :][:rows]
            feeds[stream] = Feed(
                sequence, tokens, len(tokens) if generation.unscored else int(len(tokens) == stream.unread)
            )
            room -= len(tokens)
        return feeds

    def _is_ready(self, stream: _Stream) -> bool:
        """Starts it, and restores one chunk of what was parked. It is ready once none is left."""
        if stream.has_started and not stream.restoring:
            return True
        stream.has_started = True
        if stream.restoring:
            self.memory.make_room(lambda: self.memory.claim(2 * CHUNK_TOKENS))
            if not next(stream.restoring, True):
                return False
            stream.restoring = None
        if stream.sequence and not stream.generation.generated:
            stream.generation.cached_tokens = len(stream.sequence.tokens)
        return True

    def _next_token(self, stream: _Stream, most_guesses: int) -> Feed:
        generation, sequence, engine = stream.generation, stream.sequence, self._engine
        assert sequence
        length = len(generation.tokens)
        limits = [most_guesses, generation.max_tokens - generation.generated - 1, sequence.draft_limit()]
        guesses = []
        if min(limits) > 0:
            stream.drafter = stream.drafter or Drafter(engine.plan.vocabulary, self._settings.lookup, self._draft)
            if draft := self._draft:
                self.memory.make_room(lambda: draft.bytes_for(min(length, BATCH_ROWS) + PAGE_SLOTS))
            guesses = stream.drafter.guess(generation.tokens, min(limits))
        if guesses:
            sequence.snapshot()
        return Feed(sequence, [generation.tokens[-1], *guesses], 1 + len(guesses))

    def _deliver(self, stream: _Stream, feed: Feed, logits: np.ndarray) -> None:
        generation, sequence = stream.generation, feed.sequence
        before, guessed = generation.generated, max(0, -stream.unread)
        for position, row in enumerate(logits, len(sequence.tokens) - len(logits)):
            if generation.finished or generation.tokens[position] != sequence.tokens[position]:
                break
            generation.take(row, position)
        added = generation.generated - before
        if guessed:
            sequence.rewind(len(generation.tokens) - 1)
            self.metrics.guessed_tokens.inc(guessed)
            self.metrics.accepted_tokens.inc(max(0, added - 1))
        self.metrics.generated_tokens.inc(added)
        if not before and (added or generation.finished):
            self.metrics.first_token.observe(time.monotonic() - stream.arrived)
            self.metrics.prompt_tokens.inc(len(generation.prompt))
            self.metrics.cached_tokens.inc(generation.cached_tokens)
