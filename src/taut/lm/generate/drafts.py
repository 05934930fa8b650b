"""Guesses of a reply's next tokens.

The model scores all the guesses in one pass, and each token is then sampled from its own logits, just as without them.
A guess only decides whether the next row of logits can be used. So a reply is the same, for any seed and temperature.
"""

from taut.errors import InputError
from taut.graph.executor import BATCH_ROWS
from taut.kernels.device import Device
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import Source
from taut.lm.state.sequence import Sequence
from taut.lm.text.prompts import Prompts

# A longer match earns more guesses. Up to four rows cost little more than one.
_GUESSES_BY_MATCH = {16: 15, 8: 7, 4: 3, 2: 1}
_TRUSTED_GUESSES = 7  # From so many on, a look-up is taken in place of the draft model.
_DRAFTED = 3


def open_draft(draft: Source, target: Source, device: Device) -> Engine:
    if not Prompts(draft).tokenizer.has_tokens_of(Prompts(target).tokenizer):
        raise InputError(
            f"The draft {draft.name} has other tokens than {target.name}. Give a smaller model of the same family."
        )
    return Engine(draft.plan, draft.weights, device)


class Drafter:
    """For one reply."""

    def __init__(self, vocabulary: int, lookup: bool, engine: Engine | None) -> None:
        self._vocabulary, self._lookup, self._engine = vocabulary, lookup, engine
        self._text = ""  # A character for each token, to search at the speed of C.
        self._sequence: Sequence | None = None
        self._confirmed = 0  # Of the draft model's tokens.

    def guess(self, tokens: list[int], most: int) -> list[int]:
        found = self._look_up(tokens) if self._lookup else []
        if self._engine and len(found) < _TRUSTED_GUESSES:
            found = self._draft(self._engine, tokens, min(most, _DRAFTED)) or found
        return found[:most]

    def _look_up(self, tokens: list[int]) -> list[int]:
        """What followed the last time that the same tokens came."""
        self._text += "".join(chr(token % 0x110000) for token in tokens[len(self._text) :])
        for length, count in _GUESSES_BY_MATCH.items():
            if (at := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                return (tokens[at + length : at + length + count] * count)[:count]
        return []

    def _draft(self, engine: Engine, tokens: list[int], count: int) -> list[int]:
        sequence = self._sequence = self._sequence or engine.new_sequence()
        pairs = zip(sequence.tokens[self._confirmed :], tokens[self._confirmed : -1], strict=False)
        self._confirmed += [*(mine == real for mine, real in pairs), False].index(False)
        sequence.rewind(self._confirmed)
        unread, found = tokens[len(sequence.tokens) :], list[int]()
        if len(tokens) + count > engine.plan.context or max(unread) >= engine.plan.vocabulary:
            return []
        if len(unread) > BATCH_ROWS:  # It catches up with a long prompt over several steps.
            engine.forward(Feed(sequence, unread[:BATCH_ROWS], 0))
            return []
        for _ in range(count):
            found.append(int(engine.forward(Feed(sequence, found[-1:] or unread))[0, : self._vocabulary].argmax()))
        return found
