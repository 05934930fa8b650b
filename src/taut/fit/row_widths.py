"""Give each row of a trellis matrix its bit width: the more loss a row's error causes, the more bits."""

import numpy as np

from taut.fit.trellis_tables import ERRORS
from taut.formats.tiles import TILE_OUTPUTS
from taut.formats.trellis import WIDTHS

PANEL_ROWS = 64  # The kernels decode this many rows together, so they get their width together.
_PANEL_TILES = PANEL_ROWS // TILE_OUTPUTS
_STEP_BITS = np.diff(WIDTHS)
_STEP_GAINS = -np.diff([ERRORS[bits] for bits in WIDTHS]) / _STEP_BITS


def tile_bits(outputs: int, bits: float) -> int:
    """Return the most that the widths of a matrix's tiles may add up to."""
    tiles = -(-outputs // TILE_OUTPUTS)
    return int(bits * tiles) if tiles % _PANEL_TILES else int(bits * tiles / _PANEL_TILES) * _PANEL_TILES


class RowRanking:
    """The rows of a matrix, ranked by the loss that each causes for a given relative error."""

    def __init__(self, losses: np.ndarray) -> None:
        self._order = np.argsort(-losses, kind="stable")
        starts = np.arange(0, len(losses), PANEL_ROWS)
        self._panel_losses = np.add.reduceat(losses[self._order] + np.float64(1e-100), starts)
        self._tiles = -(-np.diff([*starts, len(losses)]) // TILE_OUTPUTS)
        # A step to the next width gains less than the one before it, so each panel's steps come in order.
        gains = np.outer(_STEP_GAINS, np.minimum.accumulate(self._panel_losses / self._tiles))
        self._steps, self._panels = np.divmod(np.argsort(-gains, axis=None, kind="stable"), len(starts))
        self._costs = _STEP_BITS[self._steps] * self._tiles[self._panels]

    def _panel_steps(self, bits: float) -> np.ndarray:
        """Return the steps that each panel takes. None takes more than the one before it, so a short one is last."""
        left = tile_bits(len(self._order), bits) - WIDTHS[0] * self._tiles.sum()
        best = np.cumsum(self._costs) <= left
        taken, left = np.bincount(self._panels[best], minlength=len(self._tiles)), left - self._costs[best].sum()
        # Where the next best step costs too much, a cheaper one takes its place.
        while left:
            is_next = (self._steps == taken[self._panels]) & (self._steps < np.r_[len(WIDTHS), taken][self._panels])
            if not len(offers := np.flatnonzero(is_next & (self._costs <= left))):
                break
            taken[self._panels[offers[0]]] += 1
            left -= self._costs[offers[0]]
        return taken

    def widths(self, bits: float) -> np.ndarray:
        """Return the widths with the least loss for a mean of at most `bits`."""
        widths = np.empty(len(self._order), np.uint8)
        widths[self._order] = np.take(WIDTHS, self._panel_steps(bits)).repeat(PANEL_ROWS)[: len(widths)]
        return widths

    def error(self, bits: float) -> float:
        """Return the relative squared error at those widths, with each row weighted by its loss."""
        errors = np.take([*ERRORS.values()], self._panel_steps(bits))
        return float(np.average(errors, weights=self._panel_losses))
