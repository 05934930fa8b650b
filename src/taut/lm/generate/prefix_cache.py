"""Starting a prompt from what the cache already holds of it."""

import time
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from taut.kernels.device import PAGE_SLOTS
from taut.lm.generate.engine import Engine
from taut.lm.state.sequence import Sequence, shared_length

if TYPE_CHECKING:
    from taut.lm.state.kvtc import Codec
    from taut.lm.state.store import Entry, Store

_Result = TypeVar("_Result")
Steps = Generator[None, None, None]


def run_through(steps: Generator[None, None, _Result]) -> _Result:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Rest:
    codec: "Codec"
    store: "Store"

    def restore(self, entry: "Entry", sequence: Sequence, length: int) -> Steps:
        try:
            yield from self.codec.restore(self.store.load(entry), sequence, length)
        except ValueError:
            sequence.truncate(0)
            self.store.discard(entry)


@dataclass(frozen=True, eq=False)
class Idle:
    sequence: Sequence
    tokens: np.ndarray
    since: float


class Prefixes:
    """Pages that are shared change no logit; a conversation restored from rest is lossy. For one thread at a time."""

    def __init__(self, engine: Engine, rest: Rest | None) -> None:
        self._engine, self.rest = engine, rest
        self.idle: list[Idle] = []  # The oldest first.

    def reusable(self, prompt_length: int) -> int:
        """The last tokens are read again, for their logits and for the queries that retention looks at."""
        return max(0, prompt_length - (self._engine.retention.observed if self._engine.retention else 1))

    def begin(self, prompt: list[int], busy: Iterable[Sequence] = ()) -> tuple[Sequence, Steps | None]:
        """A sequence for the prompt, and the steps that restore its start, if it has to come from rest."""
        wanted = np.array(prompt[: self.reusable(len(prompt))], np.int32)
        is_long = self._engine.layout.is_long(len(prompt))
        held = [(idle.sequence, idle.tokens) for idle in self.idle]
        held += [(sequence, np.array(sequence.tokens)) for sequence in busy if not sequence.thinned]
        live = [(shared_length(tokens, wanted), own) for own, tokens in held if own.long_context == is_long]
        entries = self.rest.store.entries if self.rest else []
        parked = [
            (shared_length(e.tokens, wanted), e)
            for e in entries
            if self._engine.layout.is_long(len(e.tokens)) == is_long
        ]
        length, best = max(live, key=itemgetter(0), default=(0, None))
        stored, entry = max(parked, key=itemgetter(0), default=(0, None))
        restores = stored >= length + PAGE_SLOTS
        sequence = best.fork() if best and length and not restores else self._engine.new_sequence()
        sequence.truncate(length)
        sequence.prompt_length = sequence.known_length = len(prompt)
        return sequence, self.rest.restore(entry, sequence, stored) if self.rest and entry and restores else None

    def keep(self, sequence: Sequence) -> None:
        """What retention has thinned suits only the prompt that it was thinned for."""
        if sequence.thinned or not sequence.tokens:
            return
        tokens = np.array(sequence.tokens, np.int32)
        self.idle = [old for old in self.idle if shared_length(old.tokens, tokens) < len(old.tokens)]
        self.idle.append(Idle(sequence, tokens, time.monotonic()))

    def park(self, sequence: Sequence) -> Steps:
        if self.rest and not sequence.thinned and len(sequence.tokens) > PAGE_SLOTS:
            self.rest.store.put((yield from self.rest.codec.park(sequence)))
