"""Show a comparison as a self-contained HTML page."""

import html
import itertools
import math
import os
import statistics
import warnings
from collections.abc import Callable, Iterable

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from matplotlib.transforms import Bbox

from taut.lm.comparison.results import Comparison, Point
from taut.report.page import html_image, html_page, html_table

_FRONTIER, _OTHER = "#0b5cad", "#777777"
_LEAST_ERROR = 0.003  # This error gets the palest colour, and 100% the darkest.
_STYLE = f"""
.wide {{ overflow-x: auto }} .wide :is(th, td) {{ white-space: nowrap; padding-right: .8rem }}
.frontier td:first-child {{ color: {_FRONTIER}; font-weight: 600 }}
.texts {{ width: 100% }} .texts td {{ white-space: pre-wrap; overflow-wrap: anywhere; padding-right: 0 }}
.texts th {{ font-weight: 400; width: 9rem; overflow-wrap: anywhere }} h3 {{ overflow-wrap: anywhere }}
code {{ font-size: 13px; user-select: all }} .same {{ color: #6b6b6b }}
.heat {{ width: 100%; font-size: 12px }} .heat :is(th, td) {{ padding: 0 1px; border: 1px solid #fff }}
.heat th {{ font-weight: 400; text-align: center }}
.heat th:first-child {{ text-align: left; width: 1%; padding-right: .6rem }}
.swatch {{ padding: 0 .5rem }}
"""


def comparison_page(found: Comparison) -> str:
    facts = [
        ("Calibrated on", found.calibration),
        ("Scored on", f"{found.scored_tokens:,} held-out tokens of {found.scored_on}"),
    ]
    measures: list[tuple[str, Callable[[Point], float]]] = [("KL divergence, nats", lambda point: point.kl)]
    if found.is_timed:
        machine = f"{found.threads} threads, {found.kernels}"
        facts.append(("Timed on", f"{machine}: the tests of taut bench, with the models in turns"))
        measures.append(("decode, tokens/s", lambda point: point.decode_tokens_per_s))
        measures.append(("prefill, tokens/s", lambda point: point.prefill_tokens_per_s))
    # A name's letters may be missing from the font.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        charts = [html_image(_chart(found, label, value), f"Size against {label}", 150) for label, value in measures]
    swatches = "".join(
        _cell(error, f"{error:.1%}", "span", "swatch", shown=True) for error in (0.003, 0.01, 0.03, 0.1, 0.3, 1)
    )
    body = f"""{html_table(facts)}
<h2>Size against loss</h2>
<p>Lower and further left is better. The blue points are the frontier: no other is both as small and as close to the
original.</p>
{charts[0]}
{"<h2>Size against speed</h2>" * found.is_timed}
{"".join(charts[1:])}
<h2>Every point</h2>
<div class="wide">{_points_table(found)}</div>
<h2>The command that makes each</h2>
{_commands_table(found)}
{_answers(found)}
<h2>Error by layer</h2>
<p>How far a layer's matrices are from the original's outputs when both get the original's inputs. Point at a cell to
see each matrix. E is the embedding and H the head. {swatches}</p>
<div class="wide">{_heat_table(found)}</div>"""
    return html_page(f"Recipes compared on {found.source}", body, _STYLE)


def _chart(found: Comparison, label: str, value: Callable[[Point], float]) -> Figure:
    figure, frontier = (
        Figure(figsize=(9.6, 3.6 + min(len(found.points), 40) / 14), layout="constrained"),
        found.frontier(),
    )
    axes, places = figure.subplots(), [(point.folder_bytes / 1e6, value(point)) for point in found.points]
    colours = [_FRONTIER if point in frontier else _OTHER for point in found.points]
    axes.scatter([x for x, _ in places], [y for _, y in places], s=22, c=colours, zorder=3)
    if label.startswith("KL"):
        axes.plot(
            [p.folder_bytes / 1e6 for p in frontier], [p.kl for p in frontier], color=_FRONTIER, linewidth=1, alpha=0.5
        )
        # The scale is logarithmic, but has a place for zero.
        least = 10 ** math.floor(math.log10(min((kl for _, kl in places if kl > 0), default=1)))
        axes.set_yscale("symlog", linthresh=least, linscale=0.4)
        axes.set_ylim(-0.4 * least, 2.5 * max(least, *(kl for _, kl in places)))
    else:
        axes.set_ylim(0, 1.1 * max(rate for _, rate in places))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:,g}"))
    axes.set(xlabel="Size, MB", ylabel=label[0].upper() + label[1:])
    axes.margins(x=0.09)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    _name_points(figure, axes, list(zip([point.recipe for point in found.points], places, colours, strict=True)))
    return figure


def _name_points(figure: Figure, axes: Axes, points: list[tuple[str, tuple[float, float], str]]) -> None:
    """Put each name in the nearest spot that hides nothing, with a line to its point if that is not close."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    centres = [axes.transData.transform(place) for _, place, _ in points]
    taken, frame = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in centres], axes.get_window_extent()
    directions = [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1), (1, -1), (-1, 1)]
    for (name, place, colour), (x, y) in sorted(
        zip(points, centres, strict=True), key=lambda item: item[0][2] != _FRONTIER
    ):
        text = axes.text(x, y, name[-30:], transform=None, fontsize=8, parse_math=False)
        width, height = text.get_window_extent().size
        text.remove()
        spots = [
            (
                gap,
                Bbox.from_bounds(
                    x + dx * gap + (dx - 1) * width / 2, y + dy * gap + (dy - 1) * height / 2, width, height
                ),
            )
            for gap, (dx, dy) in itertools.product(range(5, 100, 7), directions)
        ]
        free = (
            spot for spot in spots if not spot[1].count_overlaps(taken) and frame.count_contains(spot[1].corners()) == 4
        )
        gap, box = next(free, spots[0])
        taken.append(box.padded(1))
        line = {"arrowstyle": "-", "color": colour, "linewidth": 0.4, "shrinkA": 0} if gap > 5 else None
        corner = tuple(axes.transAxes.inverted().transform((box.x0, box.y0)))
        axes.annotate(
            name[-30:],
            place,
            corner,
            textcoords="axes fraction",
            va="bottom",
            fontsize=8,
            color=colour,
            arrowprops=line,
            parse_math=False,
        )


def _points_table(found: Comparison) -> str:
    header = ("Recipe", "MB", "Bits", "KL", "Top-1", *(("Prefill", "Decode") if found.is_timed else ()))
    rows, frontier = ["<tr>" + "".join(f"<th>{title}</th>" for title in header) + "</tr>"], found.frontier()
    for point in sorted(found.points, key=lambda point: point.folder_bytes):
        cells = [
            html.escape(point.recipe),
            f"{point.folder_bytes / 1e6:,.1f}",
            f"{point.bits_per_weight:.2f}",
            f"{point.kl:.4f} &plusmn; {point.kl_standard_error:.4f}",
            f"{point.top1_agreement:.1%}",
            f"{point.prefill_tokens_per_s:,.0f}",
            f"{point.decode_tokens_per_s:,.1f}",
        ][: len(header)]
        opening = '<tr class="frontier">' if point in frontier else "<tr>"
        rows.append(opening + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>")
    return '<table class="numbers">' + "\n".join(rows) + "</table>"


def _texts_table(cells: Iterable[tuple[Point, str]]) -> str:
    """Return a table whose second column, which is HTML already, wraps at any width."""
    rows = (f"<tr><th>{html.escape(point.recipe)}</th><td>{cell}</td></tr>" for point, cell in cells)
    return '<table class="texts">' + "\n".join(rows) + "</table>"


def _commands_table(found: Comparison) -> str:
    def cell(point: Point) -> str:
        kept = f"\nIt is kept in <code>{html.escape(point.folder)}</code>" if point.folder else ""
        return f"<code>{html.escape(point.command)}</code>{kept}"

    return _texts_table((point, cell(point)) for point in found.points[1:])


def _answers(found: Comparison) -> str:
    def cell(answer: str, original: str) -> str:
        same = len(os.path.commonprefix([answer, original]))  # noqa: RUF071
        return f'<span class="same">{html.escape(answer[:same])}</span>{html.escape(answer[same:])}'

    if not found.prompts:
        return ""
    original, *others = found.points
    parts = [
        "<h2>Sample answers</h2>",
        "<p>These are decoded greedily, and are in order of KL. Grey text is the same as the original's. An answer "
        "that differs need not be worse.</p>",
    ]
    for number, prompt in enumerate(found.prompts):
        first = original.answers[number]
        cells = [(point, cell(point.answers[number], first)) for point in sorted(others, key=lambda point: point.kl)]
        parts += [f"<h3>{html.escape(prompt)}</h3>", _texts_table([(original, html.escape(first)), *cells])]
    return "\n".join(parts)


def _cell(error: float, title: str, tag: str = "td", kind: str = "", *, shown: bool = False) -> str:
    depth = min(1.0, 1 - math.log(max(error, _LEAST_ERROR)) / math.log(_LEAST_ERROR))
    colours = f"background: {to_hex(colormaps['YlOrRd'](depth))}; color: {'#fff' if depth > 0.6 else '#222'}"
    return f'<{tag} class="{kind}" style="{colours}" title="{html.escape(title)}">{html.escape(title) * shown}</{tag}>'


def _heat_table(found: Comparison) -> str:
    count = max(2, *(len(point.layer_errors) for point in found.points))
    rows = ["<th></th>" + "".join(f"<th>{title}</th>" for title in ["E", *range(count - 2), "H"])]
    for point in sorted(found.points[1:], key=lambda point: point.folder_bytes):
        cells = "".join(
            _cell(statistics.fmean(layer.values()), "\n".join(f"{name}: {error:.2%}" for name, error in layer.items()))
            for layer in point.layer_errors
        )
        rewritten = f'<td colspan="{count}">Not comparable: it changes what each matrix stands for.</td>'
        rows.append(f"<th>{html.escape(point.recipe)}</th>{cells or rewritten}")
    return '<table class="heat">' + "\n".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
