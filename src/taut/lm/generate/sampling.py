"""Choose the next token from its logits."""

import math
import numbers
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from taut.errors import InputError, ModelError, TautWarning, check_integer
from taut.store.text import read_object

DECLARABLE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# These keys of generation_config.json also change what transformers generates. Each is given with its neutral value.
_NOT_APPLIED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha", "top_h"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "presence_penalty", "frequency_penalty"), 0),
    **{key: [] for key in ("bad_words_ids", "begin_suppress_tokens", "sequence_bias")},
    **dict.fromkeys(("stop_strings", "forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    "exponential_decay_length_penalty": None,
}
_SUPPRESSED = "suppress_tokens"


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        limits: dict[str, tuple[Callable[[float], bool], str]] = {
            "temperature": (lambda value: 0 <= value < math.inf, "0 (the likeliest token) or more"),
            "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
            "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
            "repetition_penalty": (lambda value: 1e-3 <= value <= 1e3, "from 0.001 to 1000 (1 is none)"),
        }
        for name, (holds, expected) in limits.items():
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or not holds(float(value)):
                raise InputError(f"{name} is {value!r}; give a number that is {expected}.")
        check_integer("top_k", self.top_k, 0)
        if self.seed is not None:
            check_integer("seed", self.seed, 0)


def read_declared_sampling(folder: Path) -> dict[str, Any]:
    """Return the fields of `Sampling` that generation_config.json sets. Warn of any setting that is not applied."""
    path = folder / "generation_config.json"
    values = {key: value for key, value in read_object(path, optional=True).items() if value is not None}
    unused = [key for key, neutral in _NOT_APPLIED.items() if values.get(key, neutral) != neutral]
    unused += [] if _is_list_of_ids(values.get(_SUPPRESSED, [])) else [_SUPPRESSED]
    declared: dict[str, Any] = {"temperature": 1.0} if values.get("do_sample") is True else {}
    for key in filter(values.__contains__, DECLARABLE):
        value: Any = 0 if (key, values[key]) == ("top_k", -1) else values[key]  # -1 is vLLM's way to say none.
        try:
            Sampling(**{key: value})
            declared[key] = value
        except InputError:
            unused.append(key)
    if unused:
        listed = ", ".join(f"{key} = {values[key]!r:.40}" for key in unused)
        warnings.warn(f"{path} sets {listed}, which taut does not apply.", TautWarning, stacklevel=2)
    return declared | ({"temperature": 0.0} if values.get("do_sample") is False else {})


def _is_list_of_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def read_suppression(folder: Path, vocabulary: int) -> dict[int, float]:
    """Return the logit bias that rules out the tokens which generation_config.json suppresses in every reply."""
    listed = read_object(folder / "generation_config.json", optional=True).get(_SUPPRESSED, [])
    return {token: -math.inf for token in listed if 0 <= token < vocabulary} if _is_list_of_ids(listed) else {}


class Sampler:
    """A sampler chooses the tokens of one reply.

    It applies the bias and the penalties, then the temperature, top-k, top-p and min-p, in transformers' order.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(sampling.seed) if sampling.temperature else None
        self._counts: Counter[int] = Counter()  # The reply has each token this many times.
        self._penalizes_counts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._adjusts = bool(self._penalizes_counts or sampling.logit_bias or sampling.repetition_penalty != 1)

    def choose(self, logits: np.ndarray, history: Sequence[int], allowed: np.ndarray | None = None) -> int:
        """Return the token that follows `history`, which includes the prompt. `allowed` masks the vocabulary."""
        if self._adjusts:
            logits = self._adjusted(logits, history)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        token = self._sample(logits)
        if self._penalizes_counts:
            self._counts[token] += 1
        return token

    def replay(self, token: int) -> None:
        """Advance as if `choose` had returned this token."""
        self._counts[token] += 1
        if self._random:
            self._random.random(2)  # `_sample` draws twice.

    def _adjusted(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray:
        sampling, logits = self._sampling, logits.copy()
        if bias := sampling.logit_bias:
            logits[[*bias]] += np.array([*bias.values()], np.float32)
        if self._penalizes_counts:
            counts = np.array([*self._counts.values()])
            logits[[*self._counts]] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.array(history, np.intp)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        return logits

    def _sample(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # This finds the first NaN, if there is one.
        if not math.isfinite(logits[best]):
            raise ModelError(f"The model gave a logit of {logits[best]}. Check its weights for NaN or infinity.")
        if self._random is None:
            return best
        weights = self._weights(logits - logits[best])
        # Drawing a block first, then a token in it, spares a running sum over the whole vocabulary.
        starts = np.arange(0, len(weights), 256)
        start = int(starts[_draw(np.add.reduceat(weights, starts), self._random)])
        return start + _draw(weights[start : start + 256], self._random)

    def _weights(self, logits: np.ndarray) -> np.ndarray:
        """Return unnormalized probabilities, given logits whose largest is zero."""
        sampling = self._sampling
        temperature = np.float32(min(max(sampling.temperature, 1e-20), 1e20))
        weights: np.ndarray = np.exp(np.maximum(logits, -80 * temperature) / temperature)
        floor = max(sampling.min_p, 1e-30)
        if 0 < sampling.top_k < len(weights):
            weights[logits < np.partition(logits, -sampling.top_k)[-sampling.top_k]] = 0
        if sampling.top_p < 1:
            total = weights.sum(dtype=np.float64)
            # Together, the tokens left out of the sort weigh less than what top-p drops.
            likely = np.sort(weights[weights >= total * (1 - sampling.top_p) / len(weights) / 2])[::-1]
            needed = np.searchsorted(np.cumsum(likely, dtype=np.float64), sampling.top_p * total)
            floor = max(floor, likely[min(int(needed), len(likely) - 1)])
        weights *= weights >= floor
        return weights


def _draw(weights: np.ndarray, random: "np.random.Generator") -> int:
    sums = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(sums, (1 - random.random()) * sums[-1]))
