"""Time the recurrent steps at the shapes of published models, beside the machine's limits. See docs/benchmarks.md."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from taut.graph.executor import BATCH_ROWS
from taut.graph.plan import Plan
from taut.graph.recurrent import Convolve, DeltaRule, Recurrent, Scan, StateSpace
from taut.graph.weights import Weights
from taut.kernels.cpu import choose_cpu
from taut.kernels.device import CHUNK, Device
from taut.lm.generate.engine import Feed, StepRunner
from taut.lm.state.sequence import Sequence
from taut.store.checkpoint import Checkpoint

# Each has a kind of step, the widths of its inputs, the width of its output, and its fields.
SHAPES: dict[str, tuple[type[Recurrent], list[int], int, tuple[Any, ...]]] = {
    "Qwen3.5-0.8B delta rule": (DeltaRule, [2048, 2048, 2048, 16, 16], 2048, (16, 16, 128, 128)),
    "Qwen3.5-4B delta rule": (DeltaRule, [2048, 2048, 4096, 32, 32], 4096, (32, 16, 128, 128)),
    "Granite-4.0-H-350M state space": (StateSpace, [1536, 128, 128, 48], 1536, (48, 1, 128, 32)),
    "Granite-4.0-H-1B state space": (StateSpace, [3072, 128, 128, 48], 3072, (48, 1, 128, 64)),
    "Qwen3.5-0.8B convolution": (Convolve, [6144], 6144, (4, False, True)),
    "LFM2-1.2B convolution": (Convolve, [2048], 2048, (3, False, False)),
}
PREFILL_LAYERS = 8
DECODE_BYTES = 1 << 27  # Decode runs as many layers as have this much state, so that it comes from memory.
MOST_LAYERS = 400


class Layers:
    """This is a stack of one kind of step, on random weights. All its layers read the same input."""

    def __init__(self, name: str, count: int, cpu: Device) -> None:
        kind, widths, width, fields = SHAPES[name]
        plan, random = Plan(), np.random.default_rng(0)
        x, self.count = (
            plan.new_value(
                -(-sum(widths) // 16) * 16 | 16,
            ),
            count,
        )  # The executor pads its rows like this.
        total = plan.apply(kind, x.split(*widths), width, "0", *fields)
        for layer in range(1, count):
            y = plan.apply(kind, x.split(*widths), width, str(layer), *fields)
            total = plan.add(total.columns(0, 16), y.columns(0, 16))  # Reading the output frees its buffer.
        self.step = plan.steps[0]
        tensors = {name: random.normal(size=shape).astype(np.float32) for name, shape in plan.plain_tensors()}
        self.runner = StepRunner(plan.steps, Weights(Checkpoint(Path(name), tensors)), cpu, [x], [total])
        self._input = random.normal(size=(BATCH_ROWS, x.width)).astype(np.float32)
        self._output = np.empty((BATCH_ROWS, total.width), np.float32)

    def seconds_per_token(self, sequence: Sequence, rows: int, calls: int, clock: Callable[[], float]) -> float:
        start = clock()
        for _ in range(calls):
            self.runner.run([Feed(sequence, [0] * rows, rows)], [self._input[:rows]], [self._output[:rows]])
        return (clock() - start) / (rows * calls * self.count)


def report(name: str, cpu: Device, rounds: int) -> None:
    clock = time.process_time if cpu.threads == 1 else time.perf_counter
    layers = Layers(name, PREFILL_LAYERS, cpu)
    step, sequence = layers.step, layers.runner.new_sequence()
    prefill = min(layers.seconds_per_token(sequence, BATCH_ROWS, 1, clock) for _ in range(rounds))
    line = f"{name}: prefill {1e6 * prefill:.2f} us"
    if isinstance(step, Scan):
        products = (3 if isinstance(step, DeltaRule) else 2) * step.carried_floats
        line += f", {products / prefill / max(cpu.arithmetic_peak(integer=False) for _ in range(3)):.0%} of the peak"

    state_bytes = layers.runner.bytes_for(1) // PREFILL_LAYERS
    layers = Layers(name, min(MOST_LAYERS, DECODE_BYTES // state_bytes), cpu)
    sequence = layers.runner.new_sequence()
    decode = min(layers.seconds_per_token(sequence, 1, CHUNK, clock) for _ in range(rounds))
    line += f"; decode {1e6 * decode:.1f} us"
    if isinstance(step, Scan):
        bandwidth = max(cpu.bandwidth(np.ones(DECODE_BYTES, np.uint8)) for _ in range(2))
        line += f", {4 * step.carried_floats / decode / bandwidth:.0%} of the bandwidth"
    print(line)


def report_depth(name: str, cpu: Device, rounds: int, depth: int) -> None:
    clock = time.process_time if cpu.threads == 1 else time.perf_counter
    layers = Layers(name, PREFILL_LAYERS, cpu)
    shallow, deep = layers.runner.new_sequence(), layers.runner.new_sequence()
    layers.seconds_per_token(deep, BATCH_ROWS, depth // BATCH_ROWS, clock)
    times = [[layers.seconds_per_token(each, 1, CHUNK, clock) for each in (shallow, deep)] for _ in range(rounds)]
    first, second = np.min(times, axis=0)
    print(f"{name}: decode at depth {depth} takes {second / first:.2f} times as long as at depth 0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="time the shapes whose names contain this")
    for name, default in {"threads": 2, "rounds": 7, "depth": 8192}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    cpu = choose_cpu(options.threads)
    print("Times are for one token in one layer. The shares count only the matrices: their products, and one read.")
    for name in (name for name in SHAPES if options.only in name):
        report(name, cpu, options.rounds)
        if options.depth:
            report_depth(name, cpu, options.rounds, options.depth)


if __name__ == "__main__":
    main()
