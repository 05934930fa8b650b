"""Write a trained model's card and its HTML report, which is one self-contained page."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from taut.potential.measure.parity import parity_figure
from taut.potential.measure.report import REPORT_PAGE, card, model_rows
from taut.potential.measure.scoring import SHOWN, Scores
from taut.potential.measure.training_summary import training_rows
from taut.potential.source import Potential
from taut.report.page import html_image, html_page, html_table


def trained_card(potential: Potential, summary: dict[str, Any]) -> str:
    remarks = f"""\
The errors are of this folder's weights, on frames like those that it was trained on; expect larger ones on other
structures. `{REPORT_PAGE}` has the learning curves, parity plots and errors by element and type. Closer than the
pairs above, a ZBL repulsion acts and taut warns."""
    return card("A DPA4C potential trained with taut", model_rows(potential) + training_rows(summary), remarks)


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
    return html_table(
        ([name, f"{group[count]:,}", *(cell(group, kind) for kind in kinds)] for name, group in groups.items()), header
    )


def report_page(potential: Potential, summary: dict[str, Any], scores: Scores) -> str:
    parity = (
        html_image(parity_figure(scores), "Predictions against labels") if scores.comparisons else "<p>No labels.</p>"
    )
    body = f"""{html_table(model_rows(potential) + training_rows(summary))}
<h2>Learning curves</h2>
{html_image(_curves(summary), "Errors against steps")}
<p>The grey line marks the weights that were kept: those with the least validation loss.</p>
<h2>Parity</h2>
{parity}
<h2>By element</h2>
{_breakdown(summary["by_element"], "Element", "atoms", ["forces"])}
<h2>By configuration type</h2>
{_breakdown(summary["by_type"], "Type", "frames", list(SHOWN))}"""
    return html_page("Training report", body)
