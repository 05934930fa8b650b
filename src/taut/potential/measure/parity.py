"""Draw parity plots of predictions against labels, on the terminal or in a file."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from taut.errors import OutputError
from taut.potential.measure.scoring import SHOWN, UNITS, Comparison, Scores
from taut.store.staging import check_file_destination, staged_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS, _ROWS = 24, 11
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])  # Each dot of a Braille character has its bit.


def _limits(comparison: Comparison) -> tuple[float, float]:
    both = np.concatenate([comparison.labelled, comparison.predicted])
    margin = max(0.03 * float(np.ptp(both)), 1e-6)
    return float(both.min()) - margin, float(both.max()) + margin


def text_plots(scores: Scores) -> str:
    panels = []
    for kind, comparison in scores.comparisons.items():
        low, high = _limits(comparison)
        counts = np.histogram2d(
            comparison.predicted.ravel(), comparison.labelled.ravel(), (4 * _ROWS, 2 * _COLUMNS), [(low, high)] * 2
        )[0]
        letters = 0x2800 + np.einsum("rdce,de->rc", counts[::-1].reshape(_ROWS, 4, _COLUMNS, 2) > 0, _DOTS)
        left = f"{low:.4g}"
        lines = [f"┌{f' {kind}, {UNITS[kind]} ':─^{_COLUMNS}}┐", *(f"│{''.join(map(chr, row))}│" for row in letters)]
        panels.append([*lines, f"└{'─' * _COLUMNS}┘", f"{left}{high:>{_COLUMNS + 2 - len(left)}.4g}"])
    rows = [" ".join(parts) for parts in zip(*panels, strict=True)]
    return "\n".join([*rows, "Labels run across and predictions upwards, over the same range."])


def check_plot_file(path: Path, *, force: bool) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise OutputError(f"Cannot tell which format to draw {path} in. End its name in .png, .svg or .pdf.")
    check_file_destination(path, force=force)


def parity_figure(scores: Scores) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2 * len(scores.comparisons), 4.2), layout="constrained")
    panels = figure.subplots(1, len(scores.comparisons), squeeze=False)[0]
    for axes, (kind, comparison) in zip(panels, scores.comparisons.items(), strict=True):
        limits, (factor, unit) = _limits(comparison), SHOWN[kind]
        axes.plot(limits, limits, color="0.7", linewidth=1)
        axes.plot(
            comparison.labelled.ravel(), comparison.predicted.ravel(), ".", markersize=4, alpha=0.5, rasterized=True
        )
        axes.set(xlim=limits, ylim=limits, aspect="equal")
        axes.set(xlabel=f"Label, {UNITS[kind]}", ylabel=f"Prediction, {UNITS[kind]}")
        axes.set_title(f"{kind.capitalize()}: RMSE {comparison.errors()['rmse'] * factor:.4g} {unit}")
    return figure


def save_plots(scores: Scores, path: Path) -> None:
    with staged_file(path) as staging:
        parity_figure(scores).savefig(staging, dpi=150)
