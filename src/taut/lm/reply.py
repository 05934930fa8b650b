"""Turning a stream of tokens into a stream of text."""

from collections.abc import Generator, Iterator, Sequence
from typing import Literal

from taut.errors import InputError
from taut.lm.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


class Detokenizer:
    """Decodes each token after the ones before it, which decide its spacing, and holds back half a character."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._context = list(context)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        before, after = self._tokenizer.decode(self._context), self._tokenizer.decode(self._context + self._pending)
        return after[len(before) :] if after.startswith(before) else self._tokenizer.decode(self._pending)


class StopStrings:
    """Passes text on as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: str | Sequence[str] | None) -> None:
        listed = [] if stops is None else [stops] if isinstance(stops, str) else stops
        if not isinstance(listed, Sequence) or not all(isinstance(stop, str) and stop for stop in listed):
            raise InputError(f"stop is {stops!r:.80}; give a string that is not empty, or a list of them.")
        self._stops = list(listed)
        self.held = ""
        self.found = False

    def add(self, text: str) -> str:
        text = self.held + text
        # The match that ends first wins, so that the cut does not depend on how the text was split.
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.found = "", True
            return text[: min(matches)[1]]
        unsure = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(unsure, len(text))
        self.held = text[cut:]
        return text[:cut]


class Reply(Iterator[str]):
    """Pieces of text as they are generated. Once they end, `finish_reason` is "stop" or "length"."""

    def __init__(self, pieces: Generator[str, None, FinishReason]) -> None:
        self._pieces = pieces
        self.finish_reason: FinishReason | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.finish_reason = self.finish_reason or end.value
            raise

    def close(self) -> None:
        """Stops generating."""
        self._pieces.close()


class ReplyText:
    """Takes tokens until one ends the reply or a stop string appears."""

    def __init__(self, end_tokens: frozenset[int], detokenizer: Detokenizer, stops: StopStrings) -> None:
        self.end_tokens, self._detokenizer, self._stops = end_tokens, detokenizer, stops
        self._ended = False
        self.decoded_characters = 0

    @property
    def is_cut(self) -> bool:
        return self._stops.found

    @property
    def stopped(self) -> bool:
        return self._ended or self._stops.found

    def add(self, token: int) -> str:
        self._ended = token in self.end_tokens
        text = "" if self._ended else self._detokenizer.add(token)
        self.decoded_characters += len(text)
        return self._stops.add(text)

    def rest(self) -> str:
        """What was held back; for the end."""
        return "" if self._stops.found else self._stops.add(self._detokenizer.rest()) + self._stops.held


def text_pieces(tokens: Generator[int, None, None], reply: ReplyText) -> Generator[str, None, FinishReason]:
    try:
        for token in tokens:
            if text := reply.add(token):
                yield text
            if reply.stopped:
                break
    finally:
        tokens.close()
    if text := reply.rest():
        yield text
    return "stop" if reply.stopped else "length"
