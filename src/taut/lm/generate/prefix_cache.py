"""Start a prompt from the longest prefix of it that is cached already, live or offloaded."""

import time
import weakref
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from taut.kernels.device import PAGE_SLOTS
from taut.lm.generate.engine import Engine
from taut.lm.state.sequence import Sequence, shared_length

if TYPE_CHECKING:
    from taut.lm.state.kvtc import Codec
    from taut.lm.state.prompt_store import Entry, PromptStore

_Result = TypeVar("_Result")
Work = Generator[None, None, None]  # It pauses after each chunk, so that the caller can do something else.


def run_through(work: Generator[None, None, _Result]) -> _Result:
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Offloading:
    """Idle sequences are compressed by the codec and kept in the store."""

    codec: "Codec"
    store: "PromptStore"

    def restore(self, entry: "Entry", sequence: Sequence, length: int) -> Work:
        try:
            yield from self.codec.restore(self.store.load(entry), sequence, length)
        except ValueError:
            sequence.rewind(0)
            self.store.discard(entry)


@dataclass(frozen=True, eq=False)
class Idle:
    sequence: Sequence
    tokens: np.ndarray
    since: float


class Start(NamedTuple):
    sequence: Sequence
    restoring: Work | None  # This restores the sequence's prefix, if that was offloaded.
    shared: int  # An earlier prompt has this many tokens in common, though the state may not be there for them all.


def _furthest(candidates: list[tuple[int, Sequence]]) -> tuple[int, Sequence | None]:
    """Choose the sequence that can keep the most of the prefix that it shares, and return how much that is."""
    length, best = 0, None
    for shared, sequence in sorted(candidates, key=itemgetter(0), reverse=True):
        if shared > length and (kept := sequence.rewind_point(shared)) > length:
            length, best = kept, sequence
    return length, best


class PrefixCache:
    """Sharing a live prefix changes no logit, while restoring an offloaded one is lossy. Use it from one thread."""

    def __init__(self, engine: Engine, offloading: Offloading | None) -> None:
        self._engine, self.offloading = engine, offloading
        self.idle: list[Idle] = []  # The oldest comes first.
        # These are the sequences that `begin` gave out and that still exist, also with the oldest first.
        self.begun: weakref.WeakKeyDictionary[Sequence, None] = weakref.WeakKeyDictionary()

    def begin(self, prompt: list[int], busy: Iterable[Sequence] = ()) -> Start:
        """Return a sequence for the prompt, which starts from as much of it as is cached."""
        wanted = np.array(prompt[: max(0, len(prompt) - self._engine.prompt_tail)], np.int32)
        held = [(idle.sequence, idle.tokens) for idle in self.idle]
        held += [(sequence, np.array(sequence.tokens)) for sequence in busy if sequence.is_shareable]
        live = [(shared_length(tokens, wanted), own) for own, tokens in held if own.suits(len(prompt))]
        length, best = _furthest(live)
        offloaded = self._offloaded(wanted, len(prompt))
        restorable = [(entry.restorable(shared), entry) for shared, entry in offloaded]
        stored, entry = max(restorable, key=itemgetter(0), default=(0, None))
        restores = stored >= length + PAGE_SLOTS
        sequence = best.fork() if best and length and not restores else self._engine.new_sequence()
        sequence.rewind(length)
        sequence.prompt_length = sequence.expected_length = len(prompt)
        self.begun[sequence] = None
        restoring = self.offloading.restore(entry, sequence, stored) if self.offloading and entry and restores else None
        return Start(sequence, restoring, max((shared for shared, _ in (*live, *offloaded)), default=0))

    def _offloaded(self, wanted: np.ndarray, prompt_length: int) -> list[tuple[int, "Entry"]]:
        """Return each stored entry that suits the prompt, with the length of their common prefix."""
        if not self.offloading:
            return []
        codec, entries = self.offloading.codec, self.offloading.store.entries
        return [(shared_length(e.tokens, wanted), e) for e in entries if codec.suits(len(e.tokens), prompt_length)]

    def keep(self, sequence: Sequence) -> None:
        """Keep a finished sequence for later prompts, in place of those that are a prefix of it."""
        if not sequence.is_shareable or not sequence.tokens:
            return
        tokens = np.array(sequence.tokens, np.int32)
        self.idle = [old for old in self.idle if shared_length(old.tokens, tokens) < len(old.tokens)]
        self.idle.append(Idle(sequence, tokens, time.monotonic()))

    def offload(self, sequence: Sequence) -> Work:
        if self.offloading and sequence.is_shareable and len(sequence.tokens) > PAGE_SLOTS:
            self.offloading.store.put((yield from self.offloading.codec.offload(sequence)))
