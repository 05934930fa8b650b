"""Share one scheduler among the threads that wait for replies, so that `Model` needs no thread of its own.

A thread that waits runs the next step for everyone, unless another is running it. If a step is cut short, as by Ctrl-C
or a fork, the scheduler is thrown away. Each caller then replays its reply so far, and submits it to a new scheduler.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice

from taut.lm.generate.generation import Client, Event, Generation
from taut.lm.generate.scheduler import Scheduler
from taut.lm.state.sequence import UNLIMITED
from taut.lm.text.reply import FinishReason
from taut.system.process import call_in_forked_children

NewGeneration = Callable[[Client], Generation]
BATCH_REPLIES = 32  # One call has at most this many replies in progress, which bounds its KV cache.
_STREAM_READ_AHEAD = 2  # A stream rides along in other callers' steps until it has this many unread pieces.


class _Inbox(Client):
    def __init__(self, read_ahead: int) -> None:
        self.events: deque[Event] = deque()
        self._read_ahead = read_ahead

    @property
    def is_behind(self) -> bool:
        return len(self.events) >= self._read_ahead


class _Order:
    """An order is one reply that a caller has asked for. It outlives a scheduler that is thrown away."""

    def __init__(self, new_generation: NewGeneration, read_ahead: int) -> None:
        self._new_generation, self._read_ahead = new_generation, read_ahead
        self._generation: Generation | None = None
        self._taken = 0
        self.events: deque[Event] = deque()
        self.epoch = -1  # This numbers the scheduler that has the generation.

    def has_event(self) -> bool:
        return bool(self.events)

    def is_complete(self) -> bool:
        return bool(self.events and (self.events[-1].finish or self.events[-1].error))

    def take_event(self) -> Event:
        self._taken += 1
        event = self.events.popleft()
        if event.error:
            raise event.error
        return event

    def start(self) -> Generation:
        """Return a new generation, which has caught up with any earlier one."""
        inbox = _Inbox(self._read_ahead)
        generation = self._new_generation(inbox)
        generation.send = inbox.events.append
        if not generation.max_tokens:
            generation.finish("length")
        elif self._generation:
            generation.replay(self._generation.tokens[len(generation.prompt) :])
        for _ in range(self._taken):
            inbox.events.popleft()
        self._generation, self.events = generation, inbox.events
        return generation

    def cancel(self) -> None:
        if self._generation:
            self._generation.cancelled = True


class SharedScheduler:
    """Any thread may ask this for replies. Nothing is computed unless some thread is waiting."""

    def __init__(self, new_scheduler: Callable[[], Scheduler]) -> None:
        self._new_scheduler, self._epoch = new_scheduler, 0
        self._start_afresh()
        _instances.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # A finalizer may close a reply in a thread that holds it.
        self._changed = threading.Condition(self._lock)
        self._replace_scheduler()

    def _replace_scheduler(self) -> None:
        self._scheduler = self._new_scheduler()
        self._epoch += 1
        self._turn: object | None = None  # This is set while a thread runs the scheduler.

    def stream(self, new_generation: NewGeneration) -> Generator[str, None, FinishReason]:
        """Yield the pieces of a reply as they are asked for, and return why it ended."""
        orders = [order := _Order(new_generation, _STREAM_READ_AHEAD)]
        try:
            while True:
                self._run_until(order.has_event, orders)
                event = order.take_event()
                if event.parts.content:
                    yield event.parts.content
                if event.finish:
                    return event.finish
        finally:
            self._cancel(orders)

    def complete(self, new_generations: Iterable[NewGeneration]) -> Generator[Event, None, None]:
        """Generate replies in one batch, and yield each as a single event, in order."""
        unstarted = (_Order(new_generation, UNLIMITED) for new_generation in new_generations)
        unread: deque[_Order] = deque()
        active: list[_Order] = []

        def has_progress() -> bool:
            return any(map(_Order.is_complete, active))

        try:
            while True:
                active = [order for order in active if not order.is_complete()]
                while unread and unread[0] not in active:
                    order = unread.popleft()
                    yield Event.joined([order.take_event() for _ in range(len(order.events))])
                added = [*islice(unstarted, BATCH_REPLIES - len(active))]
                active += added
                unread += added
                if not active:
                    return
                self._run_until(has_progress, active)
        finally:
            self._cancel(active)

    def _run_until(self, is_ready: Callable[[], bool], orders: list[_Order]) -> None:
        while not is_ready():
            with self._lock:
                for order in orders:
                    if order.epoch != self._epoch and not order.is_complete():
                        self._submit(order)
                if is_ready():
                    return
                if self._turn:
                    self._changed.wait()
                    continue
            self._take_turn(steps=True)

    def _submit(self, order: _Order) -> None:
        generation, order.epoch = order.start(), self._epoch
        if not generation.outcome:
            self._scheduler.streams.add([generation])

    def _cancel(self, orders: list[_Order]) -> None:
        """End these orders. This never waits for another thread's turn, since a finalizer may call it."""
        for order in orders:
            order.cancel()
        self._take_turn(steps=False)

    def _take_turn(self, *, steps: bool) -> None:
        """Run a step if asked to, and retire what has ended. If another thread has the turn, it does that instead."""
        turn = object()
        try:
            with self._lock:
                if self._turn:
                    return
                self._turn = turn
            if steps:
                self._scheduler.step()
            while True:
                with self._lock:
                    if not self._scheduler.streams.ended():
                        self._turn = None
                        self._changed.notify_all()
                        return
                self._scheduler.retire()
        except BaseException:
            with self._lock:
                if self._turn is turn:
                    self._replace_scheduler()
                self._changed.notify_all()
            raise


_instances: "weakref.WeakSet[SharedScheduler]" = weakref.WeakSet()


def _start_afresh_after_fork() -> None:
    """Forget the locks and the replies of the threads that did not come along."""
    for instance in _instances:
        instance._start_afresh()


call_in_forked_children(_start_afresh_after_fork)
