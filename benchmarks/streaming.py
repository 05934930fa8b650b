"""Measure the share of the memory bandwidth that each format's matrix product reaches. See docs/benchmarks.md."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

from taut.fit.method import Site
from taut.formats.dense import DenseMatrix
from taut.formats.matrix import Matrix
from taut.formats.stored import describe_matrices, read_matrices
from taut.graph.executor import Executor
from taut.graph.plan import Plan
from taut.graph.values import Linear
from taut.kernels.cpu import Cpu, choose_cpu
from taut.lm.models.source import packed_weights
from taut.recipes.catalogue import RECIPES
from taut.store.dtypes import to_bf16
from taut.store.tensor_file import TensorFile, write_tensors

OUTPUTS, INPUTS = 8192, 2048  # An MLP of SmolLM2-1.7B multiplies two matrices of this shape in one step.
DENSE = "bf16"
# These recipes are skipped, because each runs on the same kernel as another that is timed.
SAME_KERNELS = {"lossless-archive", "slicegpt", "wanda-50", "wanda-2of4", "wanda-6of8"}


def fitted(name: str, work: Path, cpu: Cpu) -> Matrix:
    path = work / f"{name}.safetensors"
    if not path.exists():
        random = np.random.default_rng(0)
        weights = to_bf16(0.02 * random.standard_normal((OUTPUTS, INPUTS), np.float32))
        inputs = random.standard_normal((4096, INPUTS), np.float32) * random.lognormal(0, 0.7, INPUTS).astype(
            np.float32
        )
        site = Site(name, [weights], inputs, cpu)
        matrix = DenseMatrix.of(weights) if name == DENSE else RECIPES[name].method_for("up").fit(weights, site)
        write_tensors(path, *describe_matrices({name: matrix}))
    return read_matrices(TensorFile(path))[name]


def measure(name: str, options: argparse.Namespace, cpu: Cpu) -> str:
    matrix, path = fitted(name, options.work, cpu), options.work / "copies.safetensors"
    names = [f"w{number}" for number in range(2 * round(options.megabytes * 1e6 / matrix.nbytes / 2))]
    write_tensors(path, *describe_matrices(dict.fromkeys(names, matrix)))
    file, plan = TensorFile(path), Plan(1)
    x = plan.new_value(INPUTS)
    for pair in zip(names[::2], names[1::2], strict=True):
        plan.add(*plan.project(x, *(Linear(each, "up", OUTPUTS, INPUTS) for each in pair)))
        plan.activate("relu", plan.steps[-1].outputs[0].columns(0, 16))
    outputs = [step.outputs[0] for step in plan.steps[2::3]]
    executor = Executor.of_steps(plan.steps, packed_weights(file), cpu, [x, *outputs])

    def seconds(rows: int) -> float:
        inputs, results = np.ones((rows, INPUTS), np.float32), [np.empty((rows, 16), np.float32) for _ in outputs]
        times = []
        for _ in range(8):  # The bandwidth, too, is the best of eight.
            start = time.perf_counter()
            executor.map([inputs], results)
            times.append(time.perf_counter() - start)
        return min(times)

    shares, ratios, size = [], {rows: list[float]() for rows in options.rows}, len(names) * matrix.nbytes
    for _ in range(options.rounds):
        bandwidth, one = cpu.bandwidth(np.frombuffer(file.data, np.uint8)), seconds(1)
        shares.append(size / one / bandwidth)
        for rows, found in ratios.items():
            found.append(seconds(rows) / one)
    path.unlink()
    many = "".join(f"; {rows} rows {statistics.median(found):.2f} x" for rows, found in ratios.items())
    share = f"{statistics.median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%}) of {bandwidth / 1e9:.0f} GB/s"
    return f"{name}: {8 * matrix.nbytes / OUTPUTS / INPUTS:.2f} bits, {share}{many}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=[DENSE, *(name for name in RECIPES if name not in SAME_KERNELS)])
    parser.add_argument("--work", type=Path, required=True, help="the folder that keeps the matrices between runs")
    parser.add_argument("--rows", type=int, nargs="*", default=[], help="batch sizes to time against a single row")
    for name, default in {"megabytes": 500, "threads": 2, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.formats:
        print(measure(name, options, choose_cpu(options.threads)), flush=True)


if __name__ == "__main__":
    main()
