"""Load models when requests need them, and unload them when they are idle or their memory is needed."""

import asyncio
import contextlib
import gc
import math
import threading
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from functools import partial

from taut.errors import TautError
from taut.lm.generate.opening import Fallback
from taut.lm.server.catalog import Catalog, Listing
from taut.lm.server.errors import ApiError, as_api_error, shutting_down
from taut.lm.server.metrics import Metrics
from taut.lm.server.service import Service
from taut.lm.server.settings import ServerSettings
from taut.lm.server.turns import Turns
from taut.system.heap import trim_heap

_RESCAN_SECONDS = 2  # While a stored model is loaded, the store is checked for its removal this often.


@dataclass(frozen=True)
class Budget:
    """This says how much memory all models may take together, and how long an idle one stays."""

    memory: float = math.inf
    cache: int = 0  # One model's KV cache may take this much, if its weights leave the room.
    keep_alive: float = math.inf

    def cache_for(self, listing: Listing) -> int:
        return int(min(self.cache, self.memory - listing.loaded_bytes))


@dataclass(eq=False)
class Resident:
    """A resident is a model that takes memory. It has no service while it is being loaded or unloaded."""

    listing: Listing
    cache_limit: int
    keep_alive: float
    service: Service | None = None
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)

    @property
    def is_idle(self) -> bool:
        return bool(self.service) and not self.users

    @property
    def held_bytes(self) -> int:
        return self.listing.loaded_bytes + (self.service.worker.peak_cache_bytes if self.service else 0)

    @property
    def claimed_bytes(self) -> int:
        """A model in use claims its whole KV cache, so that no reply can run out of memory halfway."""
        return self.held_bytes if self.is_idle else self.listing.loaded_bytes + self.cache_limit

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (time.monotonic() - self.last_used if self.is_idle else 0)


@dataclass(eq=False)
class _Lease:
    listing: Listing
    keep_alive: float | None
    on_answer: Callable[[], object]
    resident: Resident | None = None
    error: ApiError | None = None

    def service(self) -> Service:
        if self.error:
            raise ApiError(str(self.error), self.error.param, status=self.error.status, code=self.error.code)
        assert self.resident and self.resident.service
        return self.resident.service


class Pool:
    """A pool lends models to requests, in the order of asking. Any thread may call its public methods.

    Its own thread does all loading and unloading, one model at a time.
    """

    def __init__(
        self, catalog: Catalog, settings: ServerSettings, fallback: Fallback, budget: Budget, metrics: Metrics
    ) -> None:
        self.catalog, self.settings, self.budget, self.metrics = catalog, settings, budget, metrics
        self.log: Callable[[str], object] = lambda line: None
        self.deadline: float | None = None  # Once the server shuts down, replies have until this time.
        self._fallback, self._turns = fallback, Turns()
        self._changed = threading.Condition()
        self._residents: dict[Listing, Resident] = {}
        self._waiting: list[_Lease] = []
        metrics.memory_bytes.set_function(lambda: sum(resident.claimed_bytes for resident in self.loaded()))
        self._thread = threading.Thread(target=self._keep, name="taut loader", daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return self.deadline is None and self._thread.is_alive() and all(own.worker.is_open for own in self._services())

    def loaded(self) -> list[Resident]:
        """Return a copy of each loaded model's present state."""
        with self._changed:
            return [replace(resident) for resident in self._residents.values() if resident.service]

    def _services(self) -> list[Service]:
        return [resident.service for resident in self.loaded() if resident.service]

    def adopt(self, listing: Listing, service: Service) -> None:
        """Take over a model that is loaded already."""
        with self._changed:
            self._residents[listing] = Resident(listing, self.budget.cache, self.budget.keep_alive, service)
            self.metrics.loads.inc()
            self._changed.notify()

    def preload(self, listing: Listing) -> None:
        """Load a model now, or raise the error that a request for it would get."""
        answered = threading.Event()
        lease = self._ask(listing, None, answered.set)
        try:
            answered.wait()
            lease.service()
        finally:
            self._give_back(lease)

    @contextlib.asynccontextmanager
    async def borrow(self, listing: Listing, keep_alive: float | None) -> AsyncIterator[Service]:
        """Wait until the model is loaded and has room for its KV cache, and keep it so while the block runs."""
        answered, loop = asyncio.Event(), asyncio.get_running_loop()
        lease = self._ask(listing, keep_alive, partial(loop.call_soon_threadsafe, answered.set))
        try:
            if not lease.resident:
                await answered.wait()
            yield lease.service()
        finally:
            self._give_back(lease)

    def dismiss(self, listing: Listing) -> None:
        """Unload the model as soon as it is idle."""
        with self._changed:
            if resident := self._residents.get(listing):
                resident.keep_alive = 0
                self._changed.notify()

    def drain(self, seconds: float) -> None:
        """Take no more requests, and fail those that are not done in this time."""
        with self._changed:
            self.deadline = min(self.deadline or math.inf, time.monotonic() + seconds)
            self._refuse([*self._waiting], shutting_down())
            self._changed.notify()
        for service in self._services():
            service.worker.drain(seconds)

    def close(self) -> None:
        self.drain(0)
        self._thread.join()
        for service in self._services():
            service.worker.close()

    def _ask(self, listing: Listing, keep_alive: float | None, on_answer: Callable[[], object]) -> _Lease:
        if listing.loaded_bytes >= self.budget.memory:
            raise ApiError(
                f"{listing.name} needs {listing.loaded_bytes / 1e6:,.1f} MB and room for its KV cache, and the server "
                f"may use {self.budget.memory / 1e6:,.1f} MB. Raise its --memory, or use a smaller model.",
                status=507,
                code="model_too_large",
            )
        lease = _Lease(listing, keep_alive, on_answer)
        with self._changed:
            if self.deadline is not None:
                raise shutting_down()
            if (waiting := len(self._waiting)) >= self.settings.max_streams + self.settings.max_queue:
                message = f"The server is full, with {waiting} requests waiting for their models. Try again soon."
                raise ApiError(message, status=429, code="queue_full")
            self._waiting.append(lease)
            self._lend_in_order()
            if self._waiting:
                self._changed.notify()
        return lease

    def _give_back(self, lease: _Lease) -> None:
        with self._changed:
            if resident := lease.resident:
                resident.users, resident.last_used, lease.resident = resident.users - 1, time.monotonic(), None
            elif lease in self._waiting:
                self._waiting.remove(lease)
            self._lend_in_order()
            self._changed.notify()

    def _shortfall(self, listing: Listing) -> float:
        """Return how many bytes the other models must free before this one can be used."""
        others = sum(resident.claimed_bytes for own, resident in self._residents.items() if own != listing)
        return others + listing.loaded_bytes + self.budget.cache_for(listing) - self.budget.memory

    def _evictable(self, listing: Listing) -> list[Resident]:
        """Return the idle models, if unloading them would make room for this one."""
        idle = [resident for own, resident in self._residents.items() if resident.is_idle and own != listing]
        return idle if sum(resident.claimed_bytes for resident in idle) >= self._shortfall(listing) else []

    def _lend_in_order(self) -> None:
        """Lend each model that is ready. No request passes one that waits for memory, or that one could starve."""
        for lease in [*self._waiting]:
            if self._shortfall(lease.listing) > 0:
                return
            if (resident := self._residents.get(lease.listing)) and resident.service:
                self._lend(lease, resident)

    def _lend(self, lease: _Lease, resident: Resident) -> None:
        resident.users += 1
        resident.keep_alive = resident.keep_alive if lease.keep_alive is None else lease.keep_alive
        self._waiting.remove(lease)
        lease.resident = resident
        lease.on_answer()

    def _refuse(self, leases: list[_Lease], error: ApiError) -> None:
        for lease in leases:
            self._waiting.remove(lease)
            lease.error = error
            lease.on_answer()

    def _keep(self) -> None:
        while self.deadline is None:
            gone = self._gone() if self.catalog.may_change else []
            with self._changed:
                task = self._next_task(gone)
                if not task and self.deadline is None:
                    waits = [resident.seconds_left for resident in self._residents.values() if resident.is_idle]
                    waits += [_RESCAN_SECONDS] if self.catalog.may_change and waits else []
                    self._changed.wait(min([*waits, 3600]))
            if task:
                task()
                del task  # It refers to the model, which may have to be freed.

    def _gone(self) -> list[Listing]:
        """Return the loaded models that have been removed or replaced on disk."""
        listings = [resident.listing for resident in self.loaded()]
        try:
            return [listing for listing in listings if self.catalog.look_up(listing.name) != listing]
        except (TautError, OSError):
            return []  # Requests report a store that cannot be read.

    def _next_task(self, gone: list[Listing]) -> Callable[[], None] | None:
        wanted = [lease.listing for lease in self._waiting]
        for listing, resident in self._residents.items():
            if resident.is_idle and listing not in wanted and (listing in gone or resident.seconds_left <= 0):
                return self._unloading(resident, "it was removed or replaced" if listing in gone else "it was idle")
        if not wanted:
            return None
        if self._shortfall(listing := wanted[0]) > 0:
            oldest = min(self._evictable(listing), key=lambda resident: resident.last_used, default=None)
            return self._unloading(oldest, f"{listing.name} needs the memory") if oldest else None
        if listing in self._residents:  # An idle model's claim may have changed since this request asked.
            return self._settle
        resident = self._residents[listing] = Resident(listing, self.budget.cache_for(listing), self.budget.keep_alive)
        return partial(self._load, resident)

    def _settle(self) -> None:
        with self._changed:
            self._lend_in_order()

    def _load(self, resident: Resident) -> None:
        listing, start, service, error = resident.listing, time.monotonic(), None, None
        try:
            self.catalog.check(listing)
            own = replace(self.settings, model=str(listing.place), name=listing.name, cache_memory=resident.cache_limit)
            service = Service(own, self._fallback, self.metrics, self._turns)
            self.metrics.loads.inc()
            self.log(f"Loaded {listing.name} in {time.monotonic() - start:.1f} s.")
        except ApiError as refusal:
            error = refusal
        except BaseException as problem:  # A panic in a Rust library is not an Exception.
            is_expected = isinstance(problem, TautError | OSError)
            reason = problem if is_expected else as_api_error(problem)
            error = ApiError(f"Cannot load {listing.name}: {reason}", status=500, code="model_not_loaded")
            self.log(str(error))
        _free_memory()
        with self._changed:
            # All that wait for this model go together, or requests for two models in turn would each need a load.
            leases = [lease for lease in self._waiting if lease.listing == listing]
            if error:
                del self._residents[listing]
                self._refuse(leases, error)
            else:
                resident.service, resident.last_used = service, time.monotonic()
                for lease in leases:
                    self._lend(lease, resident)
            self._lend_in_order()

    def _unloading(self, resident: Resident, reason: str) -> Callable[[], None]:
        """Take the model out of use, and return the function that frees it. Until then, it keeps its claim."""
        assert resident.service
        resident.cache_limit = resident.service.worker.peak_cache_bytes
        held, resident.service = [resident.service], None

        def unload() -> None:
            held.pop().worker.close()
            _free_memory()
            self.log(f"Unloaded {resident.listing.name}, since {reason}.")
            with self._changed:
                del self._residents[resident.listing]
                self._lend_in_order()

        return unload


def _free_memory() -> None:
    gc.collect()
    trim_heap()
