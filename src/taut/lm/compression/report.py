"""What a compression cost and gave: as data, as lines for a terminal, and as a model card."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from taut.store.text import as_markdown_text


@dataclass(frozen=True, kw_only=True)
class Report:
    """Every figure comes from the written files, run on the real kernels."""

    source: str
    recipe: str
    weights: int
    source_bytes: int  # Of the weights that were compressed.
    folder_bytes: int
    bits_per_weight: float  # The whole folder's bits, over the number of weights.
    calibration: str
    calibration_tokens: int
    held_out: str  # The text that the quality figures were measured on; empty for a lossless recipe.
    scored_tokens: int
    kl: float
    top1_agreement: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    threads: int
    kernels: str

    def __str__(self) -> str:
        return "\n".join(f"{label:<17}{value}" for label, value in report_rows(self))


def report_from(about: Mapping[str, Any]) -> Report | None:
    """None if a manifest holds no whole report."""
    values = {field.name: about.get(field.name) for field in fields(Report)}
    if any(type(values[field.name]) is not field.type for field in fields(Report)) or not values["folder_bytes"]:
        return None
    return Report(**values)  # type: ignore[arg-type]


def report_data(report: Report) -> dict[str, Any]:
    return {name: round(value, 6) if isinstance(value, float) else value for name, value in asdict(report).items()}


def report_rows(report: Report) -> list[tuple[str, str]]:
    ratio = report.source_bytes / report.folder_bytes
    speed = f"prefill {report.prefill_tokens_per_s:,.0f} tokens/s, decode {report.decode_tokens_per_s:,.1f} tokens/s"
    calibration = f"{report.calibration_tokens:,} tokens of {report.calibration}"
    held_out = f"{report.scored_tokens:,} held-out tokens of {report.held_out}"
    return [
        ("Source", report.source),
        ("Recipe", report.recipe),
        ("Size", f"{report.folder_bytes / 1e6:,.1f} MB, from {report.source_bytes / 1e6:,.1f} MB ({ratio:.2f} x)"),
        ("Bits per weight", f"{report.bits_per_weight:.2f}, counting every file"),
        ("KL divergence", f"{report.kl:.4f} nats from the original"),
        ("Top-1 agreement", f"{report.top1_agreement:.1%}"),
        ("Calibrated on", calibration if report.calibration_tokens else "nothing"),
        ("Scored on", held_out if report.scored_tokens else "no text: every tensor read back bit for bit"),
        ("Speed", f"{speed} ({report.threads} threads, {report.kernels})"),
    ]


def model_card(report: Report) -> str:
    rows = "\n".join(f"| {label} | {as_markdown_text(value)} |" for label, value in report_rows(report))
    return f"""---
library_name: taut
pipeline_tag: text-generation
---

# {as_markdown_text(report.source)}, compressed with taut

| | |
|---|---|
{rows}

KL divergence and top-1 agreement compare next-token predictions with the original's. They vary with the text, so
measure them on yours with `taut eval`. Speed is that of the machine that compressed the model; `taut bench`
measures another. The original model's licence and limits apply to this one.

In this folder:

    taut run . "Your prompt"
"""
