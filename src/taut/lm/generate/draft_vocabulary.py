"""Choose a draft's tokens from a small part of its vocabulary, since the output matrix is much of a draft's cost.

Tokenizers number their tokens roughly by frequency, so the first eighth covers most of an English text. A reply adds
the rarer tokens of its prompt, and those that the main model has found likely. Where that still misses too many, as in
another script, the whole vocabulary is used. FR-Spec (Zhao et al., 2025) instead ranks tokens on a corpus, once.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from taut.formats.first_rows import first_rows
from taut.formats.matrix import Matrix
from taut.graph.packed_operator import PackedOperator
from taut.kernels.device import Device

_LEAST_COMMON_TOKENS = 6144
_MOST_RARE_TOKENS = 512
_LIKELY_LOGITS = 6.0  # A token is likely if its logit is this close to the largest.
_MOST_LIKELY_TOKENS = 16
_MOST_MISSED = 0.12  # Above this share of a reply's recent tokens, the whole vocabulary is used.


class Choice(NamedTuple):
    token: int
    confidence: float  # This is its probability among the tokens that were scored.


def likeliest(logits: np.ndarray) -> Choice:
    best = int(logits.argmax())
    total = np.exp(np.maximum(logits - logits[best], -30)).sum() if np.isfinite(logits[best]) else np.inf
    return Choice(best, float(1 / total))


class DraftOutput:
    """This is a draft's output matrix, whole and cut to the common tokens. All replies share it."""

    def __init__(self, matrix: Matrix, common: Matrix, device: Device) -> None:
        self.whole, self.common = PackedOperator(matrix, device), PackedOperator(common, device)

    @classmethod
    def of(cls, matrix: Matrix, device: Device) -> "DraftOutput | None":
        """Return None where trimming gains nothing: on a GPU, for a small vocabulary, and for a rare format."""
        count = max(_LEAST_COMMON_TOKENS, matrix.outputs // 8)
        if device.is_gpu or matrix.outputs < 2 * count or not (common := first_rows(matrix, count)):
            return None
        return cls(matrix, common, device)


class DraftVocabulary:
    """These are the tokens that may be drafted for one reply."""

    def __init__(self, output: DraftOutput, vocabulary: int, prompt: Iterable[int]) -> None:
        self._output, self._vocabulary = output, min(vocabulary, output.whole.outputs)
        self._places: dict[int, int] = {}  # Each rare token has a place in the arrays. The stalest comes first.
        self._tokens = np.zeros(_MOST_RARE_TOKENS, np.int64)
        self._rows = np.empty((_MOST_RARE_TOKENS, output.whole.inputs), np.float32)
        self._undecoded: set[int] = set()  # These places have yet to get their rows.
        self._missed = 0.0
        self._add(prompt)

    def _add(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not self._output.common.outputs <= token < self._vocabulary:
                continue
            if (place := self._places.pop(token, None)) is None:
                is_full = len(self._places) == _MOST_RARE_TOKENS
                place = self._places.pop(next(iter(self._places))) if is_full else len(self._places)
                self._tokens[place] = token
                self._undecoded.add(place)
            self._places[token] = place

    def follow(self, token: int, logits: np.ndarray) -> None:
        """Note the reply's next token, and the main model's logits from which it was sampled."""
        common = self._output.common.outputs
        self._missed += ((token >= common and token not in self._places) - self._missed) / 32
        likely = common + np.flatnonzero(logits[common:] > logits.max() - _LIKELY_LOGITS)
        self._add([*likely[np.argsort(logits[likely])[-_MOST_LIKELY_TOKENS:]].tolist(), token])

    def choose(self, hidden: np.ndarray) -> Choice:
        """Return the likeliest token after one of the draft's final hidden states."""
        if self._missed > _MOST_MISSED:
            return likeliest(self._output.whole.multiply(hidden)[: self._vocabulary])
        if places := [*self._undecoded]:
            self._rows[places] = self._output.whole.decode_rows(self._tokens[places])
            self._undecoded.clear()
        common = self._output.common.multiply(hidden)[: self._vocabulary]
        # Unlike a product in BLAS, einsum wakes no threads that would compete with the kernels'.
        rare = np.einsum("ij,j->i", self._rows[: len(self._places)], hidden)
        at, confidence = likeliest(np.concatenate([common, rare]))
        return Choice(at if at < len(common) else int(self._tokens[at - len(common)]), confidence)
