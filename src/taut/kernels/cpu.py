"""Use the CPU as a device, with one instruction-set tier and a pool of threads."""

import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from taut.errors import InputError, TautError
from taut.kernels.arena import HostArena
from taut.kernels.device import Device, choose_threads
from taut.kernels.program import Record

if TYPE_CHECKING:
    from taut.kernels import _native


def _extension() -> Any:
    """Import the native module on first use, so that a GPU runs without it."""
    try:
        return importlib.import_module("taut.kernels._native")
    except ImportError as problem:
        raise TautError(f"Cannot load the CPU kernels: {problem}. Install taut with pip, which builds them.") from None


def supported_tiers() -> list[str]:
    """Return the tiers that were built and that this CPU runs, fastest first."""
    return list(_extension().supported_tiers())


class Cpu(Device):
    def __init__(self, tier: str, threads: int, team: int = 0) -> None:
        """Load a tier. `team` may be the address of a GOMP_parallel, whose threads then do the work."""
        self.tier = tier
        self.threads = threads
        self._device: _native.Device = _extension().Device(str(Path(_extension().__file__).parent), tier, threads, team)

    @property
    def host(self) -> "Cpu":
        return self

    def new_arena(self) -> HostArena:
        return HostArena()

    def _program(self, records: list[Record]) -> "_native.Program":
        return _extension().Program(self._device, records)  # type: ignore[no-any-return]

    def compile(self, records: list[Record]) -> Callable[[Record], None]:
        return self._program(records).run

    def compile_map(self, records: list[Record]) -> Callable[[np.ndarray, np.ndarray, np.ndarray | None], None]:
        """Compile a program that only maps rows. Any thread may call it with float32 rows, their results and a bias."""
        return self._program(records).map

    def run_job(self, job: Record) -> None:
        self._device.run_job(job)

    def bandwidth(self, data: np.ndarray) -> float:
        """Return the best bytes per second at which the threads read `data`, in one stream each or in several."""
        return max(self._rate("bandwidth", {"interleaved": many}, {"data": data}) for many in (False, True) * 4)

    def arithmetic_peak(self, *, integer: bool) -> float:
        """Return the best int8 or fp32 multiply-adds per second, from registers."""
        return max(self._rate("arithmetic", {"integer": integer}, {}) for _ in range(5))

    def _rate(self, kind: str, numbers: dict[str, float], arrays: dict[str, np.ndarray]) -> float:
        rate = np.zeros(1)
        self.run_job(Record(kind, numbers, arrays, {"rate": rate}))
        return float(rate[0])


_shared_cpu = functools.cache(Cpu)


def choose_cpu(threads: int | None = None, team: int = 0) -> Cpu:
    """Use the fastest tier, unless the environment variable TAUT_KERNELS names another."""
    threads, tiers = choose_threads(threads), supported_tiers()
    tier = os.environ.get("TAUT_KERNELS") or next(iter(tiers), "portable")
    if tier not in tiers and tier.isascii() and _extension().cpu_runs(tier):
        raise InputError(
            f"The {tier} kernels were left out of this build. Run `make setup`, or install taut with pip, "
            "to build every tier."
        )
    if tier not in tiers:
        raise InputError(f"TAUT_KERNELS is {tier!r}, but this CPU runs {', '.join(tiers)}. Name one, or unset it.")
    return _shared_cpu(tier, threads, team)
