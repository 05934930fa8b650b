"""Score the passages of a text by how likely a small model finds the question after each of them.

This is the ranking of documents in LongLLMLingua (Jiang et al., 2023), without its added sentence, and applied to
passages. A passage is read alone, so attention stays short, and only the question's rows need logits.
"""

from collections.abc import Sequence

import numpy as np

from taut.errors import InputError
from taut.kernels.device import Device
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import Source
from taut.lm.text.prompts import Prompts

_QUESTION_TOKENS = 40  # The question is read once for each passage, so only its start is used.
_LOGIT_ROWS = 128  # One pass computes at most this many rows of logits, which bounds its memory.
_LEAST_CONTEXT = 2 * _QUESTION_TOKENS


class PassageScorer:
    """Any thread may use a scorer."""

    def __init__(self, source: Source, device: Device) -> None:
        if source.plan.context < _LEAST_CONTEXT:
            raise InputError(
                f"{source.name} has a context of {source.plan.context} tokens, and compressing prompts needs "
                f"{_LEAST_CONTEXT}. Give another small model."
            )
        self._tokenizer = Prompts(source).tokenizer
        self.engine = Engine(source.plan, source.weights, device)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def inputs(self, passages: Sequence[str], question: str) -> tuple[list[list[int]], list[int]]:
        """Return the tokens that the model reads for each passage, and those of the question that it predicts."""
        asked = self._encode(f" {question}")[:_QUESTION_TOKENS]
        opening = self._tokenizer.opening
        room = self.engine.plan.context - len(opening) - len(asked)
        return [opening + self._encode(f"{text.strip()}\nQuestion:")[-room:] + asked[:-1] for text in passages], asked

    def scores(self, inputs: list[list[int]], asked: list[int]) -> np.ndarray:
        """Return the question's log-probability after each passage."""
        scores, count = np.zeros(len(inputs)), _LOGIT_ROWS // max(1, len(asked))
        for start in range(0, len(inputs) if asked else 0, count):
            feeds = [Feed(self.engine.new_sequence(), tokens, len(asked)) for tokens in inputs[start : start + count]]
            logits = self.engine.forward(*feeds).reshape(len(feeds), len(asked), -1)
            logits -= logits.max(-1, keepdims=True)
            chosen = logits[:, np.arange(len(asked)), asked]
            scores[start : start + count] = (chosen - np.log(np.exp(logits, out=logits).sum(-1))).sum(-1)
        return scores
