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


@dataclass(frozen=True, kw_only=True)
class ModuleReport:
    """Of a model that the engine does not run, and whose layers were packed for PyTorch."""

    source: str
    recipe: str
    model_class: str
    weights: int
    packed_weights: int
    source_bytes: int
    folder_bytes: int
    bits_per_weight: float
    calibration: str
    held_out: str  # The inputs that the next two were measured on; empty if there were none.
    cosine: float  # The mean similarity of its outputs to the original's.
    speedup: float  # Over the original in fp32, on one input.
    threads: int
    kernels: str

    def __str__(self) -> str:
        return "\n".join(f"{label:<17}{value}" for label, value in report_rows(self))


def report_from(about: Mapping[str, Any]) -> Report | ModuleReport | None:
    """None if a manifest holds no whole report."""
    kind: Any = ModuleReport if "model_class" in about else Report
    values = {field.name: about.get(field.name) for field in fields(kind)}
    if any(type(values[field.name]) is not field.type for field in fields(kind)) or not values["folder_bytes"]:
        return None
    return kind(**values)  # type: ignore[no-any-return]


def report_data(report: Report | ModuleReport) -> dict[str, Any]:
    return {name: round(value, 6) if isinstance(value, float) else value for name, value in asdict(report).items()}


def report_rows(report: Report | ModuleReport) -> list[tuple[str, str]]:
    ratio = report.source_bytes / report.folder_bytes
    return [
        ("Source", report.source),
        ("Recipe", report.recipe),
        ("Size", f"{report.folder_bytes / 1e6:,.1f} MB, from {report.source_bytes / 1e6:,.1f} MB ({ratio:.2f} x)"),
        ("Bits per weight", f"{report.bits_per_weight:.2f}, counting every file"),
        *(_language_rows(report) if isinstance(report, Report) else _module_rows(report)),
    ]


def _module_rows(report: ModuleReport) -> list[tuple[str, str]]:
    speed = f"{report.speedup:.2f} x PyTorch's fp32, on one input ({report.threads} threads, {report.kernels})"
    return [
        ("Runs in", f"PyTorch, as {report.model_class}: taut's engine does not run it, so its layers were swapped"),
        ("Packed", f"{report.packed_weights / max(1, report.weights):.1%} of the weights; the rest were left alone"),
        ("Calibrated on", report.calibration or "nothing"),
        (
            "Agreement",
            f"cosine {report.cosine:.5f} of its outputs, on {report.held_out}" if report.held_out else "not measured",
        ),
        ("Speed", speed if report.held_out else "not measured"),
    ]


def _language_rows(report: Report) -> list[tuple[str, str]]:
    speed = f"prefill {report.prefill_tokens_per_s:,.0f} tokens/s, decode {report.decode_tokens_per_s:,.1f} tokens/s"
    calibration = f"{report.calibration_tokens:,} tokens of {report.calibration}"
    held_out = f"{report.scored_tokens:,} held-out tokens of {report.held_out}"
    return [
        ("KL divergence", f"{report.kl:.4f} nats from the original"),
        ("Top-1 agreement", f"{report.top1_agreement:.1%}"),
        ("Calibrated on", calibration if report.calibration_tokens else "nothing"),
        ("Scored on", held_out if report.scored_tokens else "no text: every tensor read back bit for bit"),
        ("Speed", f"{speed} ({report.threads} threads, {report.kernels})"),
    ]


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


def module_card(report: ModuleReport) -> str:
    return f"""{_card_head(report, "")}
Agreement varies with the inputs, so measure it on yours. Speed is that of the machine that compressed the model. The
original model's licence and limits apply to this one.

In this folder:

    import taut.nn
    model = taut.nn.load(".")
"""


def model_card(report: Report) -> str:
    head = _card_head(report, "\npipeline_tag: text-generation")
    return f"""{head}
KL divergence and top-1 agreement compare next-token predictions with the original's. They vary with the text, so
measure them on yours with `taut eval`. Speed is that of the machine that compressed the model; `taut bench`
measures another. The original model's licence and limits apply to this one.

In this folder:

    taut run . "Your prompt"
"""
