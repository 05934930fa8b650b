"""Compare the outputs and the speed of a packed transformers model with those of its original."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from taut.nn.samples import Sample
from taut.report.progress import Advance

_SPEED_ROUNDS = 5
_LEAST_WIDTH = 8  # The cosine of fewer numbers says little.


def main_output(model: Any, sample: Sample) -> torch.Tensor:
    """Return the logits or the last hidden states, with a row for each position."""
    first: torch.Tensor = model(**sample)[0]
    if first.numel() < _LEAST_WIDTH:
        first = model(**sample, output_hidden_states=True).hidden_states[-1]
    return (first.flatten(1) if first.ndim > 3 or first.shape[-1] < _LEAST_WIDTH else first.flatten(0, -2)).double()


def mean_cosine(packed: Any, original: Any, samples: Sequence[Sample], advance: Advance) -> float:
    cosines = []
    for number, sample in enumerate(samples):
        advance(number / (len(samples) + 1))
        cosines.append(torch.cosine_similarity(main_output(packed, sample), main_output(original, sample)))
    return float(torch.cat(cosines).mean())


def mean_kl(packed: Any, original: Any, samples: Sequence[Sample], advance: Advance = lambda share: None) -> float:
    """Return the KL divergence from the original's predictions, in nats, averaged over all positions."""
    divergences = []
    for number, sample in enumerate(samples, 1):
        found, expected = (model(**sample)[0].double().softmax(-1) for model in (packed, original))
        divergences.append((expected.xlogy(expected) - expected.xlogy(found)).sum(-1).ravel())
        advance(number / len(samples))
    return max(0.0, float(torch.cat(divergences).mean()))


def speedup(packed: Any, original: Any, sample: Sample) -> float:
    def seconds(model: Any) -> float:
        start = time.perf_counter()
        model(**sample)
        return time.perf_counter() - start

    return statistics.median(seconds(original) / seconds(packed) for _ in range(_SPEED_ROUNDS))
