"""Run the scheduler in the server's background thread, refuse requests when its queue is full, and shut it down."""

import math
import threading
import time
from collections.abc import Sequence

from taut.lm.generate.drafts import Speculation
from taut.lm.generate.engine import Engine
from taut.lm.generate.generation import Generation
from taut.lm.generate.memory import CappedMemory
from taut.lm.generate.scheduler import Scheduler
from taut.lm.server.errors import ApiError, as_api_error, shutting_down
from taut.lm.server.metrics import Metrics, Usage
from taut.lm.server.settings import ServerSettings
from taut.lm.server.turns import Turns


class Worker:
    """Any thread may call the public methods."""

    def __init__(
        self,
        engine: Engine,
        memory: CappedMemory,
        speculation: Speculation,
        settings: ServerSettings,
        metrics: Metrics,
        turns: Turns,
    ) -> None:
        self._memory, self._capacity = memory, settings.max_streams + settings.max_queue
        self.metrics, self._turns = metrics, turns
        self.scheduler = Scheduler(
            engine,
            memory,
            speculation,
            max_streams=settings.max_streams,
            observer=self.metrics,
            isolated=BaseException,  # A panic in a Rust library is not an Exception.
            may_slice=True,
        )
        streams = self._streams = self.scheduler.streams
        self._changed = threading.Condition(streams.lock)
        self.deadline: float | None = None  # Once the server shuts down, replies have until this time.
        self.peak_cache_bytes = 0  # Pages that were used once may still be resident.
        self._usage = Usage(streams, memory.limit)
        metrics.usages.add(self._usage)
        self._thread = threading.Thread(target=self._serve, name="taut scheduler", daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return self.deadline is None and self._thread.is_alive()

    def submit(self, generations: Sequence[Generation]) -> None:
        """Queue all of a request's generations, or refuse them all."""
        with self._changed:
            if not self.is_open:
                raise shutting_down()
            streams = self._streams
            held = len(streams.running) + len(streams.waiting) - len(streams.ended())
            # A few requests with many choices must not fill the queue for everyone.
            room = self._capacity * 3 // 4 if held and len(generations) > 1 else self._capacity
            if held + len(generations) > room:
                message = f"The server is full, with {held} replies under way or waiting. Try again soon."
                raise ApiError(message, status=429, code="queue_full")
            streams.add(generations)
            self._changed.notify()

    def wake(self) -> None:
        """Tell the thread that a client has caught up or left."""
        with self._changed:
            self._changed.notify()

    def drain(self, seconds: float) -> None:
        """Take no more requests, and fail those that are not done in this time."""
        with self._changed:
            self.deadline = min(self.deadline or math.inf, time.monotonic() + seconds)
            self._changed.notify()

    def close(self) -> None:
        self.drain(0)
        self._thread.join()
        self.metrics.usages.discard(self._usage)

    def _serve(self) -> None:
        try:
            while self._wait_for_work():
                try:
                    with self._turns.taken(self):
                        self._step()
                except BaseException as problem:  # The replies in this batch are lost, and the server goes on.
                    self._fail_batch(as_api_error(problem))
                self._retire()
        finally:
            self._turns.leave(self)
            self.drain(0)
            for stream in (*self._streams.running, *self._streams.waiting):
                stream.generation.fail(shutting_down())
        self._retire()
        self._memory.close()

    def _wait_for_work(self) -> bool:
        """Sleep while there is nothing to do. Return False when it is time to stop."""
        streams = self._streams
        with self._changed:
            generations = (stream.generation for stream in streams.waiting)
            if not streams.running and all(g.client.is_behind and not g.cancelled for g in generations):
                self._turns.leave(self)
                if self.deadline is None:
                    self._changed.wait(self._memory.seconds_to_expiry())
                elif streams.waiting:
                    self._changed.wait(self.deadline - time.monotonic())
            if self.deadline is None:
                return True
            return bool(streams.running or streams.waiting) and time.monotonic() < self.deadline

    def _step(self) -> None:
        self._memory.expire()
        self.scheduler.retire()
        start = time.perf_counter()
        if self.scheduler.step():
            self.metrics.step.observe(time.perf_counter() - start)
            self.peak_cache_bytes = max(self.peak_cache_bytes, self._memory.used)

    def _fail_batch(self, error: ApiError) -> None:
        self._memory.prefixes.idle.clear()
        for stream in self._streams.running:
            stream.generation.fail(error)
            stream.sequence = None

    def _retire(self) -> None:
        self.scheduler.retire()
        prefixes = self._memory.prefixes
        self._usage.idle_conversations, self._usage.cache_bytes = len(prefixes.idle), self._memory.used
        self._usage.offloaded_bytes = prefixes.offloading.store.nbytes if prefixes.offloading else 0
