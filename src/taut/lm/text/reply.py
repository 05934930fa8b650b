"""Turn a stream of tokens into a stream of text."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from taut.errors import InputError
from taut.lm.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]
_CONTEXT_TOKENS = 16
_MOST_PENDING = 64  # More tokens than this cannot be part of one character, and would be slow to decode repeatedly.


class Detokenizer:
    """This decodes each token in the context that decides its spacing, and holds back an incomplete character."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._context = list(context[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if (not text or text.endswith("\N{REPLACEMENT CHARACTER}")) and len(self._pending) < _MOST_PENDING:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        before, after = self._tokenizer.decode(self._context), self._tokenizer.decode(self._context + self._pending)
        return after[len(before) :] if after.startswith(before) else self._tokenizer.decode(self._pending)


def partial_match(text: str, marker: str) -> int:
    """Return where the end of the text could be the start of the marker, or else the text's length."""
    starts = range(max(0, len(text) - len(marker)), len(text))
    return next((at for at in starts if marker.startswith(text[at:])), len(text))


class StopStrings:
    """This passes text on as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: str | Sequence[str] | None) -> None:
        listed = [] if stops is None else [stops] if isinstance(stops, str) else stops
        if not isinstance(listed, Sequence) or not all(isinstance(stop, str) and stop for stop in listed):
            raise InputError(f"stop is {stops!r:.80}; give a string that is not empty, or a list of them.")
        self.stops = list(listed)
        self.held = ""
        self.found = False

    def add(self, text: str) -> str:
        if not self.stops:
            return text
        text = self.held + text
        # The match that ends first wins, so that the cut does not depend on how the text was split.
        if matches := [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.held, self.found = "", True
            return text[: min(matches)[1]]
        cut = min(partial_match(text, stop) for stop in self.stops)
        self.held = text[cut:]
        return text[:cut]


class Thought(str):
    """This is a piece of a reply's reasoning, without its markers."""


@dataclass
class ReplyStats:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # This many of the prompt's tokens came from the prefix cache.
    reply_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0  # This many of the draft tokens were right.
    compression_seconds: float = 0
    prompt_seconds: float = 0  # The first token took this long, after any compression.
    reply_seconds: float = 0  # The other tokens took this long.


class Reply(Iterator[str]):
    """A reply yields pieces of text as they are generated. Once they end, `finish_reason` is "stop" or "length".

    `stats` has its counts of tokens and its times so far. `dropped` maps the index of each message that prompt
    compression shortened to the passages that the model does not see.
    """

    def __init__(
        self,
        pieces: Generator[str, None, FinishReason],
        stats: ReplyStats | None = None,
        dropped: dict[int, list[str]] | None = None,
    ) -> None:
        self._pieces = pieces
        self.stats, self.dropped = stats or ReplyStats(), dropped or {}
        self.finish_reason: FinishReason | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.finish_reason = self.finish_reason or end.value
            raise

    def close(self) -> None:
        """Stop generating."""
        self._pieces.close()


class ReplyText:
    """This decodes tokens until one ends the reply or a stop string appears.

    Its text spells out special tokens, so that stops and markers can match them. `shown` then takes them out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int],
        end_tokens: frozenset[int],
        stops: StopStrings,
        kept: str = "",
    ) -> None:
        """Start a reply that continues the text of `context`. Special tokens in `kept` are shown too."""
        self.end_tokens, self._stops, self._kept = end_tokens, stops, kept
        self._special = tokenizer.hidden_tokens
        self._detokenizer = Detokenizer(tokenizer, context)
        self._hidden: deque[tuple[int, int]] = deque()
        self._ended = False
        self.characters = 0  # The text so far has this length.
        self.shown_characters = 0

    @property
    def has_stops(self) -> bool:
        return bool(self._stops.stops)

    @property
    def is_cut(self) -> bool:
        return self._stops.found

    @property
    def stopped(self) -> bool:
        return self._ended or self._stops.found

    def add(self, token: int) -> str:
        self._ended = token in self.end_tokens
        if self._ended:
            return ""
        text = self._special.get(token) or self._detokenizer.add(token)
        if token in self._special and text not in self._kept:
            self._hidden.append((self.characters, self.characters + len(text)))
        else:
            self.shown_characters += len(text)
        self.characters += len(text)
        return self._stops.add(text)

    def rest(self) -> str:
        """Return what was held back, once the reply has ended."""
        return "" if self._stops.found else self._stops.add(self._detokenizer.rest()) + self._stops.held

    def is_spelt_out(self, token: str, start: int) -> bool:
        """Say whether the text at `start` only looks like this special token. Pieces must come in order."""
        return bool(self.shown(token, start)) and token in self._special.values()

    def shown(self, text: str, start: int) -> str:
        """Remove the special tokens from the piece of text that begins at `start`. Pieces must come in order."""
        if not self._hidden:
            return text
        while self._hidden and self._hidden[0][1] <= start:
            self._hidden.popleft()
        pieces, at = [], 0
        for first, last in self._hidden:
            if first >= start + len(text):
                break
            pieces.append(text[at : max(0, first - start)])
            at = last - start
        return "".join(pieces) + text[at:]
