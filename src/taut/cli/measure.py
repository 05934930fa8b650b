"""taut info, taut eval and taut bench."""

from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from taut.cli.options import Folder, Json, Threads
from taut.cli.output import print_json, print_rows, progress_display
from taut.kernels.cpu import choose_cpu
from taut.lm import evaluation
from taut.lm.compression.report import report_from, report_rows
from taut.lm.description import describe
from taut.lm.engine import Engine
from taut.lm.source import open_source
from taut.lm.speed import measure_limits, measure_speed
from taut.store.hub import as_path


def info(folder: Folder, as_json: Json = False) -> None:
    """Check a model's files, and show what it is and what compressing it cost."""
    facts = describe(open_source(folder))
    if as_json:
        return print_json(facts)
    formats = facts["weights_by_format"]
    rows = [
        ("Architecture", f"{facts['architecture']}, {facts['layers']} layers, {facts['weights']:,} weights"),
        ("Vocabulary", f"{facts['vocabulary']:,} tokens"),
        ("Context", f"{facts['context_length']:,} tokens"),
        ("Chat template", "yes" if facts["chat_template"] else "no"),
        ("Matrices", ", ".join(f"{count / sum(formats.values()):.0%} {name}" for name, count in formats.items())),
    ]
    size = ("Size", f"{facts['folder_bytes'] / 1e6:,.1f} MB, {facts['bits_per_weight']:.2f} bits per weight")
    report = report_from(facts["report"] or {})
    print_rows(rows + (report_rows(report) if report else [size]))


def evaluate(
    folder: Folder,
    reference: Annotated[str, typer.Option(metavar="MODEL", help="The model to compare with, usually the original.")],
    text: Annotated[str, typer.Option(metavar="FILE", help="Plain text that the model was not calibrated on.")],
    chunks: Annotated[
        int | None, typer.Option(metavar="N", help="Chunks of 512 tokens to score.  [default: up to 16]")
    ] = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure how far a model's predictions are from a reference's, as llama-perplexity does."""
    cpu, path, sources = choose_cpu(threads), as_path("--text", text), (open_source(folder), open_source(reference))
    with progress_display() as progress:
        quality = evaluation.evaluate(*sources, path, chunks, cpu, partial(progress, "Scoring"))
    if as_json:
        return print_json(asdict(quality))
    print_rows(
        [
            ("KL divergence", f"{quality.kl:.5f} +/- {quality.kl_standard_error:.5f} nats"),
            ("Top-1 agreement", f"{quality.top1_agreement:.1%}"),
            ("Perplexity", f"{quality.perplexity:.3f} (the reference's: {quality.reference_perplexity:.3f})"),
            ("Scored on", f"{quality.scored_tokens:,} tokens"),
        ]
    )


def bench(
    folder: Folder,
    prompt: Annotated[int | None, typer.Option(help="Tokens to prefill; 0 skips the test.  [default: 512]")] = None,
    generate: Annotated[int | None, typer.Option(help="Tokens to decode; 0 skips the test.  [default: 64]")] = None,
    depth: Annotated[int, typer.Option(help="Tokens in the cache before each test.")] = 0,
    repetitions: Annotated[int, typer.Option(help="Timed runs of each test.")] = 3,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure prefill and decode speed, as llama-bench does, against the machine's limits."""
    cpu, source = choose_cpu(threads), open_source(folder)
    engine, room = Engine(source.plan, source.weights, cpu), max(1, source.plan.context - depth)
    prompt, generate = min(512, room) if prompt is None else prompt, min(64, room) if generate is None else generate
    speed = measure_speed(engine, prompt, generate, depth, repetitions)
    limits = measure_limits(engine, speed)
    if as_json:
        return print_json(asdict(speed) | asdict(limits))
    rows = [("Kernels", f"{speed.kernels}, {speed.threads} threads, at depth {depth}")]
    if speed.prefill_tokens_per_s:
        peak = f"{limits.arithmetic_peak_macs_per_s / 1e9:,.0f} G {limits.arithmetic} multiply-adds/s"
        share = f"{limits.arithmetic_share:.0%} of the measured {peak}"
        rows.append((f"Prefill {prompt}", f"{speed.prefill_tokens_per_s:,.1f} tokens/s, {share}"))
    if speed.decode_tokens_per_s:
        share = f"{limits.bandwidth_share:.0%} of the measured {limits.bandwidth_bytes_per_s / 1e9:,.1f} GB/s"
        rows.append((f"Decode {generate}", f"{speed.decode_tokens_per_s:,.1f} tokens/s, {share}"))
    print_rows(rows)
