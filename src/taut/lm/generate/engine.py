"""Feeds tokens to a device's executor: ragged batches in, the wanted rows of logits out."""

from collections import abc
from dataclasses import dataclass

import numpy as np

from taut.errors import ModelError
from taut.graph.lowering import lower, with_selection
from taut.graph.plan import Plan, Step, Value
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.kernels.program import Record, floats
from taut.lm.state.eviction import Retention
from taut.lm.state.layout import Layout
from taut.lm.state.pool import PagePool
from taut.lm.state.sequence import Sequence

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
        self,
        steps: abc.Sequence[Step],
        weights: Weights,
        device: Device,
        inputs: list[Value],
        outputs: list[Value],
        layout: Layout | None = None,
        retention: Retention | None = None,
    ) -> None:
        self.device, self.pool = device, PagePool(device.new_arena())
        self.layout, self.retention = layout or Layout(steps), retention
        try:
            self._run = device.compile(lower(steps, weights, inputs + outputs, device.threads, self.layout))
        except ValueError as problem:
            raise ModelError(f"{weights.checkpoint.entry} cannot be run: {problem}. Use another model.") from None

    def new_sequence(self) -> Sequence:
        return Sequence(self.pool, self.layout, self.device)

    def run(self, feeds: abc.Sequence[Feed], inputs: abc.Sequence[np.ndarray], outputs: list[np.ndarray]) -> None:
        """Appends each feed to its sequence. `inputs` have a row for each token, `outputs` for each wanted one."""
        row = written = 0
        for batch in self._batches([self._admit(feed) for feed in feeds]):
            rows, wanted = sum(len(feed.tokens) for feed in batch), sum(feed.wanted for feed in batch)
            given = [floats(array[row : row + rows]) for array in inputs]
            self._run_batch(batch, given, [array[written : written + wanted] for array in outputs])
            row, written = row + rows, written + wanted

    def _admit(self, feed: Feed) -> Feed:
        forgotten = feed.sequence.start_over_for(len(feed.tokens))
        return Feed(feed.sequence, forgotten + feed.tokens, feed.wanted) if forgotten else feed

    def _next_turn(self, sequence: Sequence) -> int | None:
        return self.retention.next_turn(sequence, len(sequence.tokens)) if self.retention else None

    def _batches(self, feeds: list[Feed]) -> abc.Iterator[list[Feed]]:
        """Cuts the feeds into equal batches of at most BATCH_ROWS tokens, and wherever retention has a turn."""
        total = sum(len(feed.tokens) for feed in feeds)
        size = -(-total // max(1, -(-total // BATCH_ROWS)))
        batch: list[Feed] = []
        room = size
        for feed in feeds:
            start = 0
            while left := len(feed.tokens) - start:
                turn = self._next_turn(feed.sequence)
                count = min(left, room, turn - len(feed.sequence.tokens) if turn else left)
                wanted = min(count, max(0, feed.wanted - (left - count)))
                batch.append(Feed(feed.sequence, feed.tokens[start : start + count], wanted))
                start, room = start + count, room - count
                if not room or count < left:
                    yield batch
                    batch, room = [], size
        if batch:
            yield batch

    def _is_observed(self, feed: Feed) -> bool:
        turn, end = self._next_turn(feed.sequence), len(feed.sequence.tokens) + len(feed.tokens)
        return bool(self.retention and turn and turn - end < self.retention.observed)

    def _run_batch(self, feeds: list[Feed], inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        arrays = {f"buffer {number}": array for number, array in enumerate(inputs)}
        for index, feed in enumerate(feeds):
            cached = len(feed.sequence.tokens)
            tokens += feed.tokens
            positions += range(cached, cached + len(feed.tokens))
            wanted += range(len(tokens) - feed.wanted, len(tokens))
            feed.sequence.reserve(len(feed.tokens))
            arrays |= feed.sequence.describe(index)
        sequences = [(len(feed.tokens), feed.sequence.long_context) for feed in feeds]
        listed = {"tokens": tokens, "positions": positions, "wanted": wanted, "sequences": sequences}
        arrays |= {name: np.array(numbers, np.int32) for name, numbers in listed.items()}
        results = {f"buffer {number}": array for number, array in enumerate(outputs, len(inputs))}
        observed = [self._is_observed(feed) for feed in feeds]
        if any(observed):
            results["observed"] = np.empty((len(tokens), self.layout.observed_width), np.float32)
        with self.pool.lock:
            self._run(Record("batch", {"rows": len(tokens)}, arrays, results | {"pages": self.pool.memory}))
        row = 0
        for feed, is_observed in zip(feeds, observed, strict=True):
            feed.sequence.tokens += feed.tokens
            rows = slice(row, row := row + len(feed.tokens))
            if self.retention and is_observed:
                self.retention.after(feed.sequence, results["observed"][rows])


class Engine(Executor):
    """A whole model."""

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        device: Device,
        layout: Layout | None = None,
        retention: Retention | None = None,
    ) -> None:
        super().__init__(
            with_selection(plan.steps), weights, device, [], [plan.steps[-1].outputs[0]], layout, retention
        )
        self.plan = plan
        self.weights = weights

    def forward(self, *feeds: Feed) -> np.ndarray:
        logits = np.empty((sum(feed.wanted for feed in feeds), self.plan.vocabulary), np.float32)
        self.run(feeds, [], [logits])
        return logits
