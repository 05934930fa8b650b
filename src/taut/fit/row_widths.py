"""Give each row of a trellis matrix its bit width: the more loss a row's error causes, the more bits."""

import numpy as np

from taut.fit.trellis_tables import ERRORS
from taut.formats.trellis import WIDTHS

PANEL_ROWS = 64  # The kernels decode this many rows together, so they get their width together.
_STEP_BITS = np.diff(WIDTHS)
_STEP_GAINS = -np.diff([ERRORS[bits] for bits in WIDTHS]) / _STEP_BITS


def panel_bits(outputs: int, bits: float) -> int:
    """Return the most that the widths of a matrix's panels may add up to."""
    return int(bits * -(-outputs // PANEL_ROWS))


class RowRanking:
    """The rows of a matrix, ranked by the loss that each causes for a given relative error."""

    def __init__(self, losses: np.ndarray) -> None:
        self._order = np.argsort(-losses, kind="stable")
        starts = np.arange(0, len(losses), PANEL_ROWS)
        self._panel_losses = np.add.reduceat(losses[self._order], starts, dtype=np.float64) + 1e-100
        # A step to the next width gains less than the one before it, so each panel's steps come in order.
        offers = np.argsort(-np.outer(_STEP_GAINS, self._panel_losses), axis=None, kind="stable")
        self._steps, self._panels = np.divmod(offers, len(starts))

    def _panel_steps(self, bits: float) -> np.ndarray:
        count = len(self._panel_losses)
        left = panel_bits(len(self._order), bits) - WIDTHS[0] * count - np.cumsum(_STEP_BITS[self._steps])
        taken = left >= 0
        # If a step of two bits is one too many, the next step of one bit takes its place.
        if taken.any() and left[taken][-1] == 1:
            taken[np.flatnonzero(~taken & (_STEP_BITS[self._steps] == 1))[:1]] = True
        return np.bincount(self._panels[taken], minlength=count)

    def widths(self, bits: float) -> np.ndarray:
        """Return the widths with the least loss for a mean of at most `bits`."""
        widths = np.empty(len(self._order), np.uint8)
        widths[self._order] = np.take(WIDTHS, self._panel_steps(bits)).repeat(PANEL_ROWS)[: len(widths)]
        return widths

    def error(self, bits: float) -> float:
        """Return the relative squared error at those widths, with each row weighted by its loss."""
        errors = np.take([*ERRORS.values()], self._panel_steps(bits))
        return float(np.average(errors, weights=self._panel_losses))
