"""The CPU as a device: one instruction-set tier and a pool of threads."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from taut.errors import InputError, TautError, check_integer
from taut.kernels import _native
from taut.kernels.program import Record
from taut.kernels.threads import default_threads

PAGE_SLOTS = _native.PAGE_SLOTS
MAX_HEAD_SIZE = _native.MAX_HEAD_SIZE
MAX_THREADS = 1024
supported_tiers = _native.supported_tiers


class Cpu:
    def __init__(self, tier: str, threads: int, team: int = 0) -> None:
        """`team` is the address of a GOMP_parallel, whose threads then do the work."""
        self.tier = tier
        self.threads = threads
        try:
            self._device = _native.Device(str(Path(_native.__file__).parent), tier, threads, team)
        except RuntimeError as problem:
            raise TautError(f"Cannot load the {tier} kernels: {problem}. Install taut again.") from None

    def compile(self, records: list[Record]) -> Callable[[Record], None]:
        """A function that runs the program on a batch, for one caller at a time."""
        return _native.Program(self._device, records).run

    def compile_map(self, records: list[Record]) -> Callable[[np.ndarray, np.ndarray, np.ndarray | None], None]:
        """For a program that only maps rows: a function of float32 rows, their results and a bias, for any thread."""
        return _native.Program(self._device, records).map

    def run_job(self, job: Record) -> None:
        self._device.run_job(job)

    def bandwidth(self, data: np.ndarray) -> float:
        """The best bytes per second at which the threads read `data`, in one stream each or in several."""
        return max(self._device.bytes_read_per_second(data, interleaved) for interleaved in (False, True) * 4)

    def arithmetic_peak(self, *, integer: bool) -> float:
        """The best int8 or fp32 multiply-adds per second, from registers."""
        return max(self._device.multiply_adds_per_second(integer) for _ in range(5))


_shared_cpu = functools.cache(Cpu)


def choose_cpu(threads: int | None = None, team: int = 0) -> Cpu:
    """Uses the fastest tier, unless the environment variable TAUT_KERNELS names another."""
    if threads is not None:
        check_integer("threads", threads, 1, MAX_THREADS)
    tiers = supported_tiers()
    tier = os.environ.get("TAUT_KERNELS") or tiers[0]
    if tier not in tiers:
        raise InputError(f"TAUT_KERNELS is {tier!r}, but this CPU runs {', '.join(tiers)}. Name one, or unset it.")
    return _shared_cpu(tier, int(threads or default_threads()), team)
