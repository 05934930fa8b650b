"""Approximate the product of two matrices through low-rank factors of both."""

import time
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

from taut.errors import InputError, check_integer, check_number
from taut.fit.conversion import divided, nearest_codes
from taut.formats.numbers import ocp_float_levels
from taut.interrupts import interruptible

_OVERSAMPLING = 10
_POWER_ITERATIONS = 2
_FIRST_RANK = 64
Method = Literal["exact", "randomized"]


@dataclass(frozen=True, kw_only=True, eq=False)
class FactoredProduct:
    """The result of `factored_product`. `left @ right` approximates the product."""

    left: np.ndarray
    right: np.ndarray
    ranks: tuple[int, int]
    methods: tuple[Method, Method]  # Names the kind of SVD that each operand got.
    relative_error: float  # It is in the Frobenius norm, and estimated from random vectors.
    seconds: float  # This includes the factoring.


@interruptible
def factored_product(
    a: npt.ArrayLike, b: npt.ArrayLike, *, rank: int | None = None, energy: float = 0.99, fp8: bool = False
) -> FactoredProduct:
    """Approximate `a @ b` in float32, from each operand's `rank` leading singular vectors.

    Without `rank`, each operand keeps enough vectors to hold the share `energy` of its squared singular values. `fp8`
    rounds the vectors to E4M3 first. This pays only when the operands are near low rank, so look at `relative_error`.
    """
    if rank is not None:
        check_integer("rank", rank, 1)
    check_number("energy", energy, 0, 1, "as the share to keep")
    (first, first_scale), (second, second_scale) = _operand("a", a), _operand("b", b)
    if first.shape[1] != second.shape[0]:
        raise InputError(f"a has shape {first.shape} and b {second.shape}; a needs as many columns as b has rows.")
    start = time.perf_counter()
    (u, s, v, first_method), (p, t, q, second_method) = (_factor(m, rank, energy, fp8) for m in (first, second))
    core = s[:, None] * (v @ p) * t
    left, right = (u, core @ q) if len(s) <= len(t) else (u @ core, q)
    seconds = time.perf_counter() - start
    probes = np.random.default_rng(1).standard_normal((second.shape[1], 16), np.float32)
    exact = first @ (second @ probes)
    error = float(np.linalg.norm(left @ (right @ probes) - exact)) / max(float(np.linalg.norm(exact)), 1e-30)
    return FactoredProduct(
        left=left * first_scale,
        right=right * second_scale,
        ranks=(len(s), len(t)),
        methods=(first_method, second_method),
        relative_error=error,
        seconds=seconds,
    )


def _operand(name: str, values: npt.ArrayLike) -> tuple[np.ndarray, np.float32]:
    try:
        matrix = np.asarray(values)
    except ValueError:
        matrix = np.empty(0)
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "fiu":
        raise InputError(f"{name} has shape {matrix.shape} and type {matrix.dtype}; give a matrix of real numbers.")
    peak = max(float(matrix.max()), -float(matrix.min()))
    if not peak < 1e30:
        raise InputError(f"{name} holds {peak}; give finite numbers below 1e30.")
    scale = np.float32(max(peak, 1e-30))
    return np.divide(matrix, scale, dtype=np.float32), scale


def _factor(
    matrix: np.ndarray, rank: int | None, energy: float, fp8: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Method]:
    """Return a truncated SVD, randomized while the rank is small. The rank doubles until it holds `energy`."""
    wanted, tried = energy * np.square(matrix).sum(dtype=np.float64), rank or _FIRST_RANK
    while True:
        method: Method = "randomized" if 4 * (tried + _OVERSAMPLING) <= min(matrix.shape) else "exact"
        u, s, v = (
            _randomized_svd(matrix, tried) if method == "randomized" else np.linalg.svd(matrix, full_matrices=False)
        )
        kept = rank or 1 + int(np.searchsorted(np.cumsum(np.square(s, dtype=np.float64)), wanted))
        if kept <= tried or method == "exact":
            u, s, v = u[:, :kept], s[:kept], v[:kept]
            return (_as_fp8(u.T).T, s, _as_fp8(v), method) if fp8 else (u, s, v, method)
        tried *= 2


def _randomized_svd(matrix: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sketch = np.random.default_rng(0).standard_normal((matrix.shape[1], rank + _OVERSAMPLING), np.float32)
    basis = np.linalg.qr(matrix @ sketch).Q
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(matrix @ np.linalg.qr(matrix.T @ basis).Q).Q
    u, s, v = np.linalg.svd(basis.T @ matrix, full_matrices=False)
    return basis @ u, s, v


def _as_fp8(rows: np.ndarray) -> np.ndarray:
    levels = ocp_float_levels(4, 3)
    scales = np.abs(rows).max(axis=1, keepdims=True) / levels.max()
    return np.asarray(levels[nearest_codes(levels, divided(rows, scales))] * scales)
