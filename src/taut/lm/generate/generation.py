"""One reply in progress: logits go in, and text comes out."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from taut.lm.generate.grammar import Constraint
from taut.lm.generate.sampling import Sampler
from taut.lm.server.errors import ApiError
from taut.lm.server.parsing import Parts, ReplyParser
from taut.lm.text.reply import FinishReason, ReplyText

MOST_UNREAD_EVENTS = 256


@dataclass(frozen=True, slots=True)
class Scored:
    """By the model's own probabilities, before any penalty, temperature or grammar."""

    token: int
    logprob: float | None  # None for a prompt's first token.
    likeliest: list[tuple[int, float]]
    offset: int = 0  # In the reply's text.


@dataclass
class Event:
    parts: Parts = field(default_factory=Parts)
    scored: list[Scored] = field(default_factory=list)
    finish: FinishReason | None = None
    error: ApiError | None = None

    @classmethod
    def joined(cls, events: list["Event"]) -> "Event":
        parts = [event.parts for event in events]
        content, reasoning = "".join(part.content for part in parts), "".join(part.reasoning for part in parts)
        whole = Parts(content, reasoning, [call for part in parts for call in part.calls])
        return cls(whole, [scored for event in events for scored in event.scored], events[-1].finish)


def score_token(logits: np.ndarray, token: int, count: int, offset: int = 0) -> Scored:
    shifted = np.nan_to_num(logits - logits.max(), nan=-9999, neginf=-9999)
    shifted -= np.log(np.exp(np.maximum(shifted, -80)).sum(dtype=np.float64))
    count = min(count, len(logits))
    best = (
        sorted(np.argpartition(-shifted, count - 1)[:count].tolist(), key=lambda at: (-shifted[at], at))
        if count
        else []
    )
    return Scored(token, float(shifted[token]), [(at, float(shifted[at])) for at in best], offset)


def ignore(event: Event) -> None:
    pass


@dataclass(eq=False)
class Client:
    """What the replies to one request share. Each count is written by one thread."""

    posted: int = 0
    written: int = 0

    @property
    def is_behind(self) -> bool:
        return self.posted - self.written > MOST_UNREAD_EVENTS


@dataclass(eq=False)
class Generation:
    """The scheduler's thread has it once it is submitted; any thread may set `cancelled`."""

    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    reply: ReplyText
    parser: ReplyParser
    client: Client
    constraint: Constraint | None = None
    top_logprobs: int | None = None  # None gives no probabilities at all.
    scores_prompt: bool = False
    bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_scores = [Scored(self.prompt[0], None, [])] if self.scores_prompt else []
        self.send: Callable[[Event], None] = ignore
        self.cached_tokens = 0
        self.cancelled = False
        self.outcome: str | None = None
        self._counts: Counter[int] = Counter()
        self._unsent: deque[tuple[int, Scored]] = deque()  # With their places in the text that has special tokens.
        self._sent_characters = 0

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and the reply. The prompt is copied only once the reply is in the scheduler's bounded queue."""
        return [*self.prompt]

    @property
    def finished(self) -> bool:
        return self.outcome is not None

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def unscored(self) -> int:
        """Tokens of the prompt."""
        return len(self.prompt) - len(self.prompt_scores) if self.scores_prompt else 0

    def take(self, logits: np.ndarray, position: int) -> None:
        """The logits that follow the token at `position`. They add a token only if that one is the last."""
        if position + 1 == len(self.prompt_scores) and self.unscored:
            self.prompt_scores.append(score_token(logits, self.prompt[position + 1], self.top_logprobs or 0))
        elif position + 1 == len(self.tokens) and self.generated < self.max_tokens:
            self._add(logits)
        elif position + 1 == len(self.tokens):
            self.finish("length")

    def _add(self, logits: np.ndarray) -> None:
        token = self.sampler.choose(self._adjusted(logits), self.tokens)
        self.tokens.append(token)
        self._counts[token] += 1
        ends = token in self.reply.end_tokens
        if self.constraint and not ends:
            self.constraint.take(token)
        if self.top_logprobs is not None and not ends:
            scored = score_token(logits, token, self.top_logprobs, self.reply.shown_characters)
            self._unsent.append((self.reply.characters, scored))
        text = self.reply.add(token)
        if self.reply.stopped or (self.constraint and self.constraint.is_complete):
            self.finish("stop", text)
        elif self.generated == self.max_tokens:
            self.finish("length", text)
        elif text:
            event = self._event(text)
            if self.parser.has_all_calls:
                event.finish = self.outcome = "stop"
            if event.parts or event.scored or event.finish:
                self.send(event)

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        penalizes = self.presence_penalty or self.frequency_penalty
        if not (self.bias or penalizes or self.constraint):
            return logits
        logits = logits.copy()
        logits[[*self.bias]] += np.array([*self.bias.values()], np.float32)
        if penalizes:
            logits[[*self._counts]] -= self.presence_penalty + self.frequency_penalty * np.array(
                [*self._counts.values()]
            )
        if self.constraint:
            logits[~self.constraint.allowed()] = -np.inf
        return logits

    def _event(self, text: str, *, is_last: bool = False) -> Event:
        """A token's probabilities wait for its text, so that they give no stop string away."""
        self._sent_characters += len(text)
        event, everything = Event(self.parser.add(text, is_last=is_last)), is_last and not self.reply.is_cut
        while self._unsent and (everything or self._unsent[0][0] < self._sent_characters):
            event.scored.append(self._unsent.popleft()[1])
        return event

    def finish(self, reason: FinishReason, text: str = "") -> None:
        text += self.reply.rest()
        event = self._event(text, is_last=True)
        event.finish = self.outcome = "stop" if self.reply.stopped else reason
        self.send(event)

    def fail(self, error: ApiError) -> None:
        if not self.finished:
            self.outcome = "error"
            self.send(Event(error=error))
