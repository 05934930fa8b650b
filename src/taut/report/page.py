"""Build the parts of a self-contained HTML page. Text that is given to them is escaped."""

import base64
import html
import io
from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
table { border-collapse: collapse } img { max-width: 100% }
th, td { padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
.numbers :is(th, td):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums }
"""


def html_page(title: str, body: str, style: str = "") -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{html.escape(title)}</title><style>{_STYLE}{style}</style>
<h1>{html.escape(title)}</h1>
{body}
</html>
"""


def html_table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    opening = f'<table class="numbers">{line(header, "th")}' if header else "<table>"
    return opening + "".join(line(row, "td") for row in rows) + "</table>"


def html_image(figure: Figure, description: str, dpi: int = 90) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=dpi, metadata={"Software": None})
    source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return f'<img alt="{html.escape(description)}" src="{source}">'
