"""The user's choices for the cache, and an engine that follows them."""

import os
from dataclasses import dataclass

from taut.errors import InputError, check_integer
from taut.kernels.device import Device
from taut.lm.generate.engine import Engine
from taut.lm.generate.prefix_cache import Rest
from taut.lm.models.source import CACHE_FILES, Source
from taut.lm.state.eviction import Retention
from taut.lm.state.layout import Layout
from taut.lm.state.prepared import read_bases
from taut.lm.text.tokenizer import Tokenizer, has_tokenizer
from taut.store.folder import WEIGHTS
from taut.store.hub import as_path
from taut.store.workspace import key_of

ENCODINGS = ("f16", "q8", "q4", "qjl", "palu")
POLICIES = ("rocketkv", "fastgen")
IN_MEMORY = "memory"
LEAST_BUDGET = 8
_READABLE = ENCODINGS[:3]  # Whose keys can be taken out of their pages again.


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
        hint = " KVTC codes conversations at rest, with --kv-store." if value == "kvtc" else ""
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


def _retention(source: Source, settings: CacheSettings) -> Retention | None:
    if settings.policy == "rocketkv":
        from taut.lm.state.rocketkv import RocketKV

        return RocketKV(settings.budget)
    if settings.policy == "fastgen":
        from taut.lm.state.fastgen import FastGen

        tokenizer = Tokenizer(source.folder, source.plan.vocabulary) if has_tokenizer(source.folder) else None
        return FastGen(settings.budget, lambda token: tokenizer.decode([token]) if tokenizer else str(token))
    return None


def open_engine(source: Source, device: Device, settings: CacheSettings) -> Engine:
    if device.is_gpu and settings not in [CacheSettings(encoding) for encoding in _READABLE]:
        raise InputError(
            f"The cache is {settings}, and a GPU has kernels only for a whole cache in {', '.join(_READABLE)}. "
            "Choose one of those, or run on the CPU."
        )
    steps = source.plan.steps
    layout = (
        Layout(steps, bases=read_bases(source)) if settings.encoding == "palu" else Layout(steps, settings.encoding)
    )
    return Engine(source.plan, source.weights, device, layout, _retention(source, settings))


def open_rest(source: Source, engine: Engine, settings: CacheSettings) -> Rest | None:
    if settings.store is None:
        return None
    from taut.lm.state.kvtc import Codec
    from taut.lm.state.store import Store

    codec, files = Codec(source, engine), source.manifest.files if source.manifest else {}
    owner = key_of(files[WEIGHTS], files[CACHE_FILES["kvtc"]], source.config.values, settings.encoding)
    return Rest(codec, Store(None if settings.store == IN_MEMORY else as_path("kv_store", settings.store), owner))
