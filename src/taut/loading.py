"""Implement `taut.load`, and the fallback to transformers that it shares with the server."""

import os
from functools import partial

from taut.errors import InputError
from taut.extras import require_extra
from taut.kernels.choice import choose_device
from taut.kernels.device import Device
from taut.lm.generate.cache_settings import open_offloading, read_settings
from taut.lm.generate.drafts import Speculation
from taut.lm.generate.engine import Engine
from taut.lm.generate.opening import ModelName, open_for_generating
from taut.lm.generate.prompt_compression import PromptCompressor, check_options
from taut.lm.model import Model
from taut.lm.models.source import Source
from taut.store.hub import as_path, with_revision


def load(
    path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    threads: int | None = None,
    device: str = "cpu",
    kv: str = "f16",
    kv_budget: int | None = None,
    kv_policy: str | None = None,
    kv_store: str | os.PathLike[str] | None = None,
    draft: str | os.PathLike[str] | None = None,
    lookup: bool = False,
    compress_prompt: str | os.PathLike[str] | None = None,
    compress_keep: float | None = None,
) -> Model:
    """Open a taut folder, a checkpoint or a GGUF file, given as a path or as NAME[:GGUF_TAG] on the Hugging Face Hub.

    `kv` is the KV cache's type: "f16", "q8", "q4", "qjl" or "palu". `kv_budget`, in tokens, turns on eviction by
    `kv_policy`: "rocketkv" or "fastgen". `kv_store`, a folder or "memory", is a prompt cache for finished
    conversations. `device` is "cpu", "cuda" or "cuda:N". `revision` is a branch, tag or commit on the Hub, as in
    NAME@REVISION.

    Speculative decoding takes its draft tokens from `draft`, a small model with the same vocabulary, and with `lookup`
    from earlier text in the conversation. Without a `draft`, it uses the model's own multi-token head, if there is one;
    `draft="none"` turns that off. On the CPU it changes no reply.

    `compress_prompt` is a small model that drops the passages of a long message that matter least to its question,
    where that brings the first token sooner. `compress_keep` is the share of the message to keep, by default 0.5.

    A text model that the engine does not run falls back to transformers, with a warning. That is slower, and takes
    neither `draft` nor the options for the KV cache.
    """
    chosen, settings = choose_device(device, threads), read_settings(kv, kv_budget, kv_policy, kv_store)
    if not isinstance(lookup, bool):
        raise InputError(f"lookup is {lookup!r:.40}; give True or False.")
    if draft is not None:
        as_path("draft", draft)
    keep = check_options(compress_prompt, compress_keep)
    source, engine, drafting = open_for_generating(
        with_revision(path, revision), chosen, settings, draft, open_in_transformers
    )
    compressor = None if compress_prompt is None else partial(PromptCompressor, compress_prompt, keep=keep)
    return Model(source, engine, open_offloading(source, engine, settings), Speculation(lookup, drafting), compressor)


def open_in_transformers(model: ModelName, reason: str, device: Device, *, private: bool) -> tuple[Source, Engine]:
    require_extra("transformers", f"{reason}. Running it in transformers", "torch", "transformers")
    from taut.nn.text_model import open_text_model

    return open_text_model(model, device, private=private)
