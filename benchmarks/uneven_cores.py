"""Measure how well a model uses two cores when one of them is slower. It needs Linux and an otherwise idle machine.

A process of this script's own loads the second core. A busy load takes whole time slices, as another program does. A
load of very short bursts imitates a core that is steadily slower; those need Linux 6.12. Speeds are medians of
interleaved rounds, relative to one free core. The ideal is the speed of two free cores, times (1 + share) / 2, where
the share is the speed of one thread on the loaded core.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import platform
import statistics
import struct
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.synchronize import Event
from pathlib import Path

from taut.kernels.cpu import choose_cpu
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import open_source

BURST_SECONDS = 100e-6
SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}


def keep_busy(core: int, bursts: bool, started: Event) -> None:
    os.sched_setaffinity(0, {core})
    if bursts:  # A task that asks for a shorter time slice gets the core as soon as it wakes.
        settings = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, int(BURST_SECONDS * 1e9), 0, 0)
        ctypes.CDLL(None).syscall(SCHED_SETATTR[platform.machine()], 0, settings, 0)
    parent = os.getppid()
    started.set()
    while os.getppid() == parent:
        end = time.perf_counter() + 0.8 * BURST_SECONDS
        while time.perf_counter() < end:
            pass
        if bursts:
            time.sleep(0.5 * BURST_SECONDS)


@contextlib.contextmanager
def loaded(core: int, bursts: bool) -> Iterator[None]:
    forking = multiprocessing.get_context("fork")
    started = forking.Event()
    process = forking.Process(target=keep_busy, args=(core, bursts, started))
    process.start()
    try:
        if not started.wait(10):
            raise RuntimeError("the load did not start")
        yield
    finally:
        process.kill()
        process.join()


class Runs:
    """Runs a model on one thread or two, and keeps its speeds by condition and test."""

    def __init__(self, options: argparse.Namespace) -> None:
        source = open_source(options.model)
        self.options = options
        self.speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.engines = [Engine(source.plan, source.weights, choose_cpu(threads)) for threads in (1, 2)]
        self.engines[0].forward(Feed(self.engines[0].new_sequence(), [1] * options.prompt))
        before = set(Path("/proc/self/task").iterdir())
        self.engines[1].forward(Feed(self.engines[1].new_sequence(), [1] * options.prompt))
        (worker,) = set(Path("/proc/self/task").iterdir()) - before
        self.threads = [0, int(worker.name)]

    def measure(self, condition: str, *cores_of_threads: set[int]) -> None:
        for thread, cores in zip(self.threads, cores_of_threads, strict=False):
            os.sched_setaffinity(thread, cores)
        engine = self.engines[len(cores_of_threads) - 1]
        for test, rows in [("decode", 1), ("prefill", self.options.prompt)]:
            sequence, tokens, start = engine.new_sequence(), 0, time.perf_counter()
            while (seconds := time.perf_counter() - start) < self.options.seconds:
                if len(sequence.tokens) >= self.options.prompt:
                    sequence = engine.new_sequence()
                engine.forward(Feed(sequence, [1] * rows))
                tokens += rows
            self.speeds[condition, test].append(tokens / seconds)

    def relative(self, condition: str, test: str) -> float:
        pairs = zip(self.speeds[condition, test], self.speeds["one free core", test], strict=True)
        return statistics.median(speed / alone for speed, alone in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt", type=int, default=64, help="tokens in each prefill")
    parser.add_argument("--seconds", type=float, default=0.6, help="the least time of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("this needs two cores")
    # Where a core has two threads, the first and the last CPU still belong to different cores.
    free, slow = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    runs, both, loads = Runs(options), {free, slow}, {"busy load": False, "short bursts": True}
    placements = {
        "threads placed by the system": (both, both),
        "worker on the loaded core": ({free}, {slow}),
        "caller on the loaded core": ({slow}, {free}),
    }
    for _ in range(options.rounds):
        runs.measure("one free core", {free})
        runs.measure("two free cores", both, both)
        for load, bursts in loads.items():
            with loaded(slow, bursts):
                runs.measure(load, {slow})
                for placement, cores in placements.items():
                    runs.measure(f"{load}, {placement}", *cores)

    for test in ("decode", "prefill"):
        alone, two = statistics.median(runs.speeds["one free core", test]), runs.relative("two free cores", test)
        print(f"{test}: one free core {alone:.1f} tokens/s, two free cores {two:.2f} x")
        for load in loads:
            share = runs.relative(load, test)
            print(f"  {load}: share {share:.2f}, ideal {two * (1 + share) / 2:.2f} x")
            for placement in placements:
                print(f"    {placement}: {runs.relative(f'{load}, {placement}', test):.2f} x")


if __name__ == "__main__":
    main()
