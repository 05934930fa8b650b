"""Time this machine on small samples of the work that compressing does."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from taut.fit.method import Method, Site
from taut.fit.rotated import Rotated
from taut.graph.packed_operator import PackedOperator
from taut.kernels.device import Device
from taut.store.dtypes import to_bf16

Clock = Callable[[], float]
_SIDE = 1024
_FIT_INPUTS = 256  # With so few, the Hessian and the error feedback add little.
_LEAST_SECONDS = 0.12  # A sample is this long, so that other programs take their usual share of it.


@dataclass(frozen=True)
class Rates:
    """Each is a count for one second."""

    float_products: float  # These are fp32 multiply-adds, in BLAS.
    packed_products: float  # These are multiply-adds with a packed matrix.
    elements: float  # NumPy's elementwise functions go through this many values, on one thread.
    rounded_weights: float  # This is for plain rounding, without calibration.
    fitted_weights: float  # This is for the recipe's method, without its Hessian and its error feedback.


def measure_rates(device: Device, method: Method, clock: Clock = time.perf_counter) -> Rates:
    random = np.random.default_rng(0)
    square, rows = random.standard_normal((_SIDE, _SIDE), np.float32), 256
    with threadpool_limits(device.threads):
        plain = Rotated(6, scale_tries=1)
        packed = PackedOperator(plain.fit(square, Site("probe", [square], None, device)), device)
        return Rates(
            _rate(lambda: square[:rows] @ square, clock) * rows * square.size,
            _rate(lambda: packed.multiply(square[:rows]), clock) * rows * square.size,
            _rate(lambda: np.exp(square).sum(), clock) * square.size,
            _fitting_rate(plain, None, device, clock),
            _fitting_rate(method, square[:, :_FIT_INPUTS].copy() if method.needs_inputs else None, device, clock),
        )


def _rate(work: Callable[[], object], clock: Clock) -> float:
    work()
    start, count, spent = clock(), 0, 0.0
    while spent < _LEAST_SECONDS:
        work()
        count, spent = count + 1, clock() - start
    return count / spent


def _fitting_rate(method: Method, inputs: np.ndarray | None, device: Device, clock: Clock) -> float:
    """Fit ever taller matrices, until the work for each weight outweighs the fixed costs."""
    random, rows = np.random.default_rng(0), 64
    while True:
        weights = to_bf16(0.02 * random.standard_normal((rows, _FIT_INPUTS), np.float32))
        start = clock()
        method.for_inputs(_FIT_INPUTS).fit(weights, Site("probe", [weights], inputs, device))
        spent = clock() - start
        if rows > 64 and (spent > _LEAST_SECONDS or rows >= 1 << 15):  # The first fit also loads libraries.
            return weights.size / max(spent, 1e-6)
        rows *= 2
