"""Define what the CPU and a GPU both offer. They run the same records."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from taut.errors import check_integer
from taut.kernels.arena import Arena
from taut.kernels.program import Record
from taut.system.machine import usable_cores

# The first two must equal those of csrc/attention/contract.h.
PAGE_SLOTS = 64
MAX_HEAD_SIZE = 512
MAX_THREADS = 1024
CHUNK = 16  # A recurrent step starts a chunk at each multiple of this position, as in csrc/recurrent/contract.h.


class Device(ABC):
    tier: str  # Names the instruction set, or the GPU.
    threads: int  # Counts the CPU's threads.
    is_gpu = False

    @property
    @abstractmethod
    def host(self) -> "Device":
        """Return the CPU, for work that only it does."""

    @abstractmethod
    def new_arena(self) -> Arena: ...

    @abstractmethod
    def compile(self, records: list[Record]) -> Callable[[Record], None]:
        """Return a function that runs the program on a batch, for one caller at a time."""

    @abstractmethod
    def run_job(self, job: Record) -> None: ...

    @abstractmethod
    def bandwidth(self, data: np.ndarray) -> float:
        """Measure the bytes read in a second, from `data` or from as much of the device's own memory."""

    @abstractmethod
    def arithmetic_peak(self, *, integer: bool) -> float:
        """Measure the multiply-adds done in a second."""


def choose_threads(threads: int | None) -> int:
    if threads is not None:
        check_integer("threads", threads, 1, MAX_THREADS)
    return int(threads or usable_cores())
