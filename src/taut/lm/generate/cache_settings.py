"""Check the user's choices for the KV cache, and open an engine that follows them."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from taut.errors import InputError, check_integer
from taut.kernels.device import Device
from taut.lm.generate.engine import Engine
from taut.lm.generate.prefix_cache import Offloading
from taut.lm.models.source import CACHE_FILES, Source
from taut.lm.state.eviction import Eviction
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.layout import Layout
from taut.lm.state.prepared import read_bases
from taut.lm.state.suitability import check_suitable
from taut.lm.text.tokenizer import Tokenizer, has_tokenizer
from taut.store.folder import WEIGHTS
from taut.store.hub import as_path
from taut.store.workspace import key_of

if TYPE_CHECKING:
    from taut.lm.state.kvtc import Codec

ENCODINGS = ("f16", "q8", "q4", "qjl", "palu")
POLICIES = ("rocketkv", "fastgen")
IN_MEMORY = "memory"
LEAST_BUDGET = 8
_READABLE = ENCODINGS[:3]  # These encodings keep whole keys, which can be read back from their pages.


@dataclass(frozen=True)
class CacheSettings:
    encoding: str = "f16"
    budget: int | None = None
    policy: str | None = None
    store: str | os.PathLike[str] | None = None

    @property
    def is_lossless(self) -> bool:
        return self == CacheSettings()

    def __str__(self) -> str:
        budget, store = self.budget and f"budget {self.budget:,}", self.store and "restored from KVTC"
        return ", ".join(part for part in (self.encoding, self.policy, budget, store) if part)


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.strip().lower() not in choices:
        hint = " KVTC compresses the prompt cache on disk; turn that on with --kv-store." if value == "kvtc" else ""
        raise InputError(f"{name} is {value!r:.40}; give one of {', '.join(choices)}.{hint}")
    return value.strip().lower()


def read_settings(
    kv: str, budget: int | None, policy: str | None, store: str | os.PathLike[str] | None
) -> CacheSettings:
    encoding = _one_of("kv", kv, ENCODINGS)
    if budget is not None:
        check_integer("kv_budget", budget, LEAST_BUDGET)
    if budget is not None or policy is not None:
        policy = _one_of("kv_policy", POLICIES[0] if policy is None else policy, POLICIES)
    if policy == "rocketkv" and budget is None:
        raise InputError("The policy rocketkv needs a budget, and there is none. Add one, like --kv-budget 1024.")
    if store is not None and store != IN_MEMORY:
        store = as_path("kv_store", store)
    if (policy or store) and encoding not in _READABLE:
        other = f"the policy {policy}" if policy else "a store"
        raise InputError(
            f"The encoding {encoding} does not keep whole keys, which {other} needs. Use one of {', '.join(_READABLE)}."
        )
    return CacheSettings(encoding, budget and int(budget), policy, store)


def _eviction(source: Source, settings: CacheSettings) -> Callable[[], Eviction] | None:
    """Return the function that starts the policy for a new sequence."""
    if settings.policy == "rocketkv":
        from taut.lm.state.rocketkv import RocketKV

        return functools.partial(RocketKV, settings.budget)
    if settings.policy == "fastgen":
        from taut.lm.state.fastgen import FastGen, kind_of

        tokenizer = Tokenizer(source.folder, source.plan.vocabulary) if has_tokenizer(source.folder) else None
        token_kind = functools.cache(lambda token: kind_of(tokenizer.decode([token]) if tokenizer else str(token)))
        return functools.partial(FastGen, settings.budget, token_kind)
    return None


def open_engine(source: Source, device: Device, settings: CacheSettings) -> Engine:
    return Engine(source.plan, source.weights, device, open_kv_cache(source, device, settings))


def open_kv_cache(source: Source, device: Device, settings: CacheSettings) -> KvCache:
    if device.is_gpu and settings not in [CacheSettings(encoding) for encoding in _READABLE]:
        raise InputError(
            f"The cache is {settings}, and a GPU has kernels only for a whole cache in {', '.join(_READABLE)}. "
            "Choose one of those, or run on the CPU."
        )
    for method in filter(None, (settings.encoding, settings.policy)):
        check_suitable(source, method)
    steps = source.plan.steps
    layout = (
        Layout(steps, bases=read_bases(source)) if settings.encoding == "palu" else Layout(steps, settings.encoding)
    )
    return KvCache(layout, device, _eviction(source, settings))


def open_offloading(source: Source, engine: Engine, settings: CacheSettings) -> Offloading | None:
    if settings.store is None:
        return None
    from taut.lm.state.kvtc import Codec
    from taut.lm.state.prompt_store import PromptStore

    codec, files = Codec(source, engine.kv), source.manifest.files if source.manifest else {}
    owner = key_of(files[WEIGHTS], files[CACHE_FILES["kvtc"]], source.config.values, settings.encoding)
    return Offloading(
        codec, PromptStore(None if settings.store == IN_MEMORY else as_path("kv_store", settings.store), owner)
    )


def prompt_codec(source: Source, engine: Engine, settings: CacheSettings) -> "Codec | None":
    """Return the prompt cache's codec, if there is one, without opening the user's prompt cache."""
    offloading = open_offloading(source, engine, replace(settings, store=settings.store and IN_MEMORY))
    return offloading.codec if offloading else None
