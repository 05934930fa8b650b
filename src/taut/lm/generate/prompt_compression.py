"""Shorten a conversation's long messages with a small model, where that brings the first token sooner."""

import bisect
import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from taut.errors import InputError
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.opening import ModelName
from taut.lm.generate.passage_scorer import PassageScorer
from taut.lm.generate.prefix_cache import PrefixCache
from taut.lm.models.source import open_source
from taut.lm.state.sequence import shared_length
from taut.lm.text.chat import Messages, Rendered
from taut.lm.text.passages import GAP, Document
from taut.lm.text.prompts import ContextError, Prompts
from taut.store.hub import as_path

DEFAULT_KEEP = 0.5
SHORTEST_TOKENS = 512  # A shorter message is never compressed.
_ROLES = ("user", "tool")
_LEAST_SPEEDUP = 1.1  # A smaller gain is within the error of the rates, and is not worth the dropped text.
_PROBE_TOKENS = 64
_PROBE_LOGITS = 12  # About this many of a passage's tokens are its question's.
_REMEMBERED = 4096  # The outcomes of this many messages are kept, as a flag for each passage.
_REASONS = {
    "slow": "that would save no time, since on this machine the small model reads {small:,.0f} tokens a second and the "
    "large one {large:,.0f}",
    "cached": "the prefix cache has most of it already, or will have it for another prompt",
    "repeated": "its text came before with another question, and the prefix cache can serve more only if it is whole",
    "fits": "no passage has to go to reach the share to keep",
}


class Rates(NamedTuple):
    """These are the prefill rates on this machine, in tokens per second."""

    small: float
    large: float


@dataclass(frozen=True)
class Outcome:
    """This says what became of one long message."""

    index: int
    tokens: int
    kept_tokens: int
    passages: int
    dropped: list[str]
    reason: str  # If the message was left whole, this is one word for why.
    is_new: bool = True  # An earlier call has not reported it already.

    def told(self, rates: Rates) -> str:
        if not self.dropped:
            why = _REASONS[self.reason].format(**rates._asdict())
            return f"Message {self.index + 1}, of {self.tokens:,} tokens, was not compressed: {why}."
        return (
            f"Message {self.index + 1} was compressed from {self.tokens:,} to {self.kept_tokens:,} tokens: the model "
            f"does not see {len(self.dropped)} of its {self.passages} passages."
        )


class Compressed(NamedTuple):
    messages: Messages
    outcomes: list[Outcome]


class _Choice(NamedTuple):
    kept: Sequence[bool]
    reason: str = ""


@dataclass(frozen=True)
class _Long:
    """This is a message that is long enough to compress."""

    index: int
    document: Document
    question: str
    tokens: int
    key: bytes  # This identifies the text and its question.
    text_key: bytes  # This identifies the prefix that the cache could share with another question.


def check_options(compressor: ModelName | None, keep: object) -> float:
    """Check `compress_prompt` and `compress_keep`, and return the share of a message to keep."""
    if compressor is not None:
        as_path("compress_prompt", compressor)
    if keep is None:
        return DEFAULT_KEEP
    if compressor is None:
        raise InputError("compress_keep has no use without compress_prompt. Name a small model there, or leave it out.")
    if isinstance(keep, bool) or not isinstance(keep, int | float) or not 0 < keep < 1:
        raise InputError(f"compress_keep is {keep!r:.40}; give a share between 0 and 1, such as {DEFAULT_KEEP}.")
    return keep


class PromptCompressor:
    """Any thread may use a compressor. A message keeps the form that it was first given, so its cache stays valid."""

    def __init__(
        self,
        small: ModelName,
        large: Engine,
        prompts: Prompts,
        keep: float = DEFAULT_KEEP,
        *,
        context: int | None = None,
        private: bool = False,
    ) -> None:
        """Open the small model, and time both. `prompts` are the large one's, and `context` may lower its own."""
        if prompts.template is None:
            raise InputError("compress_prompt shortens messages, and the model has no chat template. Leave it out.")
        self._scorer = PassageScorer(open_source(small, private=private), large.device)
        self._prompts, self._context, self._keep = prompts, context or large.plan.context, keep
        self.rates = Rates(_prefill_rate(self._scorer.engine, _PROBE_LOGITS, 3), _prefill_rate(large, 1, 1))
        self._lock = threading.Lock()
        self._choices: OrderedDict[bytes, _Choice] = OrderedDict()

    def compress(
        self, messages: Messages, render: Callable[[Messages], str | Rendered], cached: Callable[[list[int]], int]
    ) -> Compressed:
        """Return the messages that the large model should read.

        `render` applies the chat template, and `cached` says how many tokens of a prompt need no prefill.
        """
        self.checked(render(messages))
        texts, shown = [*map(_text_of, messages)], [*messages]
        outcomes, new = [], []

        def apply(long: _Long, choice: _Choice) -> Outcome:
            dropped = [text for text, kept in zip(long.document.passages, choice.kept, strict=True) if not kept]
            text = long.document.with_only(choice.kept)
            if dropped:
                shown[long.index] = {**messages[long.index], "content": text}
            return Outcome(long.index, long.tokens, self._count(text), len(choice.kept), dropped, choice.reason)

        for long in filter(None, (self._long(messages, texts, index) for index in range(len(messages)))):
            if choice := self._recall(long.key):
                outcomes.append(replace(apply(long, choice), is_new=False))
            else:
                new.append(long)
        if new:
            tokens = self._prompts.encode(render(shown))
            if len(tokens) - (1 - self._keep) * sum(long.tokens for long in new) >= self._context:
                return Compressed(shown, outcomes)  # The caller refuses it, without waiting for the small model.
            uncached, must = len(tokens) - cached(tokens), len(tokens) >= self._context
            for long in new:
                later = sum(self._count(_text_of(message)) for message in shown[long.index + 1 :])
                choice = self._choose(long, min(long.tokens, max(0, uncached - later)), must=must)
                self._remember(long.text_key, choice)
                outcomes.append(apply(long, self._remember(long.key, choice)))
        return Compressed(shown, sorted(outcomes, key=lambda outcome: outcome.index))

    def checked(self, prompt: str | Rendered) -> list[int]:
        """Return a whole prompt's tokens, unless it is far too long to fit even when compressed."""
        try:
            return self._prompts.encode(prompt, int(self._context / self._keep))
        except ContextError:
            return self._prompts.encode(prompt, self._context)  # This raises it with the real context's length.

    def _count(self, text: str) -> int:
        return len(self._prompts.tokenizer.encode(text, add_special_tokens=False))

    def _long(self, messages: Messages, texts: list[str], index: int) -> _Long | None:
        if messages[index]["role"] not in _ROLES or (tokens := self._count(texts[index])) < SHORTEST_TOKENS:
            return None
        document = Document.of(texts[index])
        asker = _asker_of(messages, index)
        question = (document if asker == index else Document.of(texts[asker])).question
        shared = _digest(*texts[:index], document.opening, *document.passages[:-1], "")
        return _Long(index, document, question, tokens, _digest(texts[index], question), shared)

    def _choose(self, long: _Long, uncached: int, *, must: bool) -> _Choice:
        inputs, asked = self._scorer.inputs(long.document.passages, long.question)
        if not must and (reason := self._why_not(long, uncached, sum(map(len, inputs)))):
            return _Choice([True] * len(inputs), reason)
        kept = self.select(long.document, self._scorer.scores(inputs, asked))
        return _Choice(kept, "fits" if all(kept) else "")

    def _why_not(self, long: _Long, uncached: int, scored: int) -> str:
        """Say why compressing would not save time, if it would not."""
        compressing = _LEAST_SPEEDUP * (scored / self.rates.small + self._keep * long.tokens / self.rates.large)
        if compressing > long.tokens / self.rates.large:
            return "slow"
        if compressing > uncached / self.rates.large:
            return "cached"
        return "repeated" if self._recall(long.text_key) else ""

    def select(self, document: Document, scores: np.ndarray) -> list[bool]:
        """Keep the best passage, and then the next best that fit in the share, counting the edges and the marks."""
        sizes, mark = np.array([*map(self._count, document.passages)]), self._count(f" {GAP}\n")
        edges = self._count(document.opening + document.ending)
        room = self._keep * (edges + sizes.sum()) - edges
        kept = np.zeros(len(sizes), bool)
        for rank, index in enumerate(np.argsort(-scores, kind="stable")):
            kept[index] = True
            gaps = np.count_nonzero(~kept & np.append(kept[1:], True))
            kept[index] = not rank or sizes[kept].sum() + gaps * mark <= room
        return [*map(bool, kept)]

    def _recall(self, key: bytes) -> _Choice | None:
        with self._lock:
            if key in self._choices:
                self._choices.move_to_end(key)
            return self._choices.get(key)

    def _remember(self, key: bytes, choice: _Choice) -> _Choice:
        """Return the choice that stands, which is another thread's if that came first."""
        with self._lock:
            while len(self._choices) >= 2 * _REMEMBERED:
                self._choices.popitem(last=False)
            return self._choices.setdefault(key, choice)


def cached_length(prefixes: PrefixCache, prompt: list[int]) -> int:
    """Return how much of the prompt an idle or offloaded conversation starts with. Any thread may ask."""
    held = [idle.tokens for idle in [*prefixes.idle]]
    held += [entry.tokens for entry in [*prefixes.offloading.store.entries]] if prefixes.offloading else []
    wanted = np.array(prompt, np.int32)
    return max((shared_length(tokens, wanted) for tokens in held), default=0)


def shared_in_batch(batch: Sequence[list[int]], prompt: list[int]) -> int:
    """Return how much of the prompt another one of its batch starts with. The batch is sorted."""
    at = bisect.bisect_left(batch, prompt)
    neighbours = [*batch[max(0, at - 1) : at], *batch[at + 1 : at + 2]]
    return max((shared_length(np.array(other), np.array(prompt)) for other in neighbours), default=0)


def _prefill_rate(engine: Engine, wanted: int, repetitions: int) -> float:
    tokens = [index % engine.plan.vocabulary for index in range(min(_PROBE_TOKENS, engine.plan.context))]
    engine.forward(Feed(engine.new_sequence(), tokens[:1]))  # The first pass also maps the weights.
    start = time.perf_counter()
    engine.forward(*(Feed(engine.new_sequence(), tokens, min(wanted, len(tokens))) for _ in range(repetitions)))
    return repetitions * len(tokens) / (time.perf_counter() - start)


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _asker_of(messages: Messages, index: int) -> int:
    """Return which message asks about this one: the user's last before the next reply. Later turns do not change it."""
    end = next((at for at in range(index, len(messages)) if messages[at]["role"] == "assistant"), len(messages))
    return next((at for at in reversed(range(end)) if messages[at]["role"] == "user"), index)


def _digest(*texts: str) -> bytes:
    return hashlib.sha256(ascii(texts).encode()).digest()
