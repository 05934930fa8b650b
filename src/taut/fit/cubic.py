"""Implement CubicQuant: each group's levels lie on a curve s (a t + b t^2 + (1 - a - b) t^3) of its own."""

import functools
from dataclasses import dataclass

import numpy as np

from taut.fit.conversion import FLOAT_GROUPS, Conversion, divided, float_grid
from taut.formats.levels import FloatGrid
from taut.formats.numbers import signed_levels

_BINS = 64
_CLIPS = np.linspace(0.6, 1.12, 14)
_REFINEMENTS = 2
_GROUPS_AT_ONCE = 1024


def curve(a: np.ndarray, b: np.ndarray, t: np.ndarray) -> np.ndarray:
    return np.asarray(t * (a + t * (b + t * (1 - a - b))))


@functools.cache
def _candidates(top: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's (a, b, clip), and a matrix from a group's histogram to their errors, up to a constant."""
    a, b = (
        axis.reshape(-1, 1).astype(np.float16).astype(float)
        for axis in np.meshgrid(np.arange(1, 16) / 10, np.arange(-6, 7) / 5)
    )
    t = np.linspace(0, 1, 257)
    rising = (a + t * (2 * b + t * 3 * (1 - a - b)) > 0).all(axis=1)
    settings = np.array([(*pair, clip) for pair in np.hstack([a, b])[rising] for clip in _CLIPS])
    levels = settings[:, 2:] * curve(settings[:, :1], settings[:, 1:2], np.arange(top + 1) / top)
    centres = (np.arange(_BINS) + 0.5) / _BINS
    nearest = np.take_along_axis(levels, np.abs(levels[:, None] - centres[:, None]).argmin(axis=2), axis=1)
    return settings.astype(np.float32), np.hstack([nearest**2, -2 * nearest]).T.astype(np.float32)


def _best_candidates(sizes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return each group's best candidate, given its magnitudes in 0..1.

    A bin's count and sum give its error at any level, so one product scores every curve.
    """
    bins = (np.minimum(sizes * _BINS, _BINS - 1).astype(np.intp) + _BINS * np.arange(len(sizes))[:, None]).ravel()
    moments = [np.bincount(bins, weights, _BINS * len(sizes)).reshape(-1, _BINS) for weights in (None, sizes.ravel())]
    return np.asarray((np.hstack(moments, dtype=np.float32) @ errors).argmin(axis=1))


@dataclass(frozen=True)
class Cubic(Conversion):
    """CubicQuant. Curves and clips are searched together on a histogram, and only the best one's scale is refined."""

    bits: int = 4
    group: int = 128

    def __post_init__(self) -> None:
        self.require("bits", range(2, 5))
        self.require("group", FLOAT_GROUPS)

    def grid(self, inputs: int) -> FloatGrid:
        levels = signed_levels(self.bits)
        return float_grid(f"{self.bits}-bit cubic", levels / levels.max(), self.group, "cubic")

    def convert(self, groups: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, ...]:
        flat = groups.reshape(-1, self.group)
        parts = [self._convert(flat[start : start + _GROUPS_AT_ONCE]) for start in range(0, len(flat), _GROUPS_AT_ONCE)]
        return tuple(np.concatenate(field).reshape(*groups.shape[:2], -1) for field in zip(*parts, strict=True))

    def _convert(self, groups: np.ndarray) -> tuple[np.ndarray, ...]:
        top, peaks = (1 << self.bits - 1) - 1, np.abs(groups).max(axis=1, keepdims=True)
        sizes, (settings, errors) = divided(np.abs(groups), peaks), _candidates(top)
        a, b, scales = np.split(settings[_best_candidates(sizes, errors)], 3, axis=1)
        levels = curve(a, b, np.arange(top + 1, dtype=np.float32) / top)
        for _ in range(_REFINEMENTS):
            steps = np.zeros(groups.shape, np.uint8)
            for middle in ((levels[:, :-1] + levels[:, 1:]) * (scales / 2)).T:
                steps += sizes > middle[:, None]
            shape = curve(a, b, steps / np.float32(top))
            scales = divided((sizes * shape).sum(axis=1, keepdims=True), np.square(shape).sum(axis=1, keepdims=True))
        codes = np.where(groups < 0, -steps & (1 << self.bits) - 1, steps)
        return codes, scales * peaks, a.astype(np.float16), b.astype(np.float16)
