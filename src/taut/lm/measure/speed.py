"""Measure speed as llama-bench defines it, and as a share of what the machine can do."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from taut.errors import InputError, check_integer
from taut.formats.composite import RowMap
from taut.formats.grouped import GroupedMatrix
from taut.formats.masked import ListedMatrix
from taut.graph.executor import BATCH_ROWS
from taut.graph.lowering import Select, with_selection
from taut.graph.plan import Experts
from taut.graph.steps import PlainProject, Step
from taut.graph.values import Linear
from taut.kernels.device import PAGE_SLOTS
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.prefix_cache import run_through
from taut.lm.state.sequence import Sequence

if TYPE_CHECKING:
    from taut.lm.state.kvtc import Codec

_PROBE_BYTES = 160_000_000  # This exceeds most CPU caches, and stays within the memory that a run may add.


@dataclass(frozen=True)
class Speed:
    """A rate is the mean over the repetitions, and None for a test of no tokens."""

    prompt: int
    generate: int
    depth: int
    threads: int
    kernels: str
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    prefill_samples: list[float]
    decode_samples: list[float]
    cache_bytes: int  # The KV cache has this size at that depth.
    cache_bytes_read: int  # The next token reads this much of it.


@dataclass(frozen=True)
class OffloadSpeed:
    tokens: int
    live_bytes: int
    parked_bytes: int
    prefill_seconds: float
    park_seconds: float
    restore_seconds: float


@dataclass(frozen=True)
class Limits:
    bandwidth_bytes_per_s: float
    bandwidth_share: float | None  # Decode reaches this share, counting the weights and the cache that it reads.
    arithmetic: str
    arithmetic_peak_macs_per_s: float
    arithmetic_share: float | None  # Prefill reaches this share, counting its matrix products.


def measure_speed(engine: Engine, prompt: int, generate: int, depth: int = 0, repetitions: int = 3) -> Speed:
    """Time a prefill of `prompt` random tokens, and a decode of `generate` tokens with logits but no sampling.

    Both start after `depth` tokens, and both are warmed up.
    """
    for name, value in {"prompt": prompt, "generate": generate, "depth": depth}.items():
        check_integer(name, value, 0)
    check_integer("repetitions", repetitions, 1)
    length = depth + max(prompt, generate)
    if length > engine.plan.context:
        raise InputError(
            f"The test needs {length} tokens of context, and the model has {engine.plan.context}. "
            "Lower --prompt, --generate or --depth."
        )
    tokens = np.random.default_rng(0).integers(engine.plan.vocabulary, size=length).tolist()
    base = engine.new_sequence()
    base.prompt_length = depth or None
    engine.forward(Feed(base, tokens[:depth], 0))
    if depth and base.is_shareable:
        base.reserve(1)  # This frees the open copies of pages that were just packed.

    def prefill(sequence: Sequence, count: int) -> None:
        engine.forward(Feed(sequence, tokens[depth : depth + count]))

    def decode(sequence: Sequence, count: int) -> None:
        for token in tokens[depth : depth + count]:
            engine.forward(Feed(sequence, [token]))

    def rate(test: Callable[[Sequence, int], None], count: int) -> float:
        sequence = base.fork()
        sequence.reserve(1)
        start = time.perf_counter()
        test(sequence, count)
        return count / (time.perf_counter() - start)

    prefills = [rate(prefill, prompt) for _ in range(repetitions + 1)][1:] if prompt else []
    decodes = [rate(decode, count) for count in [1] + [generate] * repetitions][1:] if generate else []
    means = [statistics.fmean(samples) if samples else None for samples in (prefills, decodes)]
    sizes = base.nbytes, base.bytes_read
    return Speed(
        prompt,
        generate,
        depth,
        engine.device.threads,
        engine.device.tier,
        means[0],
        means[1],
        prefills,
        decodes,
        *sizes,
    )


def measure_offloading(engine: Engine, codec: "Codec", count: int) -> OffloadSpeed:
    """Time offloading and restoring on random tokens."""
    tokens = np.random.default_rng(0).integers(engine.plan.vocabulary, size=count).tolist()
    return time_offloading(engine, codec, tokens)[0]


def time_offloading(engine: Engine, codec: "Codec", tokens: list[int]) -> tuple[OffloadSpeed, Sequence, Sequence]:
    """Return the times, the sequence as it was prefilled, and the sequence as it was restored."""
    # The warm-up also packs the bases.
    live, restored, warm_up = (engine.new_sequence() for _ in range(3))
    engine.forward(Feed(warm_up, tokens[:BATCH_ROWS], 0))
    run_through(codec.restore(run_through(codec.offload(warm_up)), engine.new_sequence(), len(tokens)))
    times = [time.perf_counter()]
    engine.forward(Feed(live, tokens, 0))
    times.append(time.perf_counter())
    offloaded = run_through(codec.offload(live))
    times.append(time.perf_counter())
    run_through(codec.restore(offloaded, restored, len(tokens)))
    seconds = np.diff([*times, time.perf_counter()]).tolist()
    return OffloadSpeed(len(tokens), engine.bytes_for(len(tokens)), offloaded.nbytes, *seconds), live, restored


def _products(step: Step) -> list[tuple[Linear, float]]:
    """Return each matrix that the step multiplies by, with the share of tokens that read it."""
    if isinstance(step, Experts):
        share = step.chosen / len(step.experts)
        return [(step.router, 1.0), *((w, share) for w in step.expert_linears())]
    linears = step.linears if isinstance(step, PlainProject) else step.matrices
    return [(linear, 1.0) for linear in linears] if step.properties.phase != "row" else []


def measure_limits(engine: Engine, speed: Speed) -> Limits:
    rows, token_bytes, work = speed.prompt, 0.0, [0.0, 0.0]  # Counts the multiply-adds in fp32 and in int8.
    for step in with_selection(engine.plan.steps):
        if isinstance(step, Select):
            rows = 1
        for linear, share in _products(step):
            matrix = engine.weights.matrix(linear)
            token_bytes += share * matrix.nbytes
            for leaf in matrix.leaves():
                if not isinstance(leaf, RowMap | ListedMatrix):
                    work[isinstance(leaf, GroupedMatrix)] += share * rows * leaf.outputs * leaf.inputs
    multiply_adds, integer = sum(work), work[True] >= work[False]
    token_bytes += speed.cache_bytes_read + speed.generate / 2 * engine.kv.bytes_for(PAGE_SLOTS) / PAGE_SLOTS

    mapped = (np.frombuffer(file.data, np.uint8) for file in engine.weights.checkpoint.files)
    probe = next((data for data in mapped if len(data) >= _PROBE_BYTES), None)
    bandwidth = engine.device.bandwidth(np.ones(_PROBE_BYTES, np.uint8) if probe is None else probe)
    peak = engine.device.arithmetic_peak(integer=integer)
    decode, prefill = speed.decode_tokens_per_s, speed.prefill_tokens_per_s
    return Limits(
        bandwidth,
        decode and decode * token_bytes / bandwidth,
        "int8" if integer else "fp32",
        peak,
        prefill and prefill * multiply_adds / speed.prompt / peak,
    )
