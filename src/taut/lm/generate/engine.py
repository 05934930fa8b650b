"""Feed the tokens of many sequences to a model: split them into batches, and keep each sequence's state in step."""

import contextlib
from collections import abc
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from taut.graph.attention import Attend
from taut.graph.executor import Executor, Segment, Slicing, batch_size
from taut.graph.lowering import with_selection
from taut.graph.plan import Plan
from taut.graph.steps import Step
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.layout import Layout
from taut.lm.state.pool import PagePool
from taut.lm.state.sequence import Cache, Sequence


@dataclass
class Feed:
    sequence: Sequence
    tokens: list[int]
    wanted: int = 1  # Output is computed for this many of the last tokens.


def _recurrent_cache(steps: abc.Sequence[Step], pool: PagePool) -> Cache | None:
    if all(isinstance(step, Attend) for step in steps if step.properties.has_state):
        return None
    from taut.lm.state.recurrent import RecurrentCache  # Other models should not pay for this import.

    return RecurrentCache(steps, pool)


class StepRunner:
    """This runs some steps of a plan on sequences. Its `inputs` and `outputs` are the caller's arrays.

    Any thread may call it. Without a `kv`, attention keeps every token at 16 bits. Recurrent steps get their cache by
    themselves.
    """

    _slicing: Slicing | None = None

    def __init__(
        self,
        steps: abc.Sequence[Step],
        weights: Weights,
        device: Device,
        inputs: list[Value],
        outputs: list[Value],
        kv: KvCache | None = None,
    ) -> None:
        self.device, self.kv = device, kv or KvCache(Layout(steps), device)
        self.recurrent = _recurrent_cache(steps, self.kv.pool)
        self._caches: list[Cache] = [self.kv, self.recurrent] if self.recurrent else [self.kv]
        states = {step: fields for cache in self._caches for step, fields in cache.fields.items()}
        self._executor = Executor.of_steps(steps, weights, device, inputs + outputs, states)

    def new_sequence(self) -> Sequence:
        return Sequence(state for cache in self._caches for state in cache.new_states())

    @property
    def prompt_tail(self) -> int:
        """Return how many of a prompt's last tokens must run, even if they are cached."""
        return max(cache.prompt_tail for cache in self._caches)

    @property
    def used_bytes(self) -> int:
        return sum(cache.used_bytes for cache in self._caches)

    def bytes_for(self, length: int) -> int:
        """Return the size of the state of a sequence of this length, if nothing is evicted."""
        return sum(cache.bytes_for(length) for cache in self._caches)

    def peak_bytes(self, length: int, sequence: Sequence | None = None) -> int:
        """Return the most that a sequence needs on its way to this length, if it shares nothing."""
        return sum(cache.peak_bytes(length, sequence) for cache in self._caches)

    def trim(self) -> None:
        """Return the caches' free memory to the system."""
        for cache in self._caches:
            cache.trim()

    @property
    def can_slice(self) -> bool:
        return not self.device.is_gpu

    @contextlib.contextmanager
    def slicing(self, slicing: Slicing | None) -> abc.Iterator[None]:
        """Slice the batches that this thread runs within the context."""
        with self.kv.pool.lock:
            outer, self._slicing = self._slicing, slicing
            try:
                yield
            finally:
                self._slicing = outer

    def _between_slices(self, between: abc.Callable[[], None], memory: dict[str, Any]) -> None:
        del memory["pages"]  # The arena cannot grow in place while a view of it exists.
        with self.slicing(None):
            between()
        memory["pages"] = self.kv.pool.memory

    def run(self, feeds: abc.Sequence[Feed], inputs: abc.Sequence[np.ndarray], outputs: list[np.ndarray]) -> None:
        """Append each feed to its sequence. An input has a row for each token, and an output for each wanted one."""
        row = written = 0
        for batch in _batches([_with_forgotten(feed) for feed in feeds]):
            rows, wanted = sum(len(feed.tokens) for feed in batch), sum(feed.wanted for feed in batch)
            given = [array[row : row + rows] for array in inputs]
            self._run_batch(batch, given, [array[written : written + wanted] for array in outputs])
            row, written = row + rows, written + wanted

    def _run_batch(self, feeds: list[Feed], inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        segments, rows = [], []
        for feed in feeds:
            sequence, count = feed.sequence, len(feed.tokens)
            segments.append(Segment(feed.tokens, len(sequence.tokens), feed.wanted))
            rows.append((sequence, count))
            sequence.reserve(count, segments[-1])
        memory: dict[str, Any] = {}
        with self.kv.pool.lock:  # It keeps other threads from moving a cache's memory, and from running a batch.
            for cache in self._caches:
                cache.before_batch(rows, memory)
            if slicing := self._slicing:
                slicing = Slicing(slicing.seconds, partial(self._between_slices, slicing.between, memory))
            self._executor.run(segments, inputs, outputs, memory, slicing)
            for feed in feeds:
                feed.sequence.extend(feed.tokens)
            for cache in self._caches:
                cache.after_batch(rows, memory)


def _with_forgotten(feed: Feed) -> Feed:
    """Put a sequence's old tokens in front of its feed, if it has to start over."""
    forgotten = feed.sequence.restart_for(len(feed.tokens))
    return Feed(feed.sequence, forgotten + feed.tokens, feed.wanted) if forgotten else feed


def _batches(feeds: list[Feed]) -> abc.Iterator[list[Feed]]:
    """Split the feeds into equal batches, and wherever a sequence's state asks for it. Run each before the next."""
    size = room = batch_size(sum(len(feed.tokens) for feed in feeds))
    batch: list[Feed] = []
    for feed in feeds:
        start = 0
        while left := len(feed.tokens) - start:
            count = min(left, room, feed.sequence.batch_limit())
            wanted = min(count, max(0, feed.wanted - (left - count)))
            batch.append(Feed(feed.sequence, feed.tokens[start : start + count], wanted))
            start, room = start + count, room - count
            if not room or count < left:
                yield batch
                batch, room = [], size
    if batch:
        yield batch


class Engine(StepRunner):
    """An engine runs a whole model, from tokens to logits."""

    def __init__(self, plan: Plan, weights: Weights, device: Device, kv: KvCache | None = None) -> None:
        super().__init__(with_selection(plan.steps), weights, device, [], [plan.result], kv)
        self.plan = plan
        self.weights = weights

    def forward(self, *feeds: Feed) -> np.ndarray:
        logits = np.empty((sum(feed.wanted for feed in feeds), self.plan.vocabulary), np.float32)
        self.run(feeds, [], [logits])
        return logits
