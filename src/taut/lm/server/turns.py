"""Share the cores among the models that generate at once."""

import contextlib
import threading
import time
from collections.abc import Iterator


class Turns:
    """One step runs at a time, on all threads, and the next belongs to the model that has had the least time.

    Alternating steps would make a small model as slow as the largest one beside it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._seconds: dict[object, float] = {}  # Only models that have work are listed.
        self._is_taken = False

    @contextlib.contextmanager
    def taken(self, model: object) -> Iterator[None]:
        """Wait for the model's turn. The others then wait for its next one, until it calls `leave`."""
        seconds = self._seconds
        with self._changed:
            seconds.setdefault(model, min(seconds.values(), default=0.0))
            self._changed.wait_for(lambda: not self._is_taken and seconds[model] == min(seconds.values()))
            self._is_taken = True
        start = time.perf_counter()
        try:
            yield
        finally:
            with self._changed:
                seconds[model] += time.perf_counter() - start
                self._is_taken = False
                self._changed.notify_all()

    def leave(self, model: object) -> None:
        with self._changed:
            self._seconds.pop(model, None)
            self._changed.notify_all()
