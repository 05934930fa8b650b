"""Use an NVIDIA GPU as a device. With TRITON_INTERPRET=1, Triton's interpreter stands in for it."""

import functools
import time
from collections.abc import Callable

import numpy as np
import torch
import triton

from taut.errors import InputError
from taut.kernels.cpu import choose_cpu
from taut.kernels.device import Device
from taut.kernels.program import Record
from taut.kernels.triton.arena import GpuArena
from taut.kernels.triton.executor import Program
from taut.kernels.triton.first_use import check_plain_codes
from taut.kernels.triton.fitting import JOBS
from taut.kernels.triton.launcher import Launcher

_OLDEST_CAPABILITY = (8, 0)
_LEAST_PROBE_BYTES = 1 << 30  # This is far beyond a GPU's cache.


class Gpu(Device):
    is_gpu = True

    def __init__(self, launcher: Launcher, threads: int) -> None:
        self.launcher, self.threads = launcher, threads
        self.tier = torch.cuda.get_device_name(launcher.place) if launcher.is_real else "Triton's interpreter"

    @property
    def host(self) -> Device:
        return choose_cpu(self.threads)

    def new_arena(self) -> GpuArena:
        return GpuArena(self.launcher)

    def compile(self, records: list[Record]) -> Callable[[Record], None]:
        return Program(self.launcher, records).run

    def run_job(self, job: Record) -> None:
        if job.kind not in JOBS:
            raise ValueError(f"a GPU runs no job of the kind {job.kind}")
        with self.launcher.working():
            JOBS[job.kind](self.launcher, job)

    def bandwidth(self, data: np.ndarray) -> float:
        with self.launcher.working():
            size = max(data.nbytes, _LEAST_PROBE_BYTES if self.launcher.is_real else 0)
            probe = torch.ones(size // 4, device=self.launcher.place)
            return probe.nbytes / self._least_seconds(probe.sum)

    def arithmetic_peak(self, *, integer: bool) -> float:
        """Measure the peak of torch's own products: int8 on the tensor cores, or fp32."""
        with self.launcher.working():
            size = 4096 if self.launcher.is_real else 256
            square = torch.ones(size, size, dtype=torch.int8 if integer else torch.float32, device=self.launcher.place)
            return size**3 / self._least_seconds(lambda: (torch._int_mm if integer else torch.mm)(square, square.T))

    def _least_seconds(self, work: Callable[[], object], calls: int = 10) -> float:
        times = []
        for _ in range(4):
            self.launcher.wait()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            self.launcher.wait()
            times.append((time.perf_counter() - start) / calls)
        return min(times)


@functools.cache
def open_gpu(index: int, threads: int) -> Gpu:
    return Gpu(_open_launcher(index), threads)


@functools.cache
def _open_launcher(index: int) -> Launcher:
    if triton.knobs.runtime.interpret:
        launcher = Launcher(torch.device("cpu"))
    else:
        check_hardware(index)
        launcher = Launcher(torch.device("cuda", index))
    check_plain_codes(launcher)
    return launcher


def check_hardware(index: int) -> None:
    if not torch.version.cuda:
        raise InputError(
            f"The device is cuda, but PyTorch {torch.__version__} is built without CUDA. "
            "Install its CUDA build on a machine with an NVIDIA GPU, or use the device cpu."
        )
    if index >= (count := torch.cuda.device_count()):
        raise InputError(
            f"The device is cuda:{index}, and PyTorch finds {count} GPUs. "
            "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES, or use the device cpu."
        )
    if torch.cuda.get_device_capability(index) < _OLDEST_CAPABILITY:
        raise InputError(
            f"The GPU is a {torch.cuda.get_device_name(index)}, and taut needs compute capability 8.0 or later. "
            "Use the device cpu."
        )
