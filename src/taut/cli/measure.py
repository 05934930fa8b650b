"""Define `taut info`, `taut bench` and `taut analyze`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from taut.cli import options
from taut.cli.options import Folder, Json, Threads
from taut.cli.output import print_json, print_rows
from taut.kernels.choice import choose_device
from taut.kernels.cpu import choose_cpu
from taut.lm.generate.cache_settings import open_engine, prompt_codec, read_settings
from taut.lm.models.architectures import UnsupportedModelError
from taut.lm.models.source import open_source
from taut.lm.state.layout import SIDES
from taut.report.terminal import note, progress_display
from taut.store.hub import as_path
from taut.store.model_store import find_stored, resolve
from taut.store.staging import check_file_destination, staged_file


def _language_model_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    methods = " and ".join(facts["cache_prepared_for"])
    prepared = methods and f"; prepared for {methods}"
    experts = [("Experts", f"{facts['experts']} per layer, {facts['experts_per_token']} active per token")]
    cache = f"{facts['cache_bytes_per_token']:,} bytes per token in f16"
    cache += f", and {facts['cache_bytes_at_full_context'] / 1e6:,.1f} MB at the full context{prepared}"
    recurrent = [("Recurrent state", f"{facts['recurrent_state_bytes'] / 1e6:,.1f} MB for each conversation")]
    head = [("Multi-token head", f"{facts['draft_head_weights']:,} more weights, which draft tokens")]
    return [
        ("Architecture", f"{facts['architecture']}, {facts['layers']} layers, {facts['weights']:,} weights"),
        *(experts if facts["experts"] else []),
        ("Vocabulary", f"{facts['vocabulary']:,} tokens"),
        ("Context", f"{facts['context_length']:,} tokens"),
        *([("KV cache", cache)] if facts["cache_bytes_per_token"] else []),
        *(recurrent if facts["recurrent_state_bytes"] else []),
        *(head if facts["draft_head_weights"] else []),
        ("Chat template", "yes" if facts["chat_template"] else "no"),
    ]


def info(folder: Folder, as_json: Json = False) -> None:
    """Verify a model's files, and describe the model.

    For a compressed model, this also shows the size, accuracy and speed that were measured when it was compressed.
    """
    from taut.lm.measure.description import describe
    from taut.report.reports import report_from, report_rows

    try:
        facts = describe(open_source(folder))
    except UnsupportedModelError:
        from taut.formats.stored_module import describe_module, open_module

        if not (module := open_module(folder)):
            raise
        facts = describe_module(module)
    if stored := None if resolve(folder) == folder else find_stored(folder):
        facts["stored"] = {"name": stored.name, "folder": str(stored.folder)}
    if as_json:
        return print_json(facts)
    file = facts.get("gguf")
    formats = file["weights_by_type"] if file else facts["weights_by_format"]
    if "architecture" not in facts:
        rows = [("PyTorch module", f"{facts['packed_layers']} packed layers, {facts['weights']:,} weights")]
    else:
        rows = _language_model_rows(facts)
    rows = [("Name", stored.name), ("Folder", str(stored.folder)), *rows] if stored else rows
    rows.append(
        (
            "Matrices",
            ", ".join(f"{_percent(count / max(1, sum(formats.values())))} {name}" for name, count in formats.items()),
        )
    )
    size = f"{facts['folder_bytes'] / 1e6:,.1f} MB, {facts['bits_per_weight']:.2f} bits per weight"
    if file:
        own = f"{file['type']}, {file['bytes'] / 1e6:,.1f} MB, {file['bits_per_weight']:.2f} bits per weight"
        return print_rows([*rows, ("GGUF file", own), ("Repacked", f"{size}, in {file['copy']}")])
    report = report_from(facts["report"] or {})
    print_rows(rows + (report_rows(report) if report else [("Size", size)]))


def bench(
    folder: Folder,
    prompt: Annotated[
        int | None, typer.Option(help="The number of tokens to prefill. 0 skips that test.  [default: 512]")
    ] = None,
    generate: Annotated[
        int | None, typer.Option(help="The number of tokens to decode. 0 skips that test.  [default: 64]")
    ] = None,
    depth: Annotated[int, typer.Option(help="The number of tokens already in the KV cache when a test starts.")] = 0,
    repetitions: Annotated[int, typer.Option(help="The number of timed runs of each test.")] = 3,
    kv: options.Kv = "f16",
    kv_budget: options.KvBudget = None,
    kv_policy: options.KvPolicy = None,
    kv_store: options.KvStore = None,
    threads: Threads = None,
    device: options.Device = "cpu",
    as_json: Json = False,
) -> None:
    """Measure prefill and decode speed.

    The tests are those of llama-bench. Each speed is also shown as a share of the machine's measured limit, which is
    arithmetic throughput for prefill and memory bandwidth for decode.
    """
    from taut.lm.measure.speed import measure_limits, measure_offloading, measure_speed

    chosen, settings, source = (
        choose_device(device, threads),
        read_settings(kv, kv_budget, kv_policy, kv_store),
        open_source(folder),
    )
    engine, room = open_engine(source, chosen, settings), max(1, source.plan.context - depth)
    codec = prompt_codec(source, engine, settings)
    prompt, generate = min(512, room) if prompt is None else prompt, min(64, room) if generate is None else generate
    speed = measure_speed(engine, prompt, generate, depth, repetitions)
    limits = measure_limits(engine, speed)
    offload = measure_offloading(engine, codec, depth or prompt or generate or 1) if codec else None
    if as_json:
        return print_json(
            asdict(speed) | asdict(limits) | {"cache": str(settings)} | ({"rest": asdict(offload)} if offload else {})
        )
    rows = [("Kernels", f"{speed.kernels}, {speed.threads} threads, at depth {depth}")]
    if depth:
        rows.append(("KV cache", f"{settings}: {speed.cache_bytes / 1e6:,.1f} MB"))
    if speed.prefill_tokens_per_s:
        peak = f"{limits.arithmetic_peak_macs_per_s / 1e9:,.0f} G {limits.arithmetic} multiply-adds/s"
        share = f"{limits.arithmetic_share:.0%} of the measured {peak}"
        rows.append((f"Prefill {prompt}", f"{speed.prefill_tokens_per_s:,.1f} tokens/s, {share}"))
    if speed.decode_tokens_per_s:
        share = f"{limits.bandwidth_share:.0%} of the measured {limits.bandwidth_bytes_per_s / 1e9:,.1f} GB/s"
        rows.append((f"Decode {generate}", f"{speed.decode_tokens_per_s:,.1f} tokens/s, {share}"))
    if offload:
        smaller, faster = offload.live_bytes / offload.parked_bytes, offload.prefill_seconds / offload.restore_seconds
        gains = f"{smaller:.1f} x smaller, and restored {faster:.1f} x as fast as they are prefilled"
        rows.append(("Prompt cache", f"{offload.tokens:,} tokens are {gains}"))
    print_rows(rows)


def analyze(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The model to analyze, compressed or not.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write the charts to this HTML file.")
    ] = None,
    text: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="The text, data set or folder to run.  [default: text that the model generates]"
        ),
    ] = None,
    chunks: Annotated[int, typer.Option(metavar="N", help="The maximum number of 512-token chunks to run.")] = 16,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the HTML file if it exists.")] = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Plot how compressible each layer's KV cache is.

    This shows the effective rank of each layer's keys and values. A low rank means that Palu and KVTC lose little.
    """
    from taut.lm.measure import analysis

    cpu, page = choose_cpu(threads), None if output is None else as_path("The output", output)
    path = None if text is None else as_path("--text", text)
    if page:
        check_file_destination(page, force=force, inputs=[path])
    with progress_display() as progress:
        found = analysis.analyze(open_source(model), path, chunks, cpu, progress)
    if page:
        with staged_file(page) as staging:
            staging.write_text(analysis.analysis_page(found), encoding="utf-8", errors="replace", newline="\n")
    if found.tokens < found.width:
        note(f"Warning: {found.tokens:,} tokens are too few for {found.width:,} dimensions. Give more text.")
    if as_json:
        facts = {"text": found.text, "tokens": found.tokens, "width": found.width}
        return print_json(facts | {"layers": found.layers, "layer_numbers": found.layer_numbers})
    print(f"Effective rank, as a share of up to {found.width:,} dimensions. Shorter bars compress better.\n")
    print(f"layer  {'keys':<37}values")
    for number, layer in zip(found.layer_numbers, found.layers, strict=True):
        shares = (layer[side]["effective_rank"] for side in SIDES)
        print(f"{number:>5}  " + "".join(f"{share:.2f} {'#' * round(30 * share):<32}" for share in shares).rstrip())
    note(f"\nThe charts are in {output}." if page else "\nAdd -o page.html for charts of the singular values.")


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"
