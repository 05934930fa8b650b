"""Bound the memory and the threads that requests use outside the scheduler. All of this runs on the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from taut.lm.server.errors import ApiError
from taut.lm.server.settings import MOST_HELD_BYTES, PATIENCE_SECONDS

_Result = TypeVar("_Result")


class Lane:
    """A lane has threads for one kind of work, so that slow work never makes quick work wait."""

    def __init__(self, threads: int, most_waiting: int) -> None:
        self._pool, self._free = ThreadPoolExecutor(threads, "taut request"), asyncio.Semaphore(threads)
        self._room = threads + most_waiting

    async def run(self, work: Callable[[], _Result]) -> _Result:
        if not self._room:
            raise ApiError("The server has too many requests to read. Try again soon.", status=429, code="queue_full")
        self._room -= 1
        try:
            async with self._free:  # Work that waits here, and not in the pool, is freed when it is cancelled.
                return await asyncio.get_running_loop().run_in_executor(self._pool, work)
        finally:
            self._room += 1


class Reservation:
    """A reservation counts the bytes that one request holds, and can end that request."""

    def __init__(self, limits: "Limits", timeout: asyncio.Timeout) -> None:
        self._limits, self._timeout = limits, timeout
        self.nbytes = 0
        self.error: ApiError | None = None

    def add(self, nbytes: int) -> None:
        if not self.error:
            self.nbytes += nbytes
            self._limits.account(nbytes)

    def end(self, error: ApiError) -> None:
        """Interrupt the request with this error, wherever it waits."""
        if not self.error:
            self.release()
            self.error = error
            self._timeout.reschedule(0)

    def release(self) -> None:
        self.add(-self.nbytes)

    @contextlib.contextmanager
    def waiting_for_client(self) -> Iterator[None]:
        message = f"The client has neither sent nor read anything for {PATIENCE_SECONDS} seconds. Try again."
        timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, lambda: self.end(ApiError(message, status=408)))
        try:
            yield
        finally:
            timer.cancel()


class Limits:
    def __init__(self, most_waiting: int) -> None:
        self._reservations: set[Reservation] = set()
        self.held_bytes = 0
        self._by_size = {65_536: Lane(4, most_waiting), 1_000_000: Lane(1, most_waiting)}
        self._largest = Lane(1, most_waiting)
        self.new_grammars = Lane(2, most_waiting)
        self.compressing = Lane(2, most_waiting)

    def lane_for(self, nbytes: int) -> Lane:
        return next((lane for most, lane in self._by_size.items() if nbytes <= most), self._largest)

    def account(self, nbytes: int) -> None:
        """Count these bytes. Past the limit, end the request that holds the most."""
        self.held_bytes += nbytes
        if nbytes > 0 and self.held_bytes > MOST_HELD_BYTES:
            message = (
                f"The server holds its limit of {MOST_HELD_BYTES:,} bytes for its clients, and this request held the "
                "most. Try again soon, stream the reply, or ask for less."
            )
            largest = max(self._reservations, key=lambda reservation: reservation.nbytes)
            largest.end(ApiError(message, status=429, code="memory_full"))

    @contextlib.asynccontextmanager
    async def reserve(self) -> AsyncIterator[Reservation]:
        try:
            async with asyncio.timeout(None) as timeout:
                reservation = Reservation(self, timeout)
                self._reservations.add(reservation)
                try:
                    yield reservation
                finally:
                    reservation.release()
                    self._reservations.remove(reservation)
        except TimeoutError as problem:
            raise reservation.error or problem from None
