"""Code principal components as KVTC does. A run of them shares a format, with a shift and a scale for each token."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from taut.formats.numbers import ocp_float_levels

RUN_SIZES = (1, 16, 64, 256, 1024)
WIDTHS = (0, 2, 4, 8)  # These stand for dropped, INT2, INT4 and FP8.
SIDE_BITS = 32
_SINGLES = 16  # Only the leading components may have a run of their own.
_GAUSSIAN_STEPS = {2: 0.996, 4: 0.335}  # These are the steps of the best uniform grids for a unit normal distribution.
_FP8 = np.unique(ocp_float_levels(4, 3)).astype(np.float32)
_LEVELS = {bits: np.arange(1 << bits, dtype=np.float32) - ((1 << bits) - 1) / 2 for bits in (2, 4)}
_LEVELS[8] = np.pad(_FP8, (0, 256 - len(_FP8)), "edge")
_BY_BYTE = {
    bits: levels[np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1] for bits, levels in _LEVELS.items()
}


class Run(NamedTuple):
    size: int
    bits: int

    @property
    def cost(self) -> int:
        """Return the bits that each token takes."""
        return self.size * self.bits + SIDE_BITS if self.bits else 0

    def bytes_for(self, tokens: int) -> int:
        return tokens * (SIDE_BITS // 8 + -(-self.size * self.bits // 8))


def _round(coefficients: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the fp16 shifts and scales as [2][token][1], and the codes."""
    shifts = np.clip(coefficients.mean(axis=1, keepdims=True), -6e4, 6e4).astype(np.float16)
    rest, levels = coefficients - shifts, _LEVELS[bits]
    steps = np.abs(rest).max(axis=1, keepdims=True) / levels[-1]
    if bits in _GAUSSIAN_STEPS:
        steps = np.minimum(steps, _GAUSSIAN_STEPS[bits] * rest.std(axis=1, keepdims=True))
    scales = np.clip(steps, 1e-7, 6e4).astype(np.float16)
    rest /= scales
    if bits == 8:
        codes = np.searchsorted((_FP8[1:] + _FP8[:-1]) / 2, rest)
    else:
        codes = np.rint(np.clip(rest - levels[0], 0, len(levels) - 1))
    return np.array([shifts, scales]), codes.astype(np.uint8)


def run_error(coefficients: np.ndarray, bits: int) -> float:
    if bits:
        (shifts, scales), codes = _round(coefficients, bits)
        coefficients = coefficients - shifts - scales * _LEVELS[bits][codes]
    return float(np.square(coefficients).sum(dtype=np.float64))


def measure_runs(coefficients: np.ndarray) -> dict[int, dict[Run, float]]:
    """Return the squared error of every run that may start at each component. The last run may be short."""
    width, errors = coefficients.shape[1], dict[int, dict[Run, float]]()
    for size in RUN_SIZES:
        for start in range(0, min(width, _SINGLES) if size == 1 else width, min(size, max(64, size // 8))):
            part = coefficients[:, start : start + size]
            errors.setdefault(start, {}).update({Run(part.shape[1], bits): run_error(part, bits) for bits in WIDTHS})
    return errors


def allocate(errors: Mapping[int, Mapping[Run, float]], width: int, budget: int) -> list[Run]:
    """Return the runs that cover `width` components with the least error in `budget` bits, by dynamic programming."""
    least = {width: np.zeros(budget + 1)}  # Holds the least error from each start to the end, by number of bits.
    for start in sorted(errors, reverse=True):
        best = least[start] = np.full(budget + 1, np.inf)
        for run, error in errors[start].items():
            if run.cost <= budget and start + run.size in least:
                rest = least[start + run.size][: budget + 1 - run.cost]
                np.minimum(best[run.cost :], rest + error, out=best[run.cost :])
    runs: list[Run] = []
    while (start := sum(run.size for run in runs)) < width:
        possible = [run for run in errors[start] if run.cost <= budget and start + run.size in least]
        runs.append(min(possible, key=lambda run: errors[start][run] + least[start + run.size][budget - run.cost]))
        budget -= runs[-1].cost
    return runs


def encode(coefficients: np.ndarray, runs: Sequence[Run]) -> bytes:
    """Return, run by run, the shifts, the scales, and each token's codes from the low bits up. None may be dropped."""
    parts, start = [], 0
    for size, bits in runs:
        sides, codes = _round(coefficients[:, start : start + size], bits)
        start += size
        each = 8 // bits
        codes = np.pad(codes, [(0, 0), (0, -size % each)])
        packed = np.bitwise_or.reduce([codes[:, place::each] << place * bits for place in range(each)])
        parts += [sides.tobytes(), packed.tobytes()]
    return b"".join(parts)


def decode(data: np.ndarray, runs: Sequence[Run], tokens: int) -> np.ndarray:
    coefficients, start = np.empty((tokens, sum(run.size for run in runs)), np.float32), 0
    for run in runs:
        own, data = np.split(data, [run.bytes_for(tokens)])
        shifts, scales = np.frombuffer(own[: 4 * tokens].tobytes(), np.float16).reshape(2, -1, 1).astype(np.float32)
        part = coefficients[:, start : start + run.size]
        start += run.size
        levels = _BY_BYTE[run.bits].take(own[4 * tokens :], axis=0).reshape(tokens, -1)
        np.multiply(levels[:, : run.size], scales, out=part)
        part += shifts
    return coefficients
