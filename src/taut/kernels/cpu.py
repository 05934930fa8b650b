"""The CPU as a device: one instruction-set tier and a pool of threads."""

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
    """Imported on first use, so that a GPU runs without it."""
    try:
        return importlib.import_module("taut.kernels._native")
    except ImportError as problem:
        raise TautError(f"Cannot load the CPU kernels: {problem}. Install taut with pip, which builds them.") from None


def supported_tiers() -> list[str]:
    return list(_extension().supported_tiers())


class Cpu(Device):
    def __init__(self, tier: str, threads: int, team: int = 0) -> None:
        """`team` is the address of a GOMP_parallel, whose threads then do the work."""
        self.tier = tier
        self.threads = threads
        try:
            self._device: _native.Device = _extension().Device(
                str(Path(_extension().__file__).parent), tier, threads, team
            )
        except RuntimeError as problem:
            raise TautError(f"Cannot load the {tier} kernels: {problem}. Install taut again.") from None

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
        """For a program that only maps rows: a function of float32 rows, their results and a bias, for any thread."""
        return self._program(records).map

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
    threads, tiers = choose_threads(threads), supported_tiers()
    tier = os.environ.get("TAUT_KERNELS") or tiers[0]
    if tier not in tiers:
        raise InputError(f"TAUT_KERNELS is {tier!r}, but this CPU runs {', '.join(tiers)}. Name one, or unset it.")
    return _shared_cpu(tier, threads, team)
