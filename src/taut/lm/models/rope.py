"""Compute RoPE frequencies, from any of the config keys and scaling methods that checkpoints use."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from taut.graph.attention import Rope
from taut.lm.models.config import MAX_EXTENT, Config


def rope_settings(config: Config) -> Config:
    """Return the config's RoPE section, old or new, completed with the keys that older files keep at the top level."""
    section = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    values = {key: config.values[key] for key in ("rope_theta", "partial_rotary_factor") if config.has(key)}
    values |= {key: value for key, value in section.values.items() if value is not None}
    if config.has("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = config.values["original_max_position_embeddings"]
    return Config(values, config.path)


def with_default_rope(config: Config, settings: dict[str, Any]) -> Config:
    """Return the config with these RoPE settings, unless it has its own."""
    has_own = config.values.get("rope_scaling") or config.has("rope_parameters")
    return config if has_own else config.changed(rope_parameters=settings)


def rope_settings_by_layer_type(config: Config, local_base: float, global_base: float) -> tuple[Config, Config]:
    """Return the RoPE settings of the sliding-window layers, and of the global ones, which alone obey rope_scaling."""
    sections = config.section("rope_parameters")
    if sections.values.keys() - {"sliding_attention", "full_attention"}:
        raise config.refuse("rope_parameters", "a section each for sliding_attention and full_attention")
    local = sections.section("sliding_attention").with_defaults(rope_theta=local_base)
    full = sections.section("full_attention").with_defaults(rope_theta=global_base)
    return local, config.section("rope_scaling").with_defaults(**full.values)


def read_rope(settings: Config, head_size: int, context: int, *, partial: bool = False) -> Rope:
    """Return the model's RoPE. `context` is max_position_embeddings.

    As in transformers, only the architectures that pass `partial` obey partial_rotary_factor.
    """
    partial = partial and settings.values.get("rope_type") != "proportional"
    rotary = int(head_size * settings.number("partial_rotary_factor", 1.0)) if partial else head_size
    if rotary % 2 or not 0 < rotary <= head_size:
        key = "partial_rotary_factor" if partial else "head_dim"
        raise settings.refuse(key, f"an even number of rotated dimensions, at most the head size of {head_size}")
    base = settings.number("rope_theta", 10000.0, above=1)
    rope = _scaled(settings, base, rotary, context)
    return replace(rope, base=base, context=min(max(context, rope.context), MAX_EXTENT))


def _scaled(settings: Config, base: float, rotary: int, context: int) -> Rope:
    plain = base ** -(np.arange(0, rotary, 2) / rotary)
    trained = settings.integer("original_max_position_embeddings", context, least=2)

    key = "type" if settings.has("type") and not settings.has("rope_type") else "rope_type"
    implied = None if settings.has("factor") else "default"
    match settings.choice(key, ["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"], implied):
        case "linear":
            # Without the trained length, max_position_embeddings may well be the stretched one already.
            stretch, is_named = settings.number("factor"), settings.has("original_max_position_embeddings")
            return Rope(tuple(plain / stretch), context=int(stretch * trained) if is_named else context)
        case "dynamic":  # Scaling starts beyond the context, where each new token would change every cached key.
            return Rope(tuple(plain), is_dynamic=True)
        case "proportional":  # Pairs span the whole head, and only the fastest of them turn.
            turning = np.arange(len(plain)) < int(settings.number("partial_rotary_factor", 1.0) * rotary // 2)
            return Rope(tuple(plain * turning / settings.number("factor", 1.0)))
        case "llama3":
            low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            if high < low:
                raise settings.refuse("high_freq_factor", f"a number of at least {low:g}")
            rotations = trained * plain / (2 * math.pi)
            kept = (rotations - low) / (high - low) if high > low else 1.0 * (rotations > low)  # Llama 4 has a step.
            return Rope(_blend(plain, settings.number("factor"), kept))
        case "yarn":
            return _yarn(settings, plain, base, trained, settings.number("factor", context / trained))
        case "longrope":
            stretch = max(1.0, settings.number("factor", context / trained))
            factor = settings.number("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(trained)))
            short, long = (plain / settings.numbers(name, len(plain)) for name in ("short_factor", "long_factor"))
            return Rope(tuple(short), factor, tuple(long), trained)
    return Rope(tuple(plain))


def _blend(plain: np.ndarray, stretch: float, kept: np.ndarray) -> tuple[float, ...]:
    """Keep the high frequencies, and divide the low ones by `stretch`. `kept` blends between the two."""
    kept = np.clip(kept, 0, 1)
    return tuple(plain * (kept + (1 - kept) / stretch))


def yarn_gain(stretch: float, weight: float = 1.0) -> float:
    """Return the factor that YaRN gives its rotations."""
    return 1 + 0.1 * weight * math.log(max(stretch, 1))


def _yarn(settings: Config, plain: np.ndarray, base: float, trained: int, stretch: float) -> Rope:
    def pair_with(rotations: float) -> float:
        return len(plain) * math.log(trained / (2 * math.pi * rotations), base)

    betas = settings.number("beta_fast", 32), settings.number("beta_slow", 1)
    first, last = map(pair_with, betas)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    kept = 1 - (np.arange(len(plain)) - first) / (last - first or 0.001)
    factor = yarn_gain(stretch)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        factor = yarn_gain(stretch, settings.number("mscale")) / yarn_gain(stretch, settings.number("mscale_all_dim"))
    usual = betas == (32, 1) and settings.flag("truncate", True)
    factor = settings.number("attention_factor", factor)
    yarn = (stretch, trained) if usual and stretch > 1 else None
    return Rope(_blend(plain, stretch, kept), factor, yarn=yarn, context=round(stretch * trained))
