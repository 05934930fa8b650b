"""Measure one attention layer of each model's shape on one thread, beside the core's peak fp32 arithmetic.

Times are CPU times, but measuring the peak needs an idle machine. One layer's pages may fit in the last-level cache.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from taut.graph.attention import Heads, Rope
from taut.graph.executor import BATCH_ROWS
from taut.graph.plan import Plan
from taut.graph.weights import Weights
from taut.kernels.cpu import Cpu, choose_cpu
from taut.lm.generate.engine import Feed, StepRunner
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.layout import Layout
from taut.store.checkpoint import Checkpoint

SHAPES = {
    "Llama 3 8B": (Heads(32, 8, 128), {}),
    "gpt-oss": (Heads(64, 8, 64), {"sinks": "sinks"}),
    "gpt-oss, window": (Heads(64, 8, 64), {"sinks": "sinks", "window": 128}),
    "Gemma 2 9B": (Heads(16, 8, 256), {"cap": 50.0}),
    "Qwen3.5 35B": (Heads(16, 2, 256), {}),
    "Gemma 4 E2B, global": (Heads(8, 1, 512), {}),
    "GLM-4.7-Flash": (Heads(20, 1, 64, latent=512), {}),
    "Mistral Small 4": (Heads(32, 1, 64, latent=256), {}),
    "DeepSeek V3": (Heads(128, 1, 64, latent=512), {}),
}
DECODED = 16


def measure(name: str, encoding: str, options: argparse.Namespace, cpu: Cpu) -> str:
    (heads, settings), plan, random = SHAPES[name], Plan(), np.random.default_rng(0)
    widths = [heads.queries * heads.size, *(heads.kv * size for size in heads.sizes), heads.queries * heads.latent]
    values = [plan.new_value(width) for width in widths if width]
    result = plan.attend(values, heads, rope=Rope(tuple(0.8 ** np.arange(heads.size // 2))), **settings)
    weights = Weights(Checkpoint(Path(name), {"sinks": np.zeros(heads.queries, np.float32)}))
    runner = StepRunner(plan.steps, weights, cpu, values, [result], KvCache(Layout(plan.steps, encoding), cpu))
    inputs = [random.standard_normal((BATCH_ROWS, value.width), np.float32) for value in values]
    output, sequence = np.empty((BATCH_ROWS, result.width), np.float32), runner.new_sequence()
    for _ in range(options.depth // BATCH_ROWS):
        runner.run([Feed(sequence, [0] * BATCH_ROWS, BATCH_ROWS)], inputs, [output])

    def seconds_a_token(rows: int, calls: int) -> float:
        fork, given = sequence.fork(), [array[:rows] for array in inputs]
        fork.reserve(1)
        start = time.process_time()
        for _ in range(calls):
            runner.run([Feed(fork, [0] * rows, rows)], given, [output[:rows]])
        return (time.process_time() - start) / (rows * calls)

    report, peak = [], cpu.arithmetic_peak(integer=False)
    for test, rows, calls in [("prefill", BATCH_ROWS, 1), ("decode", 1, DECODED)]:
        best = min(seconds_a_token(rows, calls) for _ in range(options.rounds))
        seen = settings.get("window", len(sequence.tokens) + rows * calls / 2)
        work = heads.queries * (sum(heads.sizes) + heads.latent) * seen
        report.append(f"{test} {1e6 * best:,.0f} µs a token, {work / best / peak:.0%} of the peak")
    return f"{name}, {encoding}: {'; '.join(report)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES])
    parser.add_argument("--encodings", nargs="+", choices=["f16", "q8", "q4"], default=["f16", "q4"])
    parser.add_argument("--depth", type=int, default=2048, help="the number of tokens that are already cached")
    parser.add_argument("--rounds", type=int, default=5)
    options, cpu = parser.parse_args(), choose_cpu(1)
    for name in options.shapes:
        for encoding in options.encodings:
            print(measure(name, encoding, options, cpu), flush=True)


if __name__ == "__main__":
    main()
