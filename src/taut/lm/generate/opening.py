"""Open a model for generating: on the engine, or through a fallback if the engine does not run it."""

import os
import warnings
from typing import NamedTuple, Protocol

from taut.errors import InputError, ModelError, TautWarning
from taut.kernels.device import Device
from taut.lm.generate.cache_settings import CacheSettings, open_engine, open_kv_cache
from taut.lm.generate.drafts import open_draft, trimmed_output
from taut.lm.generate.engine import Engine
from taut.lm.generate.head_engine import HeadEngine
from taut.lm.models.architectures import UnsupportedModelError
from taut.lm.models.draft_head import open_draft_head, warn_of_unusable_head
from taut.lm.models.source import Source, open_source

ModelName = str | os.PathLike[str]
NO_DRAFT = "none"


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
    """Without a `draft`, the model drafts with its own multi-token head, if it has one. NO_DRAFT turns that off."""
    uses_head, draft = draft is None, None if draft == NO_DRAFT else draft
    try:
        source = open_source(model, private=private)
    except UnsupportedModelError as refusal:
        if not refusal.may_fall_back:
            raise
        reason = f"{os.fspath(model)} is {refusal.kind}, which taut's engine does not run"
    else:
        # An eviction policy ends speculation, and would leave the head's cache to grow beyond its budget.
        uses_head = uses_head and not device.is_gpu and not cache.policy
        engine = (uses_head and _head_engine(source, device, cache, private)) or open_engine(source, device, cache)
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


def _head_engine(source: Source, device: Device, cache: CacheSettings, private: bool) -> Engine | None:
    """Return an engine that also runs the model's head, if there is one that can be run."""
    if not (head := open_draft_head(source, private=private)):
        return None
    model, kv = (source.plan, source.weights, device), open_kv_cache(source, device, cache)
    try:
        return HeadEngine(*model, kv, head=head, trimmed=trimmed_output(*model))
    except ModelError as problem:
        warn_of_unusable_head(source, problem)
        return None
