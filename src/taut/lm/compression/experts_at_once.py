"""Fit several experts at once, each on one thread.

An expert of a large mixture is too small to share among many threads, and a fifth of its time is spent in NumPy.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from taut.graph.plan import Experts
from taut.interrupts import interruptible
from taut.kernels.cpu import Cpu
from taut.kernels.device import Device
from taut.lm.compression.memory import working_memory

_WIDEST = 4096  # A wider expert keeps all threads busy, and would take too long to stop.
_BYTES_A_HESSIAN_ENTRY = 48  # This covers an expert's Hessian with its copies, and its calibration rows.
_Result = TypeVar("_Result")


@interruptible
def map_experts(fit: Callable[[int, Device], _Result], step: Experts, device: Device) -> list[_Result]:
    """Return `fit(number, device)` for each expert. The kernels give the same bits on any number of threads."""
    count, widest = len(step.experts), max(linear.inputs for linear in step.experts[0].linears().values())
    has_room = device.threads * _BYTES_A_HESSIAN_ENTRY * widest**2 <= working_memory()
    if not (isinstance(device, Cpu) and 1 < device.threads <= count // 2 and widest <= _WIDEST and has_room):
        return [fit(number, device) for number in range(count)]
    own = threading.local()

    def fit_here(number: int) -> _Result:
        if not hasattr(own, "device"):
            own.device = Cpu(device.tier, 1)
        return fit(number, own.device)

    pool = ThreadPoolExecutor(device.threads, "taut experts")
    try:
        return [*pool.map(fit_here, range(count))]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
