"""Generate one reply: logits go in, and events with text come out."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from taut.lm.generate.reply_parser import Parts, ReplyParser
from taut.lm.generate.sampling import Sampler
from taut.lm.text.reply import FinishReason, ReplyText

if TYPE_CHECKING:
    from taut.lm.generate.grammar import Constraint


@dataclass(frozen=True, slots=True)
class Scored:
    """This is a token with the model's own log-probabilities, before any penalty, temperature or grammar."""

    token: int
    logprob: float | None  # A prompt's first token has none.
    likeliest: list[tuple[int, float]]
    offset: int = 0  # The token starts at this character of the reply's text.


@dataclass(slots=True)
class Event:
    """An event is the next part of a reply. The last one has a `finish` or an `error`."""

    parts: Parts = field(default_factory=Parts)
    scored: list[Scored] = field(default_factory=list)
    finish: FinishReason | None = None
    error: BaseException | None = None

    @classmethod
    def joined(cls, events: list["Event"]) -> "Event":
        parts = [event.parts for event in events]
        content, reasoning = "".join(part.content for part in parts), "".join(part.reasoning for part in parts)
        whole = Parts(content, reasoning, [call for part in parts for call in part.calls])
        return cls(whole, [scored for event in events for scored in event.scored], events[-1].finish)


def score_token(logits: np.ndarray, token: int, count: int, offset: int = 0) -> Scored:
    """Return the log-probabilities of the token and of the `count` likeliest ones."""
    shifted = np.nan_to_num(logits - logits.max(), nan=-9999, neginf=-9999)
    shifted -= np.log(np.exp(np.maximum(shifted, -80)).sum(dtype=np.float64))
    count = min(count, len(logits))
    best = np.argpartition(-shifted, count - 1)[:count].tolist() if count else []
    best.sort(key=lambda at: (-shifted[at], at))
    return Scored(token, float(shifted[token]), [(at, float(shifted[at])) for at in best], offset)


def ignore(event: Event) -> None:
    pass


class Client:
    """A client reads the replies to one request. The scheduler shares the batch evenly among clients."""

    wants_pieces = True  # If not, a reply may be one event, at its end.

    @property
    def notices_pauses(self) -> bool:
        """Say whether the pieces are read as they come, so that prefill should be paced around them."""
        return self.wants_pieces

    @property
    def is_behind(self) -> bool:
        """Say whether so much is unread that the replies should pause."""
        return False


@dataclass(eq=False)
class Generation:
    """A generation is one reply in progress. The scheduler owns it once submitted; any thread may set `cancelled`."""

    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    reply: ReplyText
    parser: ReplyParser
    client: Client
    constraint: "Constraint | None" = None
    top_logprobs: int | None = None  # With None, no token is scored.
    scores_prompt: bool = False

    def __post_init__(self) -> None:
        self.prompt_scores = [Scored(self.prompt[0], None, [])] if self.scores_prompt else []
        self.send: Callable[[Event], None] = ignore
        self.cached_tokens = 0
        # By time.perf_counter, these are when the reply was asked for, and when its first and its latest token came.
        self.asked_at = self.first_token_at = self.last_token_at = time.perf_counter()
        self.cancelled = False
        self.outcome: str | None = None  # This becomes a finish reason, or "error".
        self._unsent: deque[tuple[int, Scored]] = deque()  # Each has its offset in the text with special tokens.
        self._sent_characters = 0
        # Each step pushes the tokenizer out of the CPU's caches, so decoding all tokens at the end is much cheaper.
        watches_text = self.reply.has_stops or self.parser.limits_calls or self.top_logprobs is not None
        self._decodes_last = not (self.client.wants_pieces or watches_text)

    @cached_property
    def tokens(self) -> list[int]:
        """Return the prompt and the reply. The copy is made late, since a request's choices may never be queued."""
        return [*self.prompt]

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def unscored(self) -> int:
        """Return how many tokens of the prompt still need their log-probabilities."""
        return len(self.prompt) - len(self.prompt_scores) if self.scores_prompt else 0

    def take(self, logits: np.ndarray, position: int) -> None:
        """Use the logits that follow the token at `position`. If that is the last token, sample the next."""
        if position + 1 == len(self.prompt_scores) and self.unscored:
            self.prompt_scores.append(score_token(logits, self.prompt[position + 1], self.top_logprobs or 0))
        elif position + 1 == len(self.tokens) and not self.max_tokens:
            self.finish("length")
        elif position + 1 == len(self.tokens):
            token = self.sampler.choose(logits, self.tokens, self.constraint.allowed() if self.constraint else None)
            if self.top_logprobs is not None and token not in self.reply.end_tokens:
                scored = score_token(logits, token, self.top_logprobs, self.reply.shown_characters)
                self._unsent.append((self.reply.characters, scored))
            self._add(token)

    def replay(self, tokens: Iterable[int]) -> None:
        """Add the tokens that an equal generation has sampled, with the same events but no log-probabilities."""
        for token in tokens:
            self.sampler.replay(token)
            self._add(token)

    def _add(self, token: int) -> None:
        self.tokens.append(token)
        self.last_token_at = time.perf_counter()
        if self.generated == 1:
            self.first_token_at = self.last_token_at
        ends = token in self.reply.end_tokens
        if self.constraint and not ends:
            self.constraint.take(token)
            ends = self.constraint.is_complete
        is_full = len(self.tokens) - len(self.prompt) == self.max_tokens
        if not self._decodes_last:
            text = self.reply.add(token)
        elif ends or is_full:
            text = "".join(map(self.reply.add, self.tokens[len(self.prompt) :]))
        else:
            return
        if ends or is_full or self.reply.is_cut:
            self.finish("stop" if ends else "length", text)
        elif text:
            event = self._event(text)
            if self.parser.has_all_calls:
                event.finish = self.outcome = "stop"
            if event.parts or event.scored or event.finish:
                self.send(event)

    def _event(self, text: str, *, is_last: bool = False) -> Event:
        """Make an event of the text. A token's scores wait for its text, so that they give no stop string away."""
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

    def fail(self, error: BaseException) -> None:
        if not self.outcome:
            self.outcome = "error"
            self.send(Event(error=error))
