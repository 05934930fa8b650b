"""Propose draft tokens for speculative decoding, by prompt lookup, with a draft model or with the model's own head.

The model scores all draft tokens in one step, and each token is then sampled from its own logits, just as without them.
A draft token only decides whether the next row of logits can be used. So a reply is the same for any seed and
temperature, and for any number of draft tokens.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from taut.errors import InputError
from taut.graph.executor import BATCH_ROWS
from taut.graph.lowering import with_selection
from taut.graph.plan import Plan
from taut.graph.steps import Project
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.generate.draft_policy import MATCH_LENGTHS, SPECULATION_ROWS, Acceptance, DraftPolicy
from taut.lm.generate.draft_vocabulary import DraftOutput, DraftVocabulary, likeliest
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

    def is_on(self, model: Engine) -> bool:
        return self.lookup or self.draft is not None or isinstance(model, HeadEngine)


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


# This is given a draft's hidden state if that has a trimmed output, and else its logits. It returns the token to go on
# with, or None to stop.
_Choose = Callable[[np.ndarray], int | None]


class _Draft(Protocol):
    """A draft model or a head predicts the next tokens of one reply."""

    trimmed: DraftOutput | None

    def is_behind(self, tokens: list[int]) -> bool:
        """Say whether it has so much to read first that its time is no guide to that of other draft tokens."""

    def predict(self, tokens: list[int], most: int, choose: _Choose) -> None:
        """Call `choose` for each token that follows these, if it can. That stops after `most` at the latest."""


class _DraftModel:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._sequence = engine, engine.new_sequence()
        self._confirmed = 0  # This many tokens of the sequence are known to be right.
        self.trimmed = engine.output if isinstance(engine, TrimmedEngine) else None
        self._run = engine.hidden_states if isinstance(engine, TrimmedEngine) else engine.forward

    def _unread(self, tokens: list[int]) -> list[int]:
        """Forget the draft tokens that were wrong, and return the tokens that are left to read."""
        sequence = self._sequence
        pairs = zip(sequence.tokens[self._confirmed :], tokens[self._confirmed : -1], strict=False)
        self._confirmed += [*(mine == real for mine, real in pairs), False].index(False)
        sequence.rewind(self._confirmed)
        sequence.snapshots.clear()
        return tokens[len(sequence.tokens) :]

    def is_behind(self, tokens: list[int]) -> bool:
        return len(self._unread(tokens)) > 2

    def predict(self, tokens: list[int], most: int, choose: _Choose) -> None:
        plan, sequence, unread = self._engine.plan, self._sequence, self._unread(tokens)
        if len(tokens) >= plan.context or max(unread) >= plan.vocabulary:
            return
        if len(unread) > BATCH_ROWS:  # It catches up with a long prompt over several steps.
            self._run(Feed(sequence, unread[:BATCH_ROWS], 0))
            return
        while len(sequence.tokens) + len(unread) < plan.context:
            if len(sequence.tokens) == len(tokens) and sequence.rewind_reach < most - 1:
                sequence.snapshot()  # The state could not take back the draft tokens that it reads next.
            if (token := choose(self._run(Feed(sequence, unread))[0])) is None:
                return
            unread = [token]


class _Head:
    def __init__(self, engine: HeadEngine, sequence: Sequence) -> None:
        self._engine, self._sequence, self.trimmed = engine, sequence, engine.trimmed

    def is_behind(self, tokens: list[int]) -> bool:
        return len(self._sequence[HeadState].unread) > SPECULATION_ROWS

    def predict(self, tokens: list[int], most: int, choose: _Choose) -> None:
        engine = self._engine
        engine.draft(
            self._sequence, tokens[-1], lambda hidden: choose((hidden if self.trimmed else engine.logits_of(hidden))[0])
        )


class Drafter:
    """A drafter proposes the draft tokens of one reply."""

    def __init__(
        self, model: Engine, sequence: Sequence, speculation: Speculation, policy: DraftPolicy, prompt: list[int]
    ) -> None:
        """`sequence` is the reply's in the main `model`."""
        self._vocabulary, self._lookup, self._policy = model.plan.vocabulary, speculation.lookup, policy
        self._draft: _Draft | None = None
        if speculation.draft:
            self._draft = _DraftModel(speculation.draft)
        elif isinstance(model, HeadEngine):
            self._draft = _Head(model, sequence)
        output = self._draft.trimmed if self._draft else None
        self._trimmed = DraftVocabulary(output, self._vocabulary, prompt) if output else None
        self._text = ""  # Each token is one character, so that `rfind` can do the search.
        self._found: list[tuple[int, Acceptance]] = []  # These were found last, whether or not they were proposed.

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """Return the tokens that are worth checking after these, and at most `most`."""
        self._found = found = self._look_up(tokens, most) if self._lookup else []
        is_trusted = found and found[0][1].chance > self._policy.usual_chance
        if self._draft and not is_trusted and self._policy.starts_drafting():
            self._found = self._predict(self._draft, tokens, most) or found
        return [token for token, _ in self._found[: self._policy.take_rows(_chances(self._found))]]

    def follow(self, token: int, logits: np.ndarray) -> None:
        """Learn from the reply's next token, and from the logits that it was sampled from."""
        if self._found:
            expected, acceptance = self._found.pop(0)
            acceptance.record(expected == token)
            if expected != token:
                self._found.clear()
        if self._trimmed and not self._policy.is_resting:
            self._trimmed.follow(token, logits)

    def _look_up(self, tokens: list[int], most: int) -> list[tuple[int, Acceptance]]:
        """Return what followed the previous occurrence of the last tokens."""
        self._text += "".join(chr(token % 0x110000) for token in tokens[len(self._text) :])
        for length in reversed(MATCH_LENGTHS):
            if (at := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                following = (tokens[at + length : at + length + most] * most)[:most]
                return [(token, self._policy.of_match(length + ahead)) for ahead, token in enumerate(following)]
        return []

    def _predict(self, draft: _Draft, tokens: list[int], most: int) -> list[tuple[int, Acceptance]]:
        found: list[tuple[int, Acceptance]] = []
        is_behind, start = draft.is_behind(tokens), time.perf_counter()

        def choose(row: np.ndarray) -> int | None:
            nonlocal start
            token, confidence = self._trimmed.choose(row) if self._trimmed else likeliest(row[: self._vocabulary])
            if found or not is_behind:
                self._policy.record_drafting(time.perf_counter() - start)
            found.append((token, self._policy.of_confidence(confidence)))
            goes_on, start = len(found) < most and self._policy.goes_on(_chances(found)), time.perf_counter()
            return token if goes_on else None

        draft.predict(tokens, most, choose)
        return found


def _chances(found: list[tuple[int, Acceptance]]) -> list[float]:
    return [acceptance.chance for _, acceptance in found]
