"""Put a language model's KL divergence in words."""

import math

# Each holds up to its KL divergence. The cases behind them are in docs/benchmarks.md, under "What the loss means".
_MEANINGS = {math.inf: "to be measured"}


def kl_in_words(kl: float) -> str:
    return next((words for most, words in _MEANINGS.items() if kl <= most), _MEANINGS[math.inf])
