"""Propose draft tokens for speculative decoding, by prompt lookup, with a draft model or with the model's own head.

The model scores all draft tokens in one step, and each token is then sampled from its own logits, just as without them.
A draft token only decides whether the next row of logits can be used. So a reply is the same for any seed and
temperature, and for any number of draft tokens.
"""

import time
from dataclasses import dataclass

import numpy as np

from taut.errors import InputError
from taut.graph.executor import BATCH_ROWS
from taut.graph.lowering import with_selection
from taut.graph.plan import Plan
from taut.graph.steps import Project
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.generate.draft_policy import MATCH_LENGTHS, SPECULATION_ROWS, Acceptance, DraftPolicy
from taut.lm.generate.draft_vocabulary import Choice, DraftOutput, DraftVocabulary, likeliest
from taut.lm.generate.engine import Engine, Feed, StepRunner
from taut.lm.generate.head_engine import HeadEngine, HeadState
from taut.lm.models.source import Source
from taut.lm.state.sequence import Sequence
from taut.lm.text.prompts import Prompts


@dataclass(frozen=True)
class Speculation:
    """This says where draft tokens come from, besides the head of a `HeadEngine`."""

    lookup: bool = False
    draft: Engine | None = None

    @property
    def is_on(self) -> bool:
        return self.lookup or self.draft is not None


class TrimmedEngine(Engine):
    """This runs a draft model up to its output matrix, of which a `DraftVocabulary` then uses a part."""

    def __init__(self, plan: Plan, weights: Weights, device: Device, output: DraftOutput) -> None:
        *body, last = plan.steps
        StepRunner.__init__(self, with_selection(body), weights, device, [], [*last.inputs])
        self.plan, self.weights, self.output = plan, weights, output

    def hidden_states(self, *feeds: Feed) -> np.ndarray:
        hidden = np.empty((sum(feed.wanted for feed in feeds), self.output.whole.inputs), np.float32)
        self.run(feeds, [], [hidden])
        return hidden

    def forward(self, *feeds: Feed) -> np.ndarray:
        return self.output.whole.multiply(self.hidden_states(*feeds))


def trimmed_output(plan: Plan, weights: Weights, device: Device) -> DraftOutput | None:
    """Return a model's output matrix for drafting, if its logits are a plain product with it."""
    last = plan.steps[-1]
    if not isinstance(last, Project) or last.linears[0].bias:
        return None
    return DraftOutput.of(weights.matrix(last.linears[0]), device)


def open_draft(draft: Source, target: Source, device: Device) -> Engine:
    if not Prompts(draft).tokenizer.has_tokens_of(Prompts(target).tokenizer):
        raise InputError(
            f"The draft {draft.name} has other tokens than {target.name}. Give a smaller model of the same family."
        )
    if output := trimmed_output(draft.plan, draft.weights, device):
        return TrimmedEngine(draft.plan, draft.weights, device, output)
    return Engine(draft.plan, draft.weights, device)


class Drafter:
    """A drafter proposes the draft tokens of one reply."""

    def __init__(
        self, model: Engine, sequence: Sequence, speculation: Speculation, policy: DraftPolicy, prompt: list[int]
    ) -> None:
        """`sequence` is the reply's in the main `model`."""
        self._vocabulary, self._lookup, self._engine = model.plan.vocabulary, speculation.lookup, speculation.draft
        self._head = model if isinstance(model, HeadEngine) and not self._engine else None
        self._policy, self._main_sequence = policy, sequence
        self._text = ""  # Each token is one character, so that `rfind` can do the search.
        self._sequence: Sequence | None = None
        self._confirmed = 0  # This many tokens of the draft model's sequence are known to be right.
        self._found: list[tuple[int, Acceptance]] = []  # These were found last, whether or not they were proposed.
        output = self._engine.output if isinstance(self._engine, TrimmedEngine) else self._head and self._head.trimmed
        self._trimmed = DraftVocabulary(output, self._vocabulary, prompt) if output else None

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """Return the tokens that are worth checking after these, and at most `most`."""
        self._found = found = self._look_up(tokens, most) if self._lookup else []
        is_trusted = found and found[0][1].chance > self._policy.usual_chance
        if self._engine and not is_trusted and self._policy.starts_drafting():
            self._found = self._draft(self._engine, tokens, most) or found
        elif self._head and not is_trusted and self._policy.starts_drafting():
            self._found = self._draft_with_head(self._head, tokens[-1], most) or found
        return [token for token, _ in self._found[: self._policy.take_rows(_chances(self._found))]]

    def follow(self, token: int, logits: np.ndarray) -> None:
        """Learn from the reply's next token, and from the logits that it was sampled from."""
        if self._found:
            expected, acceptance = self._found.pop(0)
            acceptance.record(expected == token)
            if expected != token:
                self._found.clear()
        if self._trimmed:
            self._trimmed.follow(token, logits)

    def _look_up(self, tokens: list[int], most: int) -> list[tuple[int, Acceptance]]:
        """Return what followed the previous occurrence of the last tokens."""
        self._text += "".join(chr(token % 0x110000) for token in tokens[len(self._text) :])
        for length in reversed(MATCH_LENGTHS):
            if (at := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                following = (tokens[at + length : at + length + most] * most)[:most]
                return [(token, self._policy.of_match(length + ahead)) for ahead, token in enumerate(following)]
        return []

    def _draft(self, engine: Engine, tokens: list[int], most: int) -> list[tuple[int, Acceptance]]:
        sequence = self._sequence = self._sequence or engine.new_sequence()
        pairs = zip(sequence.tokens[self._confirmed :], tokens[self._confirmed : -1], strict=False)
        self._confirmed += [*(mine == real for mine, real in pairs), False].index(False)
        sequence.rewind(self._confirmed)
        sequence.snapshots.clear()
        uncached, most = tokens[len(sequence.tokens) :], min(most, engine.plan.context - len(tokens))
        if most <= 0 or max(uncached) >= engine.plan.vocabulary:
            return []
        if len(uncached) > BATCH_ROWS:  # It catches up with a long prompt over several steps.
            engine.forward(Feed(sequence, uncached[:BATCH_ROWS], 0))
            return []
        found: list[tuple[int, Acceptance]] = []
        while not found or (len(found) < most and self._policy.goes_on(_chances(found))):
            if len(found) == 1 and sequence.rewind_reach < most - 1:
                sequence.snapshot()  # The state could not take back the draft tokens that it reads next.
            start = time.perf_counter()
            token, confidence = self._choose(engine, Feed(sequence, uncached))
            if len(uncached) <= 2:
                self._policy.record_drafting(time.perf_counter() - start)
            found.append((token, self._policy.of_confidence(confidence)))
            uncached = [token]
        return found

    def _draft_with_head(self, engine: HeadEngine, last: int, most: int) -> list[tuple[int, Acceptance]]:
        found: list[tuple[int, Acceptance]] = []
        is_far_behind = len(self._main_sequence[HeadState].unread) > SPECULATION_ROWS
        start = time.perf_counter()

        def choose(hidden: np.ndarray) -> int | None:
            nonlocal start
            trimmed = self._trimmed
            token, confidence = trimmed.choose(hidden[0]) if trimmed else likeliest(engine.logits_of(hidden)[0])
            if found or not is_far_behind:
                self._policy.record_drafting(time.perf_counter() - start)
            found.append((token, self._policy.of_confidence(confidence)))
            goes_on, start = len(found) < most and self._policy.goes_on(_chances(found)), time.perf_counter()
            return token if goes_on else None

        engine.draft(self._main_sequence, last, choose)
        return found

    def _choose(self, engine: Engine, feed: Feed) -> Choice:
        if self._trimmed and isinstance(engine, TrimmedEngine):
            return self._trimmed.choose(engine.hidden_states(feed)[0])
        return likeliest(engine.forward(feed)[0, : self._vocabulary])


def _chances(found: list[tuple[int, Acceptance]]) -> list[float]:
    return [acceptance.chance for _, acceptance in found]
