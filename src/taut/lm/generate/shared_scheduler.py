"""Share one scheduler among the threads that wait for replies, so that `Model` needs no thread of its own.

A thread that waits runs the steps for everyone, unless another is running them. If a step is cut short, as by Ctrl-C or
a fork, the scheduler is thrown away. Each caller then replays its reply so far, and submits it to a new scheduler.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import count, islice

from taut.lm.generate.generation import Client, Event, Generation
from taut.lm.generate.scheduler import Scheduler
from taut.lm.text.reply import FinishReason, Thought
from taut.system.process import call_in_forked_children

NewGeneration = Callable[[Client], Generation]
BATCH_REPLIES = 32  # One call has at most this many replies in progress, which bounds its KV cache.
_STREAM_READ_AHEAD = 2  # Other callers' steps advance a stream until it has this many unread pieces.
_LONGEST_SLEEP_SECONDS = 1  # A signal handler that generates could make a thread miss its wake-up.
_epochs = count()  # Each scheduler gets its own number.


class _Inbox(Client):
    def __init__(self, wants_pieces: bool) -> None:
        self.events: deque[Event] = deque()
        self.wants_pieces = wants_pieces

    @property
    def is_behind(self) -> bool:
        return self.wants_pieces and len(self.events) >= _STREAM_READ_AHEAD


class _Order:
    """An order is one reply that a caller has asked for. It outlives a scheduler that is thrown away."""

    def __init__(self, new_generation: NewGeneration, *, wants_pieces: bool) -> None:
        self._new_generation, self._wants_pieces = new_generation, wants_pieces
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
            raise event.error.with_traceback(None)  # The step's frames would keep the whole batch's cache.
        return event

    def start(self) -> Generation:
        """Return a new generation, which has caught up with any earlier one."""
        self.cancel()
        inbox = _Inbox(self._wants_pieces)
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


class _Turn:
    """A turn is one thread's right to run the scheduler."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.nested: SharedScheduler | None = None  # This serves calls that interrupt a step, as from a signal handler.


class SharedScheduler:
    """Any thread may ask this for replies. Nothing is computed unless some thread is waiting."""

    def __init__(self, new_scheduler: Callable[[], Scheduler]) -> None:
        self._new_scheduler = new_scheduler
        self._start_afresh()
        _instances.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # A finalizer may close a reply in a thread that holds it.
        self._changed = threading.Condition(self._lock)
        self._sleepers = 0
        self._replace_scheduler()

    def _replace_scheduler(self) -> None:
        self._scheduler = self._new_scheduler()
        self._epoch = next(_epochs)
        self._has_cancelled = False  # Whoever has the turn must retire these replies before giving it up.
        self._turn: _Turn | None = None  # This is set while a thread runs the scheduler.

    def stream(
        self, new_generation: NewGeneration, is_stopped: Callable[[], bool] = lambda: False, *, thoughts: bool = False
    ) -> Generator[str, None, FinishReason]:
        """Yield the pieces of a reply as they are asked for, and return why it ended.

        `is_stopped` can end it between two steps, which keeps its KV cache, as an exception would not. With `thoughts`,
        the reasoning that its parser sets apart is yielded too.
        """
        order = _Order(new_generation, wants_pieces=True)
        orders = [order]
        try:
            while True:
                self._run_until(lambda: order.has_event() or is_stopped(), orders)
                if not order.has_event():
                    return "stop"
                event = order.take_event()
                if thoughts and event.parts.reasoning:
                    yield Thought(event.parts.reasoning)
                if event.parts.content:
                    yield event.parts.content
                if event.finish:
                    return event.finish
        finally:
            self._cancel(orders)

    def complete(self, new_generations: Iterable[NewGeneration]) -> Generator[Event, None, None]:
        """Generate replies in one batch, and yield each as a single event, in order."""
        unstarted = (_Order(new_generation, wants_pieces=False) for new_generation in new_generations)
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
        turn = self._turn
        if turn and turn.thread == threading.get_ident():  # It would wait for itself.
            turn.nested = turn.nested or SharedScheduler(self._new_scheduler)
            turn.nested._run_until(is_ready, orders)
        while not is_ready():
            with self._lock:
                epoch = self._epoch
                for order in orders:
                    if order.epoch != epoch and not order.is_complete():
                        self._submit(order)
                if self._turn:
                    self._sleep_unless(is_ready)
                    continue
            self._take_turn(is_ready, epoch)

    def _sleep_unless(self, is_ready: Callable[[], bool]) -> None:
        self._sleepers += 1
        try:
            if not is_ready():
                self._changed.wait(_LONGEST_SLEEP_SECONDS)
        finally:
            self._sleepers -= 1

    def _submit(self, order: _Order) -> None:
        generation, order.epoch = order.start(), self._epoch
        if not generation.outcome:
            self._scheduler.streams.add([generation])

    def _cancel(self, orders: list[_Order]) -> None:
        """End these orders. This never waits for another thread's turn, since a finalizer may call it."""
        for order in orders:
            order.cancel()
        self._has_cancelled = True
        self._take_turn(lambda: True)

    def _take_turn(self, is_ready: Callable[[], bool], epoch: int | None = None) -> None:
        """Run steps until ready, and retire what has ended. Do nothing if another thread has the turn.

        `epoch` numbers the scheduler that has the caller's orders. Steps of another would never make it ready.
        """
        turn = _Turn()
        try:
            with self._lock:
                if self._turn or epoch not in (self._epoch, None):
                    return
                self._turn, scheduler = turn, self._scheduler
            while not is_ready():
                scheduler.step()
                scheduler.retire()
                if self._sleepers:
                    with self._lock:
                        self._changed.notify_all()
            while True:
                with self._lock:
                    if not self._has_cancelled:
                        self._turn = None
                        if self._sleepers:
                            self._changed.notify_all()
                        return
                    self._has_cancelled = False
                scheduler.retire()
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
