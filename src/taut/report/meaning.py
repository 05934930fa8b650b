"""Put a language model's KL divergence in words."""

import math
from collections.abc import Mapping

# Each holds up to its KL divergence. The cases behind them are in docs/benchmarks.md, under "What the loss means".
KL_MEANINGS = {
    0.0: "identical: the predictions are the same",
    0.001: "all but identical: expect under 1 in 30 answers to differ from the original's",
    0.01: "hard to notice: expect the same accuracy, with about 1 in 20 answers changed",
    0.04: "a small loss: expect about the same accuracy, with about 1 in 10 answers changed",
    0.12: "a noticeable loss: expect up to a few points less accuracy, with about 1 in 6 answers changed",
    0.35: "clearly damaged: expect several points less accuracy, with about 1 in 3 answers changed",
    math.inf: "badly damaged: expect far less accuracy, with more than 1 in 3 answers changed",
}


def kl_in_words(kl: float) -> str:
    return next((words for most, words in KL_MEANINGS.items() if kl <= most), KL_MEANINGS[math.inf])


def worse_kinds_in_words(kl: float, kl_by_kind: Mapping[str, float]) -> str:
    """Name the kinds of text on which the loss earns worse words than `kl` does, the worst first."""
    kinds: dict[str, list[str]] = {}
    for kind, own in sorted(kl_by_kind.items(), key=lambda item: -item[1]):
        if own > kl and kl_in_words(own) != kl_in_words(kl):
            kinds.setdefault(kl_in_words(own).partition(":")[0], []).append(kind)
    return "; ".join(f"{', '.join(names)} ({words})" for words, names in kinds.items())
