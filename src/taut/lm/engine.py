"""Feeds tokens to the native executor: ragged batches in, the wanted rows of logits out."""

import os
import threading
import weakref
from collections import abc
from dataclasses import dataclass

import numpy as np

from taut.errors import ModelError
from taut.kernels.cpu import Cpu, page_bytes
from taut.kernels.program import Record, floats
from taut.lm.cache import PagePool, Sequence
from taut.lm.lowering import lower, with_selection
from taut.lm.plan import Angles, Attend, Plan, Step, Value
from taut.lm.weights import Weights

# Enough rows to spread the cost of decoding a panel, and few enough that their activations stay in cache.
BATCH_ROWS = 256


@dataclass
class Feed:
    sequence: Sequence
    tokens: list[int]
    wanted: int = 1  # Output is computed for this many of the last tokens.


class Executor:
    """Runs steps whose `inputs` and `outputs` are the caller's arrays. Any thread may call it."""

    def __init__(
        self, steps: abc.Sequence[Step], weights: Weights, cpu: Cpu, inputs: list[Value], outputs: list[Value]
    ) -> None:
        self.cpu = cpu
        self.pool = PagePool()
        attention = [step.heads for step in steps if isinstance(step, Attend)]
        self._tables = sum(heads.kv for heads in attention)
        self.page_set_bytes = sum(heads.kv * page_bytes(heads.size) for heads in attention)
        self._long_after = next((step.rope.long_after for step in steps if isinstance(step, Angles)), None)
        try:
            self._run = cpu.compile(lower(steps, weights, inputs + outputs, cpu.threads))
        except ValueError as problem:
            raise ModelError(f"{weights.checkpoint.entry} cannot be run: {problem}. Use another model.") from None
        self._lock = threading.Lock()
        _executors.add(self)

    def new_sequence(self) -> Sequence:
        return Sequence(self.pool, self._tables)

    def run(self, feeds: abc.Sequence[Feed], inputs: abc.Sequence[np.ndarray], outputs: list[np.ndarray]) -> None:
        """Appends each feed to its sequence. `inputs` have a row for each token, `outputs` for each wanted one."""
        row = written = 0
        for batch in _batches([self._admit(feed) for feed in feeds]):
            rows, wanted = sum(len(feed.tokens) for feed in batch), sum(feed.wanted for feed in batch)
            given = [floats(array[row : row + rows]) for array in inputs]
            self._run_batch(batch, given, [array[written : written + wanted] for array in outputs])
            row, written = row + rows, written + wanted

    def _admit(self, feed: Feed) -> Feed:
        sequence = feed.sequence
        length = len(sequence.tokens) + len(feed.tokens)
        long_context = self._long_after is not None and length > self._long_after
        if long_context != sequence.long_context:  # Every cached key was turned by the other set of frequencies.
            feed = Feed(sequence, sequence.tokens + feed.tokens, feed.wanted)
            sequence.truncate(0)
            sequence.long_context = long_context
        with self._lock:
            sequence.reserve(length)
        return feed

    def _run_batch(self, feeds: list[Feed], inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        sequences = []
        tables = np.zeros((len(feeds), self._tables, max(feed.sequence.pages.shape[1] for feed in feeds)), np.int32)
        for feed, table in zip(feeds, tables, strict=True):
            cached = len(feed.sequence.tokens)
            tokens += feed.tokens
            positions += range(cached, cached + len(feed.tokens))
            wanted += range(len(tokens) - feed.wanted, len(tokens))
            sequences.append((len(feed.tokens), cached, feed.sequence.long_context))
            table[:, : feed.sequence.pages.shape[1]] = feed.sequence.pages
        arrays = {
            "tokens": np.array(tokens, np.int32),
            "positions": np.array(positions, np.int32),
            "wanted": np.array(wanted, np.int32),
            "sequences": np.array(sequences, np.int32),
            "page_tables": tables,
        }
        arrays |= {f"buffer {number}": array for number, array in enumerate(inputs)}
        results = {f"buffer {number}": array for number, array in enumerate(outputs, len(inputs))}
        with self._lock:
            numbers = {"rows": float(len(tokens)), "pages": self.pool.size, "table_length": tables.shape[2]}
            self._run(Record("batch", numbers, arrays, results))
        for feed in feeds:
            feed.sequence.tokens += feed.tokens


def _batches(feeds: list[Feed]) -> abc.Iterator[list[Feed]]:
    """Cuts the feeds into equal batches of at most BATCH_ROWS tokens."""
    total = sum(len(feed.tokens) for feed in feeds)
    size = -(-total // max(1, -(-total // BATCH_ROWS)))
    batch: list[Feed] = []
    room = size
    for feed in feeds:
        start = 0
        while left := len(feed.tokens) - start:
            count = min(left, room)
            wanted = min(count, max(0, feed.wanted - (left - count)))
            batch.append(Feed(feed.sequence, feed.tokens[start : start + count], wanted))
            start, room = start + count, room - count
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch


class Engine(Executor):
    """A whole model."""

    def __init__(self, plan: Plan, weights: Weights, cpu: Cpu) -> None:
        super().__init__(with_selection(plan.steps), weights, cpu, [], [plan.steps[-1].outputs[0]])
        self.plan = plan
        self.weights = weights

    def forward(self, *feeds: Feed) -> np.ndarray:
        logits = np.empty((sum(feed.wanted for feed in feeds), self.plan.vocabulary), np.float32)
        self.run(feeds, [], [logits])
        return logits


_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """The thread that held a lock did not come along."""
    for executor in _executors:
        executor._lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_after_fork)
