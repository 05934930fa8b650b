"""Report the size, quality and speed of a compressed model, as data and as lines for a terminal."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from taut.report.meaning import kl_in_words, worse_kinds_in_words
from taut.store.folder import REPACKED


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of compressing a language model. Every figure comes from the written files, on the real kernels."""

    source: str
    recipe: str
    weights: int
    source_bytes: int  # The original weights take this many bytes.
    folder_bytes: int
    bits_per_weight: float  # Divides the bits of the whole folder by the number of weights.
    calibration: str
    calibration_tokens: int
    held_out: str  # Names the text that quality was measured on. It is empty for a lossless recipe.
    scored_tokens: int
    kl: float
    top1_agreement: float
    prefill_tokens_per_s: float  # Both rates are zero for a model that did not fit in the machine's memory.
    decode_tokens_per_s: float
    threads: int
    kernels: str
    source_format: str | None = None  # If the source was quantized already, this says what became of those matrices.
    tower_weights: int | None = None  # A multimodal model's towers have this many of the weights,
    tower_bytes: int | None = None  # and take this much of the folder.
    # A model that the first release packed as a PyTorch module also has these fields of a ModuleReport.
    model_class: str | None = None
    packed_weights: int | None = None
    cosine: float | None = None  # Holds the mean cosine similarity between its logits and the original's.
    speedup: float | None = None  # Divides its speed on one input by the original's. It is zero if not measured.
    # Holds the KL divergence on one short passage of each kind of text, such as code or chat.
    kl_by_kind: dict[str, float] | None = field(default=None, hash=False)
    effort: str | None = None  # A lossless recipe has none, and neither has a folder from the first release.
    draft_head_bytes: int | None = None  # The model's multi-token head takes this much of the folder.

    def __str__(self) -> str:
        return "\n".join(f"{label:<17}{value}" for label, value in report_rows(self))


@dataclass(frozen=True, kw_only=True)
class ModuleReport:
    """The result of packing a model's layers for PyTorch, because taut's engine does not run it."""

    source: str
    recipe: str
    model_class: str
    weights: int
    packed_weights: int
    source_bytes: int
    folder_bytes: int
    bits_per_weight: float
    calibration: str
    held_out: str  # Names the inputs that quality and speed were measured on. It is empty if there were none.
    cosine: float  # Holds the mean cosine similarity between its outputs and the original's.
    speedup: float  # Divides its speed by that of the original in fp32, on one input.
    threads: int
    kernels: str
    kl: float | None = None  # The KL divergence is measured only under a max_kl budget.

    def __str__(self) -> str:
        return "\n".join(f"{label:<17}{value}" for label, value in report_rows(self))


def public_name(name: str, folder: Path, *, is_local: bool) -> str:
    """Return what a report calls its model. The card may be published, so it shows no local path."""
    return Path(os.path.abspath(folder)).name if is_local else name  # noqa: PTH100


def report_from(about: Mapping[str, Any]) -> Report | ModuleReport | None:
    """Read the report in a manifest. Return None if it is incomplete."""
    kind: Any = Report if "scored_tokens" in about else ModuleReport
    values = {own.name: about.get(own.name) for own in fields(kind)}
    if not all(_has_type(values[own.name], own.type) for own in fields(kind)) or not values["folder_bytes"]:
        return None
    return kind(**values)  # type: ignore[no-any-return]


def _has_type(value: object, kind: Any) -> bool:
    if isinstance(value, dict):
        return dict[str, float] in get_args(kind) and all(type(number) is float for number in value.values())
    return type(value) in (get_args(kind) or [kind])


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(number) for key, number in value.items()}
    return round(value, 6) if isinstance(value, float) else value


def report_data(report: Report | ModuleReport) -> dict[str, Any]:
    return {name: _rounded(value) for name, value in asdict(report).items() if value is not None}


def report_rows(report: Report | ModuleReport) -> list[tuple[str, str]]:
    ratio = report.source_bytes / report.folder_bytes
    return [
        ("Source", report.source),
        *([("Source format", report.source_format)] if isinstance(report, Report) and report.source_format else []),
        ("Recipe", report.recipe),
        ("Size", f"{report.folder_bytes / 1e6:,.1f} MB, from {report.source_bytes / 1e6:,.1f} MB ({ratio:.2f} x)"),
        ("Bits per weight", f"{report.bits_per_weight:.2f}, counting every file"),
        *(_language_rows(report) if isinstance(report, Report) else _module_rows(report)),
    ]


def _kl_row(kl: float, recipe: str) -> tuple[str, str]:
    base = "the quantized source, whose own loss is not measured" if recipe.endswith(REPACKED) else "the original"
    return "KL divergence", f"{kl:.4f} nats from {base}"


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
        *([] if report.kl is None else [_kl_row(report.kl, report.recipe)]),
        ("Speed", speed if report.held_out else "not measured"),
    ]


def _language_rows(report: Report) -> list[tuple[str, str]]:
    speed = f"prefill {report.prefill_tokens_per_s:,.0f} tokens/s, decode {report.decode_tokens_per_s:,.1f} tokens/s"
    speed = f"{speed} ({report.threads} threads, {report.kernels})"
    calibration = f"{report.calibration_tokens:,} tokens of {report.calibration}"
    held_out = f"{report.scored_tokens:,} held-out tokens of {report.held_out}"
    towers = f"{(report.tower_bytes or 0) / 1e6:,.1f} MB of that size, for images or audio in transformers"
    head = f"{(report.draft_head_bytes or 0) / 1e6:,.1f} MB of that size, for speculative decoding"
    by_kind = ", ".join(f"{kind} {kl:.2g}" for kind, kl in (report.kl_by_kind or {}).items())
    return [
        *([("Towers", f"{towers}; the figures below are for text")] if report.tower_bytes else []),
        *([("Draft head", f"{head}; the speed below is without it")] if report.draft_head_bytes else []),
        _kl_row(report.kl, report.recipe),
        *([("In words", kl_in_words(report.kl))] if report.scored_tokens else []),
        *([("By kind of text", by_kind)] if by_kind else []),
        *([("Worse on", worse)] if (worse := worse_kinds_in_words(report.kl, report.kl_by_kind or {})) else []),
        ("Top-1 agreement", f"{report.top1_agreement:.1%}"),
        *([("Effort", report.effort)] if report.effort else []),
        ("Calibrated on", calibration if report.calibration_tokens else "nothing"),
        ("Scored on", held_out if report.scored_tokens else "no text: every tensor read back bit for bit"),
        ("Speed", speed if report.decode_tokens_per_s else "not measured: the model did not fit in memory"),
    ]
