"""Define a sequence, and the interface through which it keeps the state of any kind of layer.

A `Cache` belongs to a model, and serves all its layers of one kind, so that it can work on them in one array operation.
It gives each `Sequence` one or more `State` objects. The engine and the scheduler know only these three.
"""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from taut.graph.executor import Segment
from taut.graph.lowering import StateFields

UNLIMITED = 1 << 62


def shared_length(left: np.ndarray, right: np.ndarray) -> int:
    """Return the length of the prefix that two arrays of tokens have in common."""
    length = min(len(left), len(right))
    return int(np.append(left[:length] != right[:length], True).argmax())


class State(ABC):
    """A state is what some layers, or a cache method, remember of one sequence."""

    rewind_reach = UNLIMITED  # It can always take back this many tokens. Going back further may need a snapshot.

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def fork(self) -> Self:
        """Return a state with the same content, which later tokens change independently."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Forget the tokens from `length` on. `rewind_point` has allowed that length."""

    def rewind_point(self, length: int) -> int:
        """Return the greatest length, up to this one, that the state can go back to. It can always go back to 0."""
        return length

    def snapshot(self) -> Self | None:
        """Return a fork from which to come back to the present length, or None if the state can do so by itself."""
        return self.fork() if self.rewind_reach < UNLIMITED else None

    def reserve(self, count: int, segment: Segment | None) -> None:  # noqa: B027
        """Make room for `count` more tokens, and add the arrays that the kernels need to their segment of a batch."""

    def growth_bytes(self, count: int) -> int:
        """Return the most memory that `reserve` takes."""
        return 0

    def advance(self, count: int) -> None:  # noqa: B027
        """Note that `count` more tokens have been written."""

    def batch_limit(self, sequence: "Sequence") -> int:
        """Return how many of the next tokens may go into one batch."""
        return UNLIMITED

    def draft_limit(self, sequence: "Sequence") -> int:
        """Return how many draft tokens may follow the next token, such that rejecting them leaves no trace."""
        return UNLIMITED

    def suits(self, length: int) -> bool:
        """Say whether the state is valid as the start of a sequence of this length."""
        return True

    def restart(self, length: int) -> None:  # noqa: B027
        """Make an empty state suit this length."""

    @property
    def is_shareable(self) -> bool:
        """Say whether another prompt with the same prefix may start from this state."""
        return True

    @property
    def bytes_read(self) -> int:
        """Return how much of the state the next token reads."""
        return self.nbytes


class Cache(ABC):
    """A cache holds the memory for one kind of state, for all sequences of a model."""

    prompt_tail = 1  # This many of a prompt's last tokens must run, even if they are cached. One gives the logits.

    @property
    @abstractmethod
    def fields(self) -> StateFields:
        """Return the steps whose state this keeps, each with what its record needs to know."""

    @abstractmethod
    def new_states(self) -> list[State]: ...

    @property
    @abstractmethod
    def used_bytes(self) -> int: ...

    @abstractmethod
    def bytes_for(self, length: int) -> int:
        """Return the size of the states of one sequence of this length."""

    def peak_bytes(self, length: int, sequence: "Sequence | None") -> int:
        """Return the most that a sequence needs on its way to this length, if it shares nothing."""
        return self.bytes_for(length)

    def before_batch(self, rows: "Rows", memory: dict[str, Any]) -> None:  # noqa: B027
        """Add the arrays that the kernels write to `memory`."""

    def after_batch(self, rows: "Rows", memory: dict[str, Any]) -> None:  # noqa: B027
        """Act on what the kernels wrote. The sequences have their new tokens by now."""

    def trim(self) -> None:  # noqa: B027
        """Return free memory to the system."""


_Kind = TypeVar("_Kind", bound=State)


@dataclass(eq=False)
class Snapshot:
    """A snapshot holds forks of the states that could not come back to its length. Forks of a sequence share it."""

    length: int
    states: dict[int, State]  # The key is the state's place in the sequence.
    uses: int = 0  # This many prompts are known to start from here.

    @property
    def is_shared(self) -> bool:
        """Say whether prompts part here."""
        return self.uses > 1


class Sequence:
    """A sequence is the tokens that a model has read, and the states that remember them. Use it from one thread."""

    def __init__(self, states: abc.Iterable[State]) -> None:
        self.tokens: list[int] = []
        self.prompt_length: int | None = None  # The reply starts here, if the sequence is a prompt and its reply.
        self.expected_length = 0  # It will reach this length, though its tokens come in chunks.
        self.snapshots: list[Snapshot] = []  # The shortest comes first. Removing one frees its memory.
        self._states = list(states)
        self.rewind_reach = min(state.rewind_reach for state in self._states)

    def find(self, kind: type[_Kind]) -> _Kind | None:
        for state in self._states:
            if isinstance(state, kind):
                return state
        return None

    def __getitem__(self, kind: type[_Kind]) -> _Kind:
        if (state := self.find(kind)) is None:
            raise KeyError(kind)
        return state

    def attach(self, state: _Kind) -> _Kind:
        """Add a state of a cache method's own, which then forks and rewinds with the others."""
        self._states.append(state)
        return state

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self._states)

    @property
    def bytes_read(self) -> int:
        return sum(state.bytes_read for state in self._states)

    @property
    def is_shareable(self) -> bool:
        return all(state.is_shareable for state in self._states)

    @property
    def needs_snapshots(self) -> bool:
        """Say whether snapshots would let later prompts start from more of the sequence."""
        return self.rewind_reach < UNLIMITED and self.is_shareable

    def growth_bytes(self, count: int) -> int:
        return sum(state.growth_bytes(count) for state in self._states)

    def batch_limit(self) -> int:
        return min([state.batch_limit(self) for state in self._states])

    def draft_limit(self) -> int:
        return min([state.draft_limit(self) for state in self._states])

    def suits(self, length: int) -> bool:
        return all(state.suits(length) for state in self._states)

    def reserve(self, count: int, segment: Segment | None = None) -> None:
        for state in self._states:
            state.reserve(count, segment)

    def extend(self, tokens: list[int]) -> None:
        """Append tokens that have been written to the states."""
        self.tokens += tokens
        for state in self._states:
            state.advance(len(tokens))

    def snapshot(self) -> Snapshot:
        """Keep what `rewind` needs to come back to the present length."""
        if not self.snapshots or self.snapshots[-1].length < len(self.tokens):
            forks = {place: fork for place, state in enumerate(self._states) if (fork := state.snapshot())}
            self.snapshots.append(Snapshot(len(self.tokens), forks))
        return self.snapshots[-1]

    def _nearest(self, place: int, length: int) -> tuple[int, State]:
        """Return the nearest length that a state or one of its snapshots can go back to, and which of them can."""
        best = self._states[place].rewind_point(length), self._states[place]
        for snapshot in reversed(self.snapshots):
            if best[0] < (most := min(length, snapshot.length)) and (fork := snapshot.states.get(place)):
                best = max(best, (fork.rewind_point(most), fork), key=lambda pair: pair[0])
        return best

    def rewind_point(self, length: int) -> int:
        """Return how many tokens `rewind` would keep."""
        if length >= len(self.tokens):
            return len(self.tokens)
        while (agreed := min(self._nearest(place, length)[0] for place in range(len(self._states)))) < length:
            length = agreed
        return length

    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens. Fewer stay if a state cannot go back to exactly that length."""
        if length >= len(self.tokens):
            return
        length = self.rewind_point(length)
        for place, state in enumerate(self._states):
            if (source := self._nearest(place, length)[1]) is not state:
                self._states[place] = source.fork()
            self._states[place].rewind(length)
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.length <= length]
        del self.tokens[length:]

    def restart_for(self, count: int) -> list[int]:
        """Empty the sequence if its states do not suit `count` more tokens. Return the tokens that must run again."""
        length = max(len(self.tokens) + count, self.prompt_length or 0, self.expected_length)
        if self.suits(length):
            return []
        forgotten = [*self.tokens]
        self.rewind(0)
        for state in self._states:
            state.restart(length)
        return forgotten

    def expect(self, length: int) -> None:
        """Say how long the sequence will be. If that invalidates its states, it starts over now, not in a batch."""
        self.expected_length = length
        self.restart_for(0)

    def fork(self) -> "Sequence":
        other = Sequence(state.fork() for state in self._states)
        other.tokens, other.snapshots = [*self.tokens], [*self.snapshots]
        other.prompt_length, other.expected_length = self.prompt_length, self.expected_length
        return other


Rows = abc.Sequence[tuple[Sequence, int]]  # These are the sequences of a batch, each with its number of rows.
