"""Describe what the prompt cache holds of a conversation: coded and exact tokens, and recurrent states."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from taut.lm.state.recurrent import RecurrentState
from taut.lm.state.sequence import Sequence, State

FIRST_EXACT, LAST_EXACT = 4, 128
CHUNK_TOKENS = 256
RecurrentStates = dict[int, dict[str, np.ndarray]]  # The key is the length that a state was taken at.


@dataclass(frozen=True)
class Chunk:
    """A chunk holds the coded keys and values of consecutive tokens."""

    stop: int
    data: bytes


class CodedChunks(State):
    """A sequence keeps the chunks that it was coded to, since coding a token twice would add to its error."""

    def __init__(self) -> None:
        self.first = b""  # These are the exact first tokens, once they have been saved.
        self.chunks: list[Chunk] = []

    @classmethod
    def of(cls, sequence: Sequence) -> "CodedChunks":
        return sequence.find(cls) or sequence.attach(cls())

    @property
    def stop(self) -> int:
        return self.chunks[-1].stop if self.chunks else FIRST_EXACT

    @property
    def nbytes(self) -> int:
        return 0  # The prompt store holds the same objects, and counts them.

    def fork(self) -> Self:
        other = type(self)()
        other.first, other.chunks = self.first, [*self.chunks]
        return other

    def rewind(self, length: int) -> None:
        self.chunks = [chunk for chunk in self.chunks if chunk.stop <= length]
        self.first = self.first if self.chunks else b""


@dataclass(frozen=True)
class Offloaded:
    """This is a sequence's compressed KV cache. Its first and last tokens are exact, and the others are in `chunks`."""

    tokens: np.ndarray
    long_context: bool
    first: bytes
    chunks: list[Chunk]
    last: bytes
    states: RecurrentStates = field(default_factory=dict)  # Recurrent layers can go on only from these, exactly.

    @property
    def nbytes(self) -> int:
        arrays = [self.tokens, *(array for state in self.states.values() for array in state.values())]
        parts = [self.first, self.last, *(chunk.data for chunk in self.chunks)]
        return sum(array.nbytes for array in arrays) + sum(map(len, parts))


def recurrent_states(sequence: Sequence) -> RecurrentStates:
    """Return the state at the sequence's end and at some snapshots: the most shared, the last used, and the last."""
    if not sequence.find(RecurrentState):
        return {}
    used = [snapshot for snapshot in sequence.snapshots if snapshot.uses]
    shared = sorted((snapshot for snapshot in used if snapshot.is_shared), key=lambda own: own.uses)
    states = {len(sequence.tokens): sequence[RecurrentState].to_arrays()}
    for snapshot in dict.fromkeys([*shared[-1:], *used[-1:], *sequence.snapshots[-1:]]):
        (own,) = (state for state in snapshot.states.values() if isinstance(state, RecurrentState))
        states[snapshot.length] = own.to_arrays()
    return states
