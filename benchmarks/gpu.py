"""Check every GPU kernel against its twin, and time it. This needs no download or C++ build. See docs/gpu.md."""

import argparse
import copy
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("src", "tests")]

import numpy as np
import packed
import torch
import triton
from gpu_checks import CHECKS, random_language_model

from taut.errors import TautError
from taut.formats.lossless import LosslessMatrix
from taut.formats.masked import MaskedFloats
from taut.formats.matrix import Matrix
from taut.graph.attention import Heads
from taut.kernels.triton.gpu import Gpu, check_hardware
from taut.kernels.triton.launcher import Launcher
from taut.kernels.triton.matrix import GpuMatrix
from taut.lm.generate.engine import Engine
from taut.lm.measure.speed import measure_speed
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.layout import Layout
from taut.store.dtypes import to_bf16

COPIES = 8  # Timing cycles through this many copies of a matrix, so that none is read from the GPU's cache.


def normal(random: np.random.Generator, *shape: int) -> np.ndarray:
    return to_bf16(random.standard_normal(shape, np.float32))


FORMATS: dict[str, Callable[..., Matrix]] = {
    **{f"{bits} bits": partial(packed.random_grouped, bits=bits, block=128) for bits in (4, 2, 3, 6, 8)},
    "lossless": lambda random, *shape: LosslessMatrix.of(normal(random, *shape), 8),
    "masked, half kept": lambda random, *shape: MaskedFloats.of(normal(random, *shape), random.random(shape) < 0.5),
}


def checks(gpu: Gpu, options: argparse.Namespace) -> bool:
    failures = 0
    for name, check in CHECKS.items():
        try:
            error, limit = max(
                ((each.error, each.limit(gpu)) for each in check(gpu)), key=lambda both: not both[0] <= both[1]
            )
            outcome = "ok" if error <= limit else f"FAILED: off by {error:.1e}, over {limit:.0e}"
        except Exception as problem:
            outcome = f"FAILED: {problem!r:.500}"
        failures += outcome != "ok"
        print(f"{name}: {outcome}", flush=True)
    print(f"{len(CHECKS) - failures} of {len(CHECKS)} checks passed")
    return not failures


def seconds_in_turns(launcher: Launcher, works: list[Callable[[], object]], rounds: int) -> list[list[float]]:
    """Time the functions in alternating rounds. Each runs as a CUDA graph, which excludes Python's overhead."""
    replays, times = [launcher.capture(work) for work in works], [list[float]() for _ in works]
    repeats = 20 if launcher.is_real else 1
    for _ in range(rounds):
        for replay, own in zip(replays, times, strict=True):
            launcher.wait()
            start = time.perf_counter()
            for _ in range(repeats):
                replay()
            launcher.wait()
            own.append((time.perf_counter() - start) / repeats)
    return times


def copy_of(matrix: GpuMatrix) -> GpuMatrix:
    return copy.deepcopy(matrix, {id(matrix._launcher): matrix._launcher})


def multiply_all(matrices: list[GpuMatrix], x: torch.Tensor, y: torch.Tensor) -> None:
    for matrix in matrices:
        matrix.multiply(matrix.prepare(x), y)


def multiply_dense(matrices: list[torch.Tensor], x: torch.Tensor) -> list[torch.Tensor]:
    return [x @ matrix.T for matrix in matrices]


def products(gpu: Gpu, options: argparse.Namespace) -> None:
    """Time each format's product. This includes rotating and quantizing the input, which Q, K and V would share."""
    launcher, size, bandwidth = gpu.launcher, options.size, gpu.bandwidth(np.ones(1 << 20, np.uint8))
    print(f"{size} x {size} weights; measured bandwidth {bandwidth / 1e9:,.0f} GB/s")
    with launcher.working():
        dense = [torch.randn(size, size, dtype=torch.bfloat16, device=launcher.place) for _ in range(COPIES)]
        for name, make in FORMATS.items():
            first = GpuMatrix(launcher, make(np.random.default_rng(0), size, size))
            copies = [first, *(copy_of(first) for _ in range(COPIES - 1))]
            for rows in options.rows:
                x, y = torch.randn(rows, size, device=launcher.place), launcher.empty(rows, size)
                works = [partial(multiply_all, copies, x, y), partial(multiply_dense, dense, x.bfloat16())]
                ours, theirs = seconds_in_turns(launcher, works, options.rounds)
                ratios, each = np.divide(theirs, ours), statistics.median(ours) / COPIES
                print(
                    f"{name}, {rows} rows: {each * 1e6:,.1f} us, {np.median(ratios):.2f} x BF16 "
                    f"({ratios.min():.2f}-{ratios.max():.2f}), {first.nbytes / each / bandwidth:.0%} of the bandwidth",
                    flush=True,
                )


def engine(gpu: Gpu, options: argparse.Namespace) -> None:
    """Time a whole model, including Python's overhead. By default it has the shape of SmolLM2-1.7B."""
    width, make = options.size // 4, FORMATS["4 bits"]
    heads, made = Heads(max(1, width // 64), max(1, width // 64), 64), dict[tuple[int, ...], Matrix]()

    def copied(random: np.random.Generator, *shape: int) -> Matrix:
        made[shape] = made.get(shape) or make(random, *shape)
        return type(made[shape])(**vars(made[shape]))

    plan, weights = random_language_model(width, options.size, heads, options.layers, 6 * options.size, copied)
    engines = {
        encoding: Engine(plan, weights, gpu, KvCache(Layout(plan.steps, encoding), gpu)) for encoding in ("f16", "q4")
    }
    for encoding, depth in [("f16", 0), ("f16", options.size // 2), ("q4", options.size // 2)]:
        speed = measure_speed(engines[encoding], options.size // 16, options.size // 128, depth, options.rounds)
        rates = f"prefill {speed.prefill_tokens_per_s:,.0f}, decode {speed.decode_tokens_per_s:,.0f} tokens/s"
        print(f"4 bits, {encoding} cache at depth {depth:,}: {rates}", flush=True)


def potential(gpu: Gpu, options: argparse.Namespace) -> None:
    """Time a potential, including copies to and from the host. The atoms are held still, as in the CPU benchmark."""
    from ase.build import bulk
    from potentials import random_model

    from taut.potential.measure.speed import seconds_for
    from taut.potential.runtime.evaluator import Evaluator
    from taut.potential.table import tabulate

    model, atoms = random_model(elements=("C",)), bulk("C", cubic=True).repeat(options.cells)
    atoms.rattle(0.04)
    evaluate = partial(
        Evaluator(model, tabulate(model), gpu), atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc
    )
    evaluate()
    print(f"Nano on {len(atoms):,} atoms of diamond: {len(atoms) / seconds_for(evaluate, 2):,.0f} atom-steps/s")


def main() -> None:
    parts = {part.__name__: part for part in (checks, products, engine, potential)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 256])
    for name, default in {"size": 8192, "layers": 24, "cells": 32, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options, start = parser.parse_args(), time.perf_counter()
    if not (is_interpreted := triton.knobs.runtime.interpret):
        check_hardware(0)
    # Skip the check on first use, so that one faulty kernel does not hide the results of the others.
    gpu = Gpu(Launcher(torch.device("cpu" if is_interpreted else "cuda:0")), torch.get_num_threads())
    print(f"{gpu.tier}, torch {torch.__version__}, Triton {triton.__version__}")
    outcomes = []
    for part in options.parts:
        try:
            outcomes.append(parts[part](gpu, options))
        except Exception:  # The remaining parts may still give useful results.
            traceback.print_exc()
            outcomes.append(False)
    print(f"Done in {time.perf_counter() - start:.0f} s")
    sys.exit(False in outcomes)


if __name__ == "__main__":
    try:
        main()
    except TautError as error:
        sys.exit(f"Error: {error}")
