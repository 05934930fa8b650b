"""The report of a training run, as one HTML page that needs no other file."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.figure import Figure

from taut.potential.parity import parity_figure
from taut.potential.report import model_rows, training_rows
from taut.potential.scoring import SHOWN, Scores
from taut.potential.source import Potential

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
table { border-collapse: collapse } img { max-width: 100% }
th, td { padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
.numbers :is(th, td):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums }
"""


def _table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    opening = f'<table class="numbers">{line(header, "th")}' if header else "<table>"
    return opening + "".join(line(row, "td") for row in rows) + "</table>"


def _image(figure: Figure, description: str) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90, metadata={"Software": None})
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">'


def _curves(summary: dict[str, Any]) -> Figure:
    figure, curve = Figure(figsize=(8.4, 3.4), layout="constrained"), summary["curve"]
    for axes, kind in zip(figure.subplots(1, 2), ("energy", "forces"), strict=True):
        factor, unit = SHOWN[kind]
        for split in ("training", "validation"):
            if points := [(point["step"], point[split][kind] * factor) for point in curve if point[split][kind]]:
                axes.semilogy(*zip(*points, strict=True), ".-", label=split)
                axes.legend()
        axes.axvline(summary["best_step"], color="0.7", linewidth=1)
        axes.set(xlabel="Step", ylabel=f"RMSE, {unit}", title=kind.capitalize())
    return figure


def _breakdown(groups: dict[str, Any], first: str, count: str, kinds: Sequence[str]) -> str:
    def cell(group: dict[str, Any], kind: str) -> str:
        return f"{group[kind]['rmse'] * SHOWN[kind][0]:.4g}" if kind in group else ""

    header = [first, count.capitalize(), *(f"{kind.capitalize()} RMSE, {SHOWN[kind][1]}" for kind in kinds)]
    return _table(
        ([name, f"{group[count]:,}", *(cell(group, kind) for kind in kinds)] for name, group in groups.items()), header
    )


def report_page(potential: Potential, summary: dict[str, Any], scores: Scores) -> str:
    parity = _image(parity_figure(scores), "Predictions against labels") if scores.comparisons else "<p>No labels.</p>"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Training report</title><style>{_STYLE}</style>
<h1>Training report</h1>
{_table(model_rows(potential) + training_rows(summary))}
<h2>Learning curves</h2>
{_image(_curves(summary), "Errors against steps")}
<p>The grey line marks the weights that were kept: those with the least validation loss.</p>
<h2>Parity</h2>
{parity}
<h2>By element</h2>
{_breakdown(summary["by_element"], "Element", "atoms", ["forces"])}
<h2>By configuration type</h2>
{_breakdown(summary["by_type"], "Type", "frames", list(SHOWN))}
</html>
"""
