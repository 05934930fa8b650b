"""Run the generation loop, with continuous batching: each step decodes every reply and prefills chunks of prompts.

The scheduler has no thread of its own. The server runs it in one, and `Model` in the threads that wait for replies.
"""

import contextlib
import time
from collections import Counter

import numpy as np

from taut.errors import TautError
from taut.graph.executor import BATCH_ROWS, Slicing
from taut.lm.generate.admission import Admission, Stream
from taut.lm.generate.draft_policy import SPECULATION_ROWS, DraftPolicy
from taut.lm.generate.drafts import Drafter, Speculation
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.generation import Client, Generation
from taut.lm.generate.head_engine import HeadState
from taut.lm.generate.memory import Memory
from taut.lm.generate.pacing import CHUNK_ROWS, Pace, Pacer
from taut.lm.generate.snapshots import prompt_end
from taut.lm.generate.step_times import StepTimes
from taut.lm.state.sequence import UNLIMITED, shared_length

_MOST_SPECULATING = 4  # Larger batches get no draft tokens.


class Observer:
    """An observer is told what the scheduler does, for metrics. This one ignores it."""

    def on_logits(self, stream: Stream, added: int, drafted: int) -> None:
        """Note that a step checked `drafted` draft tokens of a stream, and added `added` tokens to it."""

    def on_preemption(self) -> None:
        """Note that a stream gave up its cache."""

    def on_end(self, generation: Generation) -> None:
        """Note that a generation has left the scheduler."""


class Scheduler:
    """Add generations to `streams` from any thread. Call `step` and `retire` from one thread at a time."""

    def __init__(
        self,
        engine: Engine,
        memory: Memory,
        speculation: Speculation,
        *,
        max_streams: int = UNLIMITED,
        observer: Observer | None = None,
        isolated: type[BaseException] = TautError,
        may_slice: bool = False,
    ) -> None:
        """An `isolated` exception in sampling fails only its own generation. `step` raises any other.

        `may_slice` lets replies decode in the middle of a batch. It suits a scheduler with a thread of its own, since
        their readers must not wait for the step, and no signal handler or forked child may come upon a paused batch.
        """
        self.engine, self.memory, self._speculation, self._isolated = engine, memory, speculation, isolated
        self._observer = observer or Observer()
        self.streams = Admission(memory, max_streams, self._observer.on_preemption)
        self._times = StepTimes()
        self._policy, self._pacer = DraftPolicy(self._times), Pacer(can_slice=may_slice and engine.can_slice)

    def retire(self) -> None:
        """Remove the generations that have ended, and keep their sequences for later prompts."""
        if ended := self.streams.ended():
            self.streams.remove(ended)
        for stream in ended:
            self._observer.on_end(stream.generation)
            if stream.sequence and stream.has_started and not stream.restoring and stream.generation.outcome != "error":
                self.memory.keep(stream.sequence)
            stream.sequence = stream.drafter = stream.restoring = None

    def step(self) -> bool:
        """Run one batch, and give each generation its logits. Return whether there was anything to run."""
        decoding, prefilling = list[Stream](), list[Stream]()
        for stream in self.streams.choose_batch():
            (decoding if _is_decoding(stream) else prefilling).append(stream)
        if not prefilling:
            if decoding:
                self._decode(decoding, may_speculate=True)
            return bool(decoding)
        fresh, pace = self._find_prefixes(prefilling), Pace(CHUNK_ROWS if decoding else BATCH_ROWS)
        if any(stream.generation.client.notices_pauses for stream in decoding):
            if self._pacer.needs_gap(len(decoding)):
                self._decode(decoding)
                return True
            pace = self._pacer.choose(max(len(own.generation.tokens) - own.uncached for own in prefilling))
        if chunks := self._prefill_feeds(prefilling, fresh, pace.rows):
            self._prefill(chunks, decoding, pace.slice_seconds)
        elif decoding:
            self._decode(decoding, may_speculate=True)
        return bool(chunks or decoding)

    def _prefill(self, chunks: dict[Stream, Feed], decoding: list[Stream], slice_seconds: float | None) -> None:
        """Run chunks of prompts. The replies decode in the same batch, or else between its slices and after it."""
        depth = max(len(feed.sequence.tokens) + len(feed.tokens) for feed in chunks.values())
        start, decoding_seconds = time.perf_counter(), 0.0

        def decode_between() -> None:
            nonlocal decoding_seconds
            ready = [stream for stream in decoding if _goes_on(stream.generation) and _is_decoding(stream)]
            if ready and self.streams.has_room():
                decoding_seconds += self._decode(ready)

        if slice_seconds is None:
            self._run({stream: self._decode_feed(stream, 0) for stream in decoding} | chunks)
        else:
            self._run(chunks, Slicing(slice_seconds, decode_between))
            decode_between()
        seconds = time.perf_counter() - start - decoding_seconds
        self._pacer.record_prefill(_rows(chunks), depth, seconds, replies=len(decoding) if slice_seconds is None else 0)

    def _decode(self, streams: list[Stream], *, may_speculate: bool = False) -> float:
        """Run a step that prefills nothing, with as many draft tokens as pay. Record and return its seconds."""
        speculates = may_speculate and len(streams) <= _MOST_SPECULATING and self._speculation.is_on(self.engine)
        if speculates:
            self._policy.begin_step(len(streams))
        most_drafted = SPECULATION_ROWS // len(streams) - 1 if speculates else 0
        feeds = {stream: self._decode_feed(stream, most_drafted) for stream in streams}
        before, start = sum(len(stream.generation.tokens) for stream in streams), time.perf_counter()
        self._run(feeds)
        seconds = time.perf_counter() - start
        self._times.record(rows := _rows(feeds), seconds)
        if rows == len(streams):
            self._pacer.record_gap(rows, seconds)
        if speculates:
            self._policy.end_step(sum(len(stream.generation.tokens) for stream in streams) - before, seconds)
        return seconds

    def _run(self, feeds: dict[Stream, Feed], slicing: Slicing | None = None) -> None:
        self.memory.make_room(lambda: sum(feed.sequence.growth_bytes(len(feed.tokens)) for feed in feeds.values()))
        with self.engine.slicing(slicing) if slicing else contextlib.nullcontext():
            logits, row = self.engine.forward(*feeds.values()), 0
        for stream, feed in feeds.items():
            try:
                self._deliver(stream, feed, logits, row)
            except self._isolated as problem:
                stream.generation.fail(problem)
            row += feed.wanted

    def _find_prefix(self, stream: Stream) -> None:
        """Give the stream a sequence that holds as much of its prompt as is cached."""
        generation = stream.generation
        started = [own for own in self.streams.running if own.has_started or own is stream]
        # A recurrent state is restored last, so until then it does not match its tokens.
        busy = [own.sequence for own in started if own.sequence and not (own.restoring and self.engine.recurrent)]
        reusable = [] if generation.unscored else generation.prompt
        stream.sequence, stream.restoring, shared = self.memory.prefixes.begin(reusable, busy)
        stream.sequence.prompt_length = len(generation.prompt)
        stream.snapshots.add_parting(shared)

    def _find_prefixes(self, streams: list[Stream]) -> list[Stream]:
        """Give a sequence to each stream that has none, and return those streams."""
        fresh = [stream for stream in streams if stream.sequence is None]
        for stream in fresh:
            self._find_prefix(stream)
            if stream.sequence and stream.sequence.needs_snapshots:
                for earlier in streams[: streams.index(stream)]:
                    earlier.snapshots.add_parting(shared_length(earlier.prompt, stream.prompt))
        return fresh

    def _prefill_feeds(self, streams: list[Stream], fresh: list[Stream], room: int) -> dict[Stream, Feed]:
        """Prefill long prompts one at a time, so that the next can share their cache. Short ones go beside them."""
        short = [stream for stream in streams if stream.uncached <= BATCH_ROWS]
        all_long = [stream for stream in streams if stream.uncached > BATCH_ROWS]
        long = all_long[:1]
        short += _second_long_prompt(all_long)
        feeds, kept_for_long = {}, room // 2 if long else 0
        for stream in short + long:
            rows = room if stream in long else room - kept_for_long
            if rows <= 0 or not stream.sequence:
                continue
            if not stream.has_started and stream not in fresh:
                self._find_prefix(stream)  # More may be cached by now.
            if not self._start(stream):
                continue
            sequence, generation = stream.sequence, stream.generation
            tokens = generation.tokens[len(sequence.tokens) : stream.snapshots.next_stop(sequence)][:rows]
            wanted = len(tokens) if generation.unscored else int(len(tokens) == stream.uncached)
            feeds[stream] = Feed(sequence, tokens, wanted)
            room -= len(tokens)
        return feeds

    def _start(self, stream: Stream) -> bool:
        """Start the stream, and restore one chunk of its offloaded prefix. Return whether it is ready to prefill."""
        if stream.has_started and not stream.restoring:
            return True
        stream.has_started = True
        self.memory.on_start()
        if stream.restoring:
            self.memory.make_room_to_restore()
            if not next(stream.restoring, True):
                return False
            stream.restoring = None
        generation, sequence = stream.generation, stream.sequence
        assert sequence
        if not generation.generated:
            generation.cached_tokens = len(sequence.tokens)
        end = prompt_end(sequence, len(generation.prompt), self.engine.prompt_tail)
        stream.snapshots.start(sequence, end, is_kept=self.memory.may_keep(len(self.streams.running)))
        return True

    def _decode_feed(self, stream: Stream, most_drafted: int) -> Feed:
        """Return a feed of the stream's last token, followed by any draft tokens."""
        generation, sequence = stream.generation, stream.sequence
        assert sequence
        tokens = generation.tokens[-1:]
        if most_drafted:
            most_drafted = min(most_drafted, generation.max_tokens - generation.generated - 1, sequence.draft_limit())
        if most_drafted > 0:
            if not stream.drafter:
                stream.drafter = Drafter(self.engine, sequence, self._speculation, self._policy, generation.tokens)
            self.memory.make_room_to_draft(min(len(generation.tokens), BATCH_ROWS))
            if head := sequence.find(HeadState):
                self.memory.make_room(lambda: head.growth_bytes(most_drafted))
            tokens += stream.drafter.propose(generation.tokens, most_drafted)
        return Feed(sequence, tokens, len(tokens))

    def _deliver(self, stream: Stream, feed: Feed, logits: np.ndarray, first_row: int) -> None:
        """Give the generation its rows of logits, up to the first draft token that it rejects."""
        generation, sequence = stream.generation, feed.sequence
        before, length = len(generation.tokens), len(sequence.tokens)
        for row, position in enumerate(range(length - feed.wanted, length), first_row):
            if generation.outcome or generation.tokens[position] != sequence.tokens[position]:
                break
            generation.take(logits[row], position)
            if stream.drafter:
                stream.drafter.follow(generation.tokens[-1], logits[row])
        if length > before:
            sequence.rewind(len(generation.tokens) - 1)
        stream.snapshots.after_batch(sequence)
        self._observer.on_logits(stream, len(generation.tokens) - before, max(0, length - before))


def _rows(feeds: dict[Stream, Feed]) -> int:
    return sum(len(feed.tokens) for feed in feeds.values())


def _is_decoding(stream: Stream) -> bool:
    if not (stream.sequence and stream.has_started) or stream.restoring:
        return False
    stream.sequence.expect(len(stream.generation.tokens))
    return stream.uncached == 1


def _goes_on(generation: Generation) -> bool:
    return not (generation.outcome or generation.cancelled or generation.client.is_behind)


def _second_long_prompt(long: list[Stream]) -> list[Stream]:
    """Choose a long prompt to prefill beside the first. It comes from the other request with the least to prefill."""
    uncached: Counter[Client] = Counter()
    for stream in long:
        uncached[stream.generation.client] += stream.uncached
    for stream in sorted(long, key=lambda stream: uncached[stream.generation.client]):
        first, own = long[0].generation, stream.generation
        shared = max(len(own.prompt) // 2, len(first.tokens) - long[0].uncached + 1)
        will_share = first.prompt[:shared] == own.prompt[:shared]  # It does better to wait for the first one's cache.
        if own.client is not first.client and not will_share:
            return [stream]
    return []
