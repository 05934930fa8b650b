"""Implement SpQR: small groups with quantized scales, and outlier weights kept at 16 bits."""

from dataclasses import dataclass

import numpy as np

from taut.fit.conversion import divided, float_grid
from taut.fit.method import Method, Site
from taut.fit.pruning_pass import inverse_factor, pruning_pass
from taut.fit.rounding import normalized
from taut.formats.composite import Blocks, Chain, Gather
from taut.formats.levels import HALF_UNIT, LevelMatrix, pack_nested
from taut.formats.masked import ListedMatrix
from taut.formats.matrix import Matrix
from taut.formats.tiles import TILE_OUTPUTS, pack_codes
from taut.formats.transform import pad_columns
from taut.store.dtypes import to_bf16, widen

_GROUP = HALF_UNIT


@dataclass(frozen=True)
class Spqr(Method):
    """SpQR. Unlike in the paper, a group's range always includes zero, and the second-level parameters are BF16."""

    bits: int = 4
    # A weight is an outlier if its loss passes this share of the loss of dropping a typical one.
    threshold: float = 0.2
    damping: float = 1.0

    def __post_init__(self) -> None:
        self.require("bits", range(2, 5))
        self.require_between("threshold", 0, np.inf)
        self.require_between("damping", 1e-4, 100)

    @property
    def needs_inputs(self) -> bool:
        return True

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        (outputs, inputs), order = weights.shape, np.argsort(-site.moment.diagonal(), kind="stable")
        factor = site.share(
            (Spqr, self.damping), lambda: inverse_factor(site.moment[order][:, order], self.damping, site.name)
        )
        rows, scale = normalized(weights)
        columns, costs = pad_columns(rows[:, order]).T.copy(), factor.diagonal()[:, None] ** -2
        typical = float((columns[:inputs].var(axis=1, keepdims=True) * costs[:inputs]).mean())
        limit = self.threshold * typical if typical else np.inf
        codes, outliers = np.empty(columns.shape, np.uint8), np.zeros_like(columns)
        nested: list[np.ndarray] = []
        step = zero = np.empty(0)

        def settle(j: int) -> np.ndarray:
            nonlocal step, zero
            if j % _GROUP == 0:
                group = columns[j : j + _GROUP]
                usual = np.where(self._gains(group, costs[j : j + _GROUP]) > limit, np.float32(0), group)
                (step, zero), stored = _round_parameters(np.stack(self._parameters(usual)))
                nested.append(stored)
            codes[j] = self._codes(columns[j], step, zero)
            miss = columns[j] - (codes[j] - zero) * step
            outliers[j] = np.where(np.square(miss) * costs[j] > limit, miss, 0)
            return np.asarray(columns[j] - miss + outliers[j])

        pruning_pass(columns, factor, settle)
        grid = float_grid(f"{self.bits}-bit SpQR", np.arange(1 << self.bits, dtype=np.float32), _GROUP, "nested")
        dense = LevelMatrix(outputs, inputs, grid, scale, pack_codes(codes.T, self.bits), np.stack(nested, axis=1))
        listed = ListedMatrix.of(outliers[:inputs].T, scale)
        return Chain.of(
            Gather.of(order, inputs), Blocks.of((0, 0, dense), (0, 0, listed)) if listed.values.size else dense
        )

    def _parameters(self, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low = group.min(axis=0, initial=0)
        step = (group.max(axis=0, initial=0) - low) / ((1 << self.bits) - 1)
        return step, divided(-low, step)

    def _codes(self, values: np.ndarray, step: np.ndarray, zero: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(np.rint(divided(values, step) + zero), 0, (1 << self.bits) - 1))

    def _gains(self, group: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return the loss that leaving out each weight would save. Only the two extremes change the others' grid."""

        def losses(values: np.ndarray) -> np.ndarray:
            step, zero = self._parameters(values)
            return np.asarray(np.square((self._codes(values, step, zero) - zero) * step - values) * costs)

        gains, outputs = losses(group), np.arange(group.shape[1])
        total = gains.sum(axis=0)
        for extreme in (group.argmin(axis=0), group.argmax(axis=0)):
            without = group.copy()
            without[extreme, outputs] = 0
            left = losses(without)
            gains[extreme, outputs] = total - left.sum(axis=0) + left[extreme, outputs]
        return gains


def _round_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantize [2][output] parameters to 3 bits within each tile. Return their new values, and the stored bytes."""
    outputs = parameters.shape[1]
    tiles = np.pad(parameters, ((0, 0), (0, -outputs % TILE_OUTPUTS)), mode="edge").reshape(2, -1, TILE_OUTPUTS)
    bases, steps = to_bf16(tiles.min(axis=2)), to_bf16(np.ptp(tiles, axis=2) / 7)
    base, step = widen(bases)[..., None], widen(steps)[..., None]
    codes = np.clip(np.rint(divided(tiles - base, step)), 0, 7)
    return (codes * step + base).reshape(2, -1)[:, :outputs], pack_nested(codes, steps, bases)
