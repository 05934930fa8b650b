"""Open the models that a server's options ask for: one, several, or the whole store."""

import math
from dataclasses import replace

from taut.errors import TautError
from taut.kernels.choice import choose_device
from taut.lm.generate.opening import Fallback
from taut.lm.server.catalog import NamedModels, StoredModels, locate, located_of, model_id, named_listing
from taut.lm.server.metrics import Metrics
from taut.lm.server.pool import Budget, Pool
from taut.lm.server.service import Service
from taut.lm.server.settings import PoolSettings, ServerSettings
from taut.system.machine import available_memory

_MEMORY_SHARE = 0.8  # By default, models may take this much of the memory that is available at the start.
_CACHE_SHARE = 0.25  # By default, the KV cache of one model among several may take this much of that.
_STORED_KEEP_ALIVE = 300  # This is Ollama's default.


def open_pool(settings: ServerSettings, pooling: PoolSettings, fallback: Fallback) -> Pool:
    """Models that the user names are loaded now, so that a bad one stops the start. Stored ones wait for a request."""
    choose_device(settings.device, settings.threads)
    memory, keep_alive, is_store = pooling.memory_bytes, pooling.keep_alive_seconds, not pooling.models
    if keep_alive is None:
        keep_alive = _STORED_KEEP_ALIVE if is_store and settings.model is None else math.inf
    if settings.model is not None:
        return _open_one(settings, Budget(memory or math.inf, settings.cache_bytes, keep_alive), fallback)
    catalog = StoredModels() if is_store else NamedModels.of(pooling.models)
    memory, cache = memory or int(_MEMORY_SHARE * available_memory()), settings.cache_bytes
    cache = min(cache, max(1, int(_CACHE_SHARE * memory))) if settings.cache_memory is None else cache
    pool = Pool(catalog, settings, fallback, Budget(memory, cache, keep_alive), Metrics())
    return pool if is_store else _preloaded(pool)


def _open_one(settings: ServerSettings, budget: Budget, fallback: Fallback) -> Pool:
    assert settings.model is not None
    metrics = Metrics()
    # Without a cap, the model's size need not be known before it is opened.
    service = Service(settings, fallback, metrics) if budget.memory == math.inf else None
    located = located_of(service.source) if service else locate(settings.model)
    listing = named_listing(settings.name or model_id(settings.model, located), located)
    for small in (settings.draft_model, settings.compress_prompt):
        if small is not None and not service:
            beside = named_listing(small, locate(small))
            listing = replace(listing, loaded_bytes=listing.loaded_bytes + beside.loaded_bytes)
    pool = Pool(NamedModels([listing], takes_any_name=not settings.name), settings, fallback, budget, metrics)
    if not service:
        return _preloaded(pool)
    pool.adopt(listing, service)
    return pool


def _preloaded(pool: Pool) -> Pool:
    try:
        for listing in reversed(pool.catalog.listings()):  # If not all fit, the first ones stay.
            pool.preload(listing)
    except TautError:
        pool.close()
        raise
    return pool
