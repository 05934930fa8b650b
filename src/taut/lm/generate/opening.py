"""Open a model for generating: on the engine, or through a fallback if the engine does not run it."""

import os
import warnings
from typing import NamedTuple, Protocol

from taut.errors import InputError, TautWarning
from taut.kernels.device import Device
from taut.lm.generate.cache_settings import CacheSettings, open_engine
from taut.lm.generate.drafts import open_draft
from taut.lm.generate.engine import Engine
from taut.lm.models.architectures import UnsupportedModelError
from taut.lm.models.source import Source, open_source

ModelName = str | os.PathLike[str]


class Fallback(Protocol):
    """A fallback opens a model with transformers, which this layer may not import. `reason` is for its errors."""

    def __call__(self, model: ModelName, reason: str, device: Device, *, private: bool) -> tuple[Source, Engine]: ...


class Opened(NamedTuple):
    source: Source
    engine: Engine
    draft: Engine | None


def open_for_generating(
    model: ModelName,
    device: Device,
    cache: CacheSettings,
    draft: ModelName | None,
    fallback: Fallback,
    *,
    private: bool = False,
) -> Opened:
    try:
        source = open_source(model, private=private)
    except UnsupportedModelError as refusal:
        if not refusal.may_fall_back:
            raise
        reason = f"{os.fspath(model)} is {refusal.kind}, which taut's engine does not run"
    else:
        engine = open_engine(source, device, cache)
        drafting = None if draft is None else open_draft(open_source(draft, private=private), source, device)
        return Opened(source, engine, drafting)
    options = {"kv": cache.encoding != CacheSettings.encoding, "kv_budget": cache.budget, "kv_policy": cache.policy}
    if given := [name for name, value in (options | {"kv_store": cache.store, "draft": draft}).items() if value]:
        raise InputError(f"{reason}, and transformers has no use for {given[0]}. Leave it out.")
    source, engine = fallback(model, reason, device, private=private)
    warnings.warn(
        f"{reason}, so it runs in transformers. That is slower, and has no batching or speculative decoding (lookup).",
        TautWarning,
        stacklevel=3,
    )
    return Opened(source, engine, None)
