"""Run a model together with its multi-token prediction head.

The head's entry i comes from the model's hidden state at i and from token i + 1. Its KV cache is one more state of the
model's sequence, so it is forked, rewound, freed and counted with the others. The head never changes the model's
logits, so where a hidden state is no longer at hand, its cache may be inexact.
"""

from collections import ChainMap, abc
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from taut.graph.executor import BATCH_ROWS, Executor
from taut.graph.lowering import StateFields, with_selection
from taut.graph.operations import runnable
from taut.graph.plan import Plan
from taut.graph.steps import Embed
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.generate.draft_vocabulary import DraftOutput
from taut.lm.generate.engine import Engine, Feed, StepRunner
from taut.lm.models.draft_head import DraftHead
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.sequence import Cache, Sequence, State
from taut.lm.state.windows import SPARE_TOKENS

_MOST_UNREAD = 32  # While a sequence gets no draft tokens, the head reads its hidden states in runs of this many.


@dataclass(frozen=True, eq=False)
class _Unread:
    """These are hidden states that the head has yet to read. Forks share them."""

    rows: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes


class HeadCache(Cache):
    """This runs the head, and holds its memory. The head's pages have 16 bits, whatever the model's have."""

    def __init__(self, head: DraftHead, model: Plan, weights: Weights, device: Device) -> None:
        embed = next(step for step in model.steps if isinstance(step, Embed))
        embedded, hidden = head.plan.buffers[-2:]
        steps = with_selection([replace(embed, outputs=(embedded,)), *head.plan.steps])
        packed = {**head.weights.packed, embed.table.name: weights.matrix(embed.table)}
        self.runner = StepRunner(steps, Weights(head.weights.checkpoint, packed), device, [hidden], [head.plan.result])
        self.width = hidden.width
        self.row_bytes = 4 * hidden.width

    @property
    def fields(self) -> StateFields:
        return {}

    def new_states(self) -> list[State]:
        return [HeadState(self, self.runner.new_sequence())]

    @property
    def used_bytes(self) -> int:
        return self.runner.used_bytes

    def bytes_for(self, length: int) -> int:
        return self.runner.bytes_for(length)

    def peak_bytes(self, length: int, sequence: Sequence | None) -> int:
        unread = min(length, BATCH_ROWS + _MOST_UNREAD)
        return self.runner.peak_bytes(length + SPARE_TOKENS) + unread * self.row_bytes

    def trim(self) -> None:
        self.runner.trim()

    def read(self, feeds: abc.Sequence[Feed], hidden: np.ndarray) -> np.ndarray:
        """Append entries to the head's sequences, and return the head's own hidden states for the wanted ones."""
        result = np.empty((sum(feed.wanted for feed in feeds), self.width), np.float32)
        self.runner.run(feeds, [hidden], [result])
        return result


class HeadState(State):
    """This holds the head's entries for a sequence from `start` on, and then the hidden states that are unread."""

    def __init__(self, cache: HeadCache, entries: Sequence) -> None:
        self._cache, self.entries, self.start = cache, entries, 0
        self._unread = _Unread(np.empty((0, cache.width), np.float32))

    @property
    def unread(self) -> np.ndarray:
        return self._unread.rows

    @unread.setter
    def unread(self, rows: np.ndarray) -> None:
        self._unread = _Unread(rows.copy())  # A view would keep the whole batch alive.
        self._cache.runner.kv.pool.count_in(self._unread)

    @property
    def first_unread(self) -> int:
        return self.start + len(self.entries.tokens)

    @property
    def length(self) -> int:
        return self.first_unread + len(self.unread)

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes + self._unread.nbytes

    @property
    def bytes_read(self) -> int:
        return 0

    def growth_bytes(self, count: int) -> int:
        count += len(self.unread)  # Those rows are copied, and a fork may still hold them.
        return self.entries.growth_bytes(count) + count * self._cache.row_bytes

    def fork(self) -> Self:
        other = type(self)(self._cache, self.entries.fork())
        other.start, other._unread = self.start, self._unread
        return other

    def rewind(self, length: int) -> None:
        """Go back. The last entry that stays may have been made with a token that is now forgotten."""
        if length < self.length:
            self.unread = self.unread[: max(0, length - self.first_unread)]
            self.start = min(self.start, length)
            self.entries.rewind(length - self.start)

    def resume_at(self, length: int) -> None:
        """Start afresh if tokens came without their hidden states, as those from the prompt store do."""
        if self.length != length:
            self.rewind(0)
            self.start = length


def _with_runnable_tables(plan: Plan, weights: Weights, device: Device) -> Weights:
    """Unpack an archive's embedding and output matrix once, since several programs read them."""
    names = {own.name for step in plan.steps for own in step.matrices if own.role in ("embedding", "head")}
    tables = {name: runnable(weights.packed[name], device.threads) for name in names if name in weights.packed}
    return Weights(weights.checkpoint, ChainMap(tables, weights.packed))  # type: ignore[arg-type]


class HeadEngine(Engine):
    """This engine keeps the hidden state of every token for its head. Its logits are those of an `Engine`."""

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        device: Device,
        kv: KvCache | None = None,
        *,
        head: DraftHead,
        trimmed: DraftOutput | None = None,
    ) -> None:
        """With `trimmed`, the head scores only a part of the vocabulary."""
        self.weights, weights = weights, _with_runnable_tables(plan, weights, device)
        self.head = HeadCache(head, plan, weights, device)
        *body, output = plan.steps
        StepRunner.__init__(self, body, weights, device, [], [*output.inputs], kv)
        self._output = Executor.of_steps([output], weights, device, [*output.inputs, *output.outputs])
        self._caches.append(self.head)
        self.plan, self.trimmed = plan, trimmed

    def _run_batch(self, feeds: list[Feed], inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        self._catch_up(feeds)
        counts = [len(feed.tokens) for feed in feeds]
        hidden = np.zeros((sum(counts), self.head.width), np.float32)
        for feed, count in zip(feeds, counts, strict=True):  # Batches between this one's slices must count these rows.
            state = feed.sequence[HeadState]
            state.unread = np.concatenate([state.unread, hidden[:count]])
        super()._run_batch([Feed(feed.sequence, feed.tokens, len(feed.tokens)) for feed in feeds], [], [hidden])
        wanted, stop = list[int](), 0
        for feed, count in zip(feeds, counts, strict=True):
            stop += count
            feed.sequence[HeadState].unread[-count:] = hidden[stop - count : stop]
            wanted += range(stop - feed.wanted, stop)
        self._to_logits(hidden[wanted], outputs[0])

    def _catch_up(self, feeds: list[Feed]) -> None:
        """Have the head read the sequences on which it is far behind. A feed's first token is never a draft token."""
        behind: dict[HeadState, Feed] = {}
        for feed in feeds:
            state = feed.sequence[HeadState]
            state.resume_at(len(feed.sequence.tokens))
            if len(state.unread) >= _MOST_UNREAD:
                following = [*feed.sequence.tokens[state.first_unread + 1 :], feed.tokens[0]]
                behind[state] = Feed(state.entries, following, 0)
        if behind:
            self._read_unread(behind)

    def _read_unread(self, feeds: dict[HeadState, Feed]) -> np.ndarray:
        result = self.head.read([*feeds.values()], np.concatenate([state.unread for state in feeds]))
        for state in feeds:
            state.unread = state.unread[:0]
        return result

    def _to_logits(self, hidden: np.ndarray, logits: np.ndarray) -> None:
        with self.kv.pool.lock:
            self._output.map([hidden], [logits])

    def logits_of(self, hidden: np.ndarray) -> np.ndarray:
        logits = np.empty((len(hidden), self.plan.vocabulary), np.float32)
        self._to_logits(hidden, logits)
        return logits

    def draft(self, sequence: Sequence, token: int, choose: abc.Callable[[np.ndarray], int | None]) -> None:
        """Predict what follows the sequence and its next token, one hidden state after another.

        `choose` is given each of them, and returns the token to go on with, or None to stop.
        """
        state = sequence[HeadState]
        if state.length != len(sequence.tokens) or not len(state.unread):
            return
        hidden = self._read_unread({state: Feed(state.entries, [*sequence.tokens[state.first_unread + 1 :], token])})
        confirmed = len(state.entries.tokens)
        while (drafted := choose(hidden)) is not None:
            hidden = self.head.read([Feed(state.entries, [drafted])], hidden)
        state.entries.rewind(confirmed)
