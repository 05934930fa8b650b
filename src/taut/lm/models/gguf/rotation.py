"""Read and write RoPE and its scaling."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from taut.graph.attention import Rope
from taut.lm.models.config import Config
from taut.lm.models.gguf.family import PlannedModel, Setting, Written
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.rope import read_rope, yarn_gain

_SCALING = "rope.scaling."
_TRAINED = f"{_SCALING}original_context_length"
_EACH, _LONG, _SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "original_max_position_embeddings": 8192}


def frequency_divisors(rope: Rope, frequencies: tuple[float, ...] | None = None) -> np.ndarray:
    count = len(rope.frequencies)
    return np.asarray(rope.base ** -(np.arange(count) / count) / (frequencies or rope.frequencies), np.float32)


@dataclass(frozen=True)
class Rotation(Setting):
    """This setting covers RoPE, with those of its variants that llama.cpp has for an architecture."""

    base: float = 1e4
    is_partial: bool = False  # Some dimensions of a head may stay as they are.
    has_divisors: bool = False  # A tensor may give a divisor for each frequency.
    has_longrope: bool = False
    has_factor: bool = True  # A factor may multiply the rotations.
    # Windowed layers are never scaled. They have a base of their own with this default, or at 0 the other layers'.
    window_base: float | None = None

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        size = config["head_dim"]
        rotary = file.integer("rope.dimension_count", size, most=size)
        if rotary % 2 or (rotary < size and not self.is_partial):
            raise file.refuse("rope.dimension_count", "an even number" if rotary % 2 else f"the head size of {size}")
        base = file.number("rope.freq_base", self.base, above=1)
        parameters = {"rope_theta": base} | self._read_scaling(file, base, rotary, config["max_position_embeddings"])
        if self.is_partial:
            share = rotary / size
            parameters["partial_rotary_factor"] = share if int(share * size) == rotary else math.nextafter(share, 2)
        if parameters["rope_type"] == "longrope":  # Phi-3 reads it there.
            config["original_max_position_embeddings"] = parameters["original_max_position_embeddings"]
        if self.window_base is not None:
            local = file.number("rope.freq_base_swa", self.window_base or base, above=1)
            parameters = {
                "full_attention": parameters,
                "sliding_attention": {"rope_type": "default", "rope_theta": local},
            }
        config["rope_parameters"] = parameters

    def _read_scaling(self, file: Metadata, base: float, rotary: int, context: int) -> dict[str, Any]:
        file.rename("rope.scale_linear", f"{_SCALING}factor")
        kind = file.choice(f"{_SCALING}type", ["linear", "none", "yarn", "longrope", "default", ""], "linear")
        stretch = file.number(f"{_SCALING}factor", 1.0, above=-1e-30) or 1.0
        factor = file.number(f"{_SCALING}attn_factor", 1.0)
        trained = file.integer(_TRAINED, 0, least=0) or context
        if kind == "yarn":
            return _read_yarn(file, stretch, trained, factor)
        stretch = stretch if kind == "linear" else 1.0
        if self.has_longrope and _LONG in file.tensors:
            short, long = (stretch * file.take_divisors(name, rotary // 2) for name in (_SHORT, _LONG))
            return _longrope(short, long, trained, factor)
        if self.has_divisors and _EACH in file.tensors:
            divisors = stretch * file.take_divisors(_EACH, rotary // 2)
        elif factor == 1:
            return {"rope_type": "default"} if stretch == 1 else {"rope_type": "linear", "factor": stretch}
        else:
            divisors = np.full(rotary // 2, stretch)
        for high in (4.0, 1.0) if factor == 1 else ():  # Llama 3 blends over a range, and Llama 4 does not.
            usual = _LLAMA3 | {"factor": float(divisors.max()), "high_freq_factor": high}
            rope = read_rope(Config(usual | {"rope_theta": base}, file.path), rotary, context)
            if np.allclose(frequency_divisors(rope), divisors, rtol=1e-5):
                return usual
        return _longrope(divisors, divisors, context, factor)  # Only this type takes any divisors.

    def write(self, model: PlannedModel, file: Written) -> None:
        by_window = {bool(step.window): rope for step in model.attention if (rope := model.rope_of(step))}
        if not by_window:
            raise model.refuse("no layer with rotations")
        rope = by_window.get(False) or by_window[True]
        if self.window_base is not None and (local := by_window.get(True)):
            if not np.allclose(frequency_divisors(local), 1) or local.factor != 1:
                raise model.refuse("scaled rotations in its windowed layers")
            if not self.window_base and local.base != rope.base:
                raise model.refuse("another base for the rotations in its windowed layers")
            file.keys["rope.freq_base_swa"] = float(local.base)
        rotary = 2 * len(rope.frequencies)
        if not self.is_partial and rotary < model.heads.size:
            raise model.refuse("heads that rotate only in part")
        file.keys.update({"rope.dimension_count": rotary, "rope.freq_base": float(rope.base)})
        if not math.isclose(factor := self._write_scaling(model, file, rope), 1):
            if not self.has_factor:
                raise model.refuse("a factor on its rotations")
            file.keys[f"{_SCALING}attn_factor"] = float(factor)

    def _write_scaling(self, model: PlannedModel, file: Written, rope: Rope) -> float:
        """Write the scaling, and return the factor that llama.cpp must still apply."""
        divisors = frequency_divisors(rope)
        if rope.long_frequencies and rope.long_after and self.has_longrope:
            file.keys.update({f"{_SCALING}type": "longrope", _TRAINED: rope.long_after})
            file.tensors.update({_LONG: frequency_divisors(rope, rope.long_frequencies), _SHORT: divisors})
        elif rope.yarn:
            stretch, trained = rope.yarn
            file.keys.update({f"{_SCALING}type": "yarn", f"{_SCALING}factor": float(stretch), _TRAINED: trained})
            return rope.factor / yarn_gain(stretch)
        elif np.allclose(divisors, divisors[0]) and not rope.long_frequencies:
            if not np.allclose(divisors, 1):
                file.keys.update({f"{_SCALING}type": "linear", f"{_SCALING}factor": float(divisors[0])})
        elif self.has_divisors:
            file.tensors[_EACH] = divisors
        else:
            raise model.refuse("a factor for each rotary frequency")
        return rope.factor


def _longrope(short: np.ndarray, long: np.ndarray, trained: int, factor: float) -> dict[str, Any]:
    values = {"short_factor": short.tolist(), "long_factor": long.tolist(), "attention_factor": factor}
    return {"rope_type": "longrope", "original_max_position_embeddings": trained} | values


def _read_yarn(file: Metadata, stretch: float, trained: int, factor: float) -> dict[str, Any]:
    for name in ("beta_fast", "beta_slow"):  # These are Ollama's names.
        file.rename(_SCALING + name, f"{_SCALING}yarn_{name}")
    file.rename(f"{_SCALING}mscale_all_dim", f"{_SCALING}yarn_log_multiplier")
    for name in ("yarn_ext_factor", "extrapolation_factor", "mscale"):
        if file.values.get(_SCALING + name) == 1:
            file.has(_SCALING + name)
    weight = file.number(f"{_SCALING}yarn_log_multiplier", 0.0, above=-1e-30)
    gain = file.number(f"{_SCALING}yarn_attn_factor", yarn_gain(stretch) / yarn_gain(stretch, weight))
    return {
        "rope_type": "yarn",
        "factor": stretch,
        "original_max_position_embeddings": trained,
        "attention_factor": gain * factor,
        "beta_fast": file.number(f"{_SCALING}yarn_beta_fast", 32.0),
        "beta_slow": file.number(f"{_SCALING}yarn_beta_slow", 1.0),
        "truncate": file.flag(f"{_SCALING}yarn_truncate", True),
    }
