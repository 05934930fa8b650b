"""Find the config of the text model inside a multimodal wrapper."""

from typing import Any

from taut.lm.models.config import Config

# Each wrapper has a text model of this type, unless its text_config names another.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
_TEXT, _TIED = "text_config", "tie_word_embeddings"


def is_wrapper(config: Config) -> bool:
    name = config.values.get("model_type")
    return isinstance(name, str) and name in WRAPPERS and config.has(_TEXT)


def text_config(config: Config) -> Config:
    """Return the config of a wrapper's text model, and any other config as it is."""
    if not is_wrapper(config):
        return config
    text = config.section(_TEXT).with_defaults(model_type=WRAPPERS[config.values["model_type"]])
    # Releases disagree on which of the two says so. A head that differs from the embedding is never tied anyway.
    stated = [own.flag(_TIED, False) for own in (config, text) if own.has(_TIED)]
    text = text.changed(**{_TIED: any(stated) or not stated})
    return text.with_defaults(
        **{key: config.values[key] for key in ("bos_token_id", "eos_token_id") if config.has(key)}
    )


def with_text_changes(config: Config, **changes: Any) -> Config:
    """Return a config whose text model has these changes, be it a wrapper's or not."""
    if not is_wrapper(config):
        return config.changed(**changes)
    repeated = {key: value for key, value in changes.items() if key in config.values or key == _TIED}
    return config.changed(**repeated, **{_TEXT: config.section(_TEXT).values | changes})
