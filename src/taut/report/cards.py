"""Write a report into its folder, as a model card and in the manifest."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from taut.report.reports import ModuleReport, Report, report_data, report_rows
from taut.store.folder import CARD, FORMAT_VERSION, MANIFEST, Manifest, folder_bytes, read_manifest, write_manifest
from taut.store.text import as_markdown_text

_LABEL_BYTES = 3500  # The card and the manifest take at most this, without the names that the user gave.
_NAME_GROWTH = 40  # A character of such a name is escaped and repeated, and so may take this many bytes.


def most_label_bytes(*names: str) -> int:
    """Return an upper bound on the size of a card and a manifest that mention these names."""
    return _LABEL_BYTES + _NAME_GROWTH * sum(map(len, names))


def label_folder(
    folder: Path, files: dict[str, dict[str, Any]], report: Report | ModuleReport
) -> Report | ModuleReport:
    """Write the card and then the manifest, and return the report with the folder's final size."""
    # Both state the size of the folder that holds them, so they are rewritten until it fits.
    size = folder_bytes(folder)
    version = read_manifest(folder).version if (folder / MANIFEST).exists() else FORMAT_VERSION
    while True:
        report = replace(report, folder_bytes=size, bits_per_weight=8 * size / report.weights)
        text = _model_card(report) if isinstance(report, Report) else _module_card(report)
        (folder / CARD).write_text(text, encoding="utf-8", newline="\n")
        write_manifest(folder, Manifest(files, report_data(report), version))
        if (written := folder_bytes(folder)) <= size:
            with (folder / CARD).open("a", encoding="utf-8", newline="\n") as card:
                card.write("\n" * (size - written))
            return report
        size = written


def _card_head(report: Report | ModuleReport, tags: str) -> str:
    rows = "\n".join(f"| {label} | {as_markdown_text(value)} |" for label, value in report_rows(report))
    return f"""---
library_name: taut{tags}
---

# {as_markdown_text(report.source)}, compressed with taut

| | |
|---|---|
{rows}
"""


def _module_card(report: ModuleReport) -> str:
    return f"""{_card_head(report, "")}
Agreement varies with the inputs, so measure it on yours. Speed is that of the machine that compressed the model. The
original model's licence and limits apply to this one.

In this folder:

    import taut.nn
    model = taut.nn.load(".")
"""


def _model_card(report: Report) -> str:
    head = _card_head(report, "\npipeline_tag: text-generation")
    return f"""{head}
KL divergence and top-1 agreement compare next-token predictions with the original's. They vary with the text, so
measure them on yours with `taut eval`. Speed is that of the machine that compressed the model; `taut bench`
measures another. The original model's licence and limits apply to this one.

In this folder:

    taut run . "Your prompt"
"""
