"""Propose draft tokens for speculative decoding, by prompt lookup or with a draft model.

The model scores all draft tokens in one step, and each token is then sampled from its own logits, just as without them.
A draft token only decides whether the next row of logits can be used. So a reply is the same for any seed and
temperature.
"""

from dataclasses import dataclass

from taut.errors import InputError
from taut.graph.executor import BATCH_ROWS
from taut.kernels.device import Device
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import Source
from taut.lm.state.sequence import Sequence
from taut.lm.text.prompts import Prompts

SPECULATION_ROWS = 16  # A larger batch is bound by arithmetic, so that draft tokens are no longer nearly free.
# A longer match earns more draft tokens. Up to four rows cost little more than one.
_DRAFT_LENGTH_BY_MATCH = {16: 15, 8: 7, 4: 3, 2: 1}
_TRUSTED_LOOKUP = 7  # A lookup that finds this many tokens is used in place of the draft model.
_DRAFT_MODEL_TOKENS = 3


@dataclass(frozen=True)
class Speculation:
    """This says where draft tokens come from."""

    lookup: bool = False
    draft: Engine | None = None

    @property
    def is_on(self) -> bool:
        return self.lookup or self.draft is not None


def open_draft(draft: Source, target: Source, device: Device) -> Engine:
    if not Prompts(draft).tokenizer.has_tokens_of(Prompts(target).tokenizer):
        raise InputError(
            f"The draft {draft.name} has other tokens than {target.name}. Give a smaller model of the same family."
        )
    return Engine(draft.plan, draft.weights, device)


class Drafter:
    """A drafter proposes the draft tokens of one reply."""

    def __init__(self, vocabulary: int, speculation: Speculation) -> None:
        self._vocabulary, self._lookup, self._engine = vocabulary, speculation.lookup, speculation.draft
        self._text = ""  # Each token is one character, so that `rfind` can do the search.
        self._sequence: Sequence | None = None
        self._confirmed = 0  # This many tokens of the draft model's sequence are known to be right.

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """Return at most `most` tokens that are likely to follow."""
        found = self._look_up(tokens) if self._lookup else []
        if self._engine and len(found) < _TRUSTED_LOOKUP:
            found = self._draft(self._engine, tokens, min(most, _DRAFT_MODEL_TOKENS)) or found
        return found[:most]

    def _look_up(self, tokens: list[int]) -> list[int]:
        """Return what followed the previous occurrence of the last tokens."""
        self._text += "".join(chr(token % 0x110000) for token in tokens[len(self._text) :])
        for length, count in _DRAFT_LENGTH_BY_MATCH.items():
            if (at := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                return (tokens[at + length : at + length + count] * count)[:count]
        return []

    def _draft(self, engine: Engine, tokens: list[int], count: int) -> list[int]:
        sequence = self._sequence = self._sequence or engine.new_sequence()
        pairs = zip(sequence.tokens[self._confirmed :], tokens[self._confirmed : -1], strict=False)
        self._confirmed += [*(mine == real for mine, real in pairs), False].index(False)
        sequence.rewind(self._confirmed)
        sequence.snapshots.clear()
        uncached, found = tokens[len(sequence.tokens) :], list[int]()
        if len(tokens) + count > engine.plan.context or max(uncached) >= engine.plan.vocabulary:
            return []
        if len(uncached) > BATCH_ROWS:  # It catches up with a long prompt over several steps.
            engine.forward(Feed(sequence, uncached[:BATCH_ROWS], 0))
            return []
        for _ in range(count):
            found.append(int(engine.forward(Feed(sequence, found[-1:] or uncached))[0, : self._vocabulary].argmax()))
            if len(found) == 1 and sequence.rewind_reach < count - 1:
                sequence.snapshot()  # The state could not take back the draft tokens that it reads next.
        return found
