"""Define `taut compress`, `taut recipes`, `taut compare` and `taut export`."""

import shutil
import textwrap
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

import taut
from taut.cli.options import Device, Json, Threads
from taut.cli.output import print_json, print_rows
from taut.report.terminal import note, printable, progress_display
from taut.system.process import shell_command

if TYPE_CHECKING:
    from taut.lm.comparison.results import Comparison

Original = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A folder, a GGUF file, or NAME[:GGUF_TAG][@REVISION] on the Hugging Face Hub. A folder may hold a PEFT "
        "adapter.",
    ),
]
OutputFolder = Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")]
Calibration = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        help="Calibration text: a file, a data set or a folder of them.  "
        "[default: text that the model generates, or a built-in text if memory is short]",
    ),
]


class Effort(StrEnum):
    quick = "quick"
    normal = "normal"
    high = "high"


EffortOption = Annotated[
    Effort,
    typer.Option(
        case_sensitive=False, help="How much time to spend on a language model, for less loss in the same size."
    ),
]


class Target(StrEnum):
    hf = "hf"
    gguf = "gguf"
    compressed_tensors = "compressed-tensors"


def compress(
    model: Original,
    output: OutputFolder,
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="How to quantize: a recipe that `taut recipes` lists, or a .toml file.  "
            "[default: t4; q8 for a model that the engine does not run; lossless for GPTQ, AWQ and quantized GGUF]",
        ),
    ] = None,
    size: Annotated[
        str | None, typer.Option("--size", metavar="SIZE", help="The largest size for the folder, like 92MB or 4GiB.")
    ] = None,
    bits: Annotated[float | None, typer.Option(help="The largest size for the folder, in bits per weight.")] = None,
    max_kl: Annotated[
        float | None, typer.Option(help="The largest KL divergence from the original, in nats, on held-out data.")
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Calibration data: text, a data set of texts or chats, or a folder of them. For an image or audio "
            "model, a folder of images or WAV files.  [default: text that a language model generates itself]",
        ),
    ] = None,
    kv: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METHOD",
            help="Also calibrate palu (for `run --kv palu`) or kvtc (for `run --kv-store`). May be repeated.",
        ),
    ] = None,
    text_only: Annotated[
        bool,
        typer.Option("--text-only", help="Leave out a multimodal model's vision and audio towers."),
    ] = False,
    draft_head: Annotated[
        bool, typer.Option(help="Keep a checkpoint's multi-token head, which makes replies faster.")
    ] = True,
    effort: EffortOption = Effort.normal,
    force: Annotated[bool, typer.Option("--force", help="Replace a taut model in DIR.")] = False,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Quantize a model, and report its size, quality and speed. The same command resumes an interrupted run."""
    from taut.report.reports import ModuleReport, report_data, report_rows

    with progress_display() as progress:
        report = taut.compress(
            model,
            output,
            recipe=recipe,
            size=size,
            bits=bits,
            max_kl=max_kl,
            kv=kv,
            text_only=text_only,
            draft_head=draft_head,
            effort=effort.value,
            calibration=calibration,
            force=force,
            threads=threads,
            device=device,
            progress=progress,
        )
    if as_json:
        return print_json(report_data(report))
    print_rows(report_rows(report))
    if isinstance(report, ModuleReport):
        return note(f"\nUse it in Python: import taut.nn; model = taut.nn.load({output!r})")
    note(f'\nTry it: taut run {shell_command(output)} "Your prompt"')


def recipes(as_json: Json = False) -> None:
    """List the recipes, by what each is good for."""
    from taut.recipes.catalogue import FAMILIES

    if as_json:
        return print_json(
            {
                r.name: {"good_for": family, "use_when": r.use_when, "source": r.source, "settings": r.settings()}
                for family, members in FAMILIES.items()
                for r in members
            }
        )
    for family, members in FAMILIES.items():
        print(family, *(f"  {recipe.name:<19}{recipe.use_when}" for recipe in members), "", sep="\n")
    note(
        "Or let `taut compress` choose the mix, with --size, --bits or --max-kl. "
        "`taut compare` measures them on a model."
    )


def compare(
    model: Original,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The HTML page to write.")],
    recipes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LIST",
            help="Recipes, .toml files or sizes like 92MB, separated by commas; or all.  [default: one of each kind]",
        ),
    ] = None,
    calibration: Calibration = None,
    text: Annotated[
        str | None, typer.Option(metavar="FILE", help="Other text to score on.  [default: held-out calibration text]")
    ] = None,
    chunks: Annotated[
        int | None, typer.Option(metavar="N", help="The number of chunks of --text to score.  [default: up to 16]")
    ] = None,
    effort: EffortOption = Effort.normal,
    keep: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep the models in this folder, each under its recipe's name.")
    ] = None,
    timing: Annotated[bool, typer.Option(help="Measure each model's speed.")] = True,
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help="A prompt for the sample answers. May be repeated.  [default: three built in]"
        ),
    ] = None,
    answer_tokens: Annotated[
        int, typer.Option(metavar="N", help="The most tokens in a sample answer. 0 turns the answers off.")
    ] = 48,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE, and any models in the --keep folder.")] = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Compress a model in several ways, and chart size against KL and speed. The same command resumes."""
    from taut.lm.comparison.compare import compare_recipes

    with progress_display() as progress:
        found = compare_recipes(
            model,
            output,
            recipes,
            calibration=calibration,
            text=text,
            chunks=chunks,
            effort=effort.value,
            keep=keep,
            timing=timing,
            prompts=prompt,
            answer_tokens=answer_tokens,
            force=force,
            threads=threads,
            progress=progress,
        )
    if as_json:
        return print_json(found.as_data())
    _print_comparison(found)
    note(f"\nThe charts{' and all the answers' * bool(found.prompts)} are in {output}.")
    if keep:
        note(f"The models are in {keep}. `taut pull FOLDER --name NAME` copies one into the store.")


def _print_comparison(found: "Comparison") -> None:
    width, frontier = max(len(point.recipe) for point in found.points) + 2, found.frontier()
    print(f"{'':<{width}}{'MB':>10}{'KL':>10}" + f"{'prefill':>10}{'decode':>10}" * found.is_timed)
    for point in found.points:
        speeds = f"{point.prefill_tokens_per_s:>10,.0f}{point.decode_tokens_per_s:>10,.1f}" * found.is_timed
        figures = f"{point.folder_bytes / 1e6:>10,.1f}{point.kl:>10.4f}{speeds}{'  frontier' * (point in frontier)}"
        print(f"{printable(point.recipe):<{width}}{figures}")
    if found.prompts:
        print(f"\n{printable(found.prompts[0])}")
        columns = max(shutil.get_terminal_size().columns, width + 40)
        for point in found.points:
            name, answer = f"{point.recipe:<{width}}", " ".join(point.answers[0].split()) or "(nothing)"
            print(printable(textwrap.fill(answer, columns, initial_indent=name, subsequent_indent=" " * width)))
    print("\nThese commands make the models:")
    for point in found.points[1:]:
        print(f"  {printable(point.command)}")


def export(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A stored name or a taut folder.")],
    to: Annotated[
        Target,
        typer.Option(
            case_sensitive=False,
            help="hf is for transformers, gguf for llama.cpp and Ollama, and compressed-tensors for vLLM.",
        ),
    ],
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="OUT", help="The new or empty folder to write, or the file for gguf."),
    ],
    force: Annotated[bool, typer.Option("--force", help="Replace the GGUF file.")] = False,
) -> None:
    """Write a compressed model in another tool's format."""
    from taut.lm.exchange.export import export_model

    with progress_display() as progress:
        written = export_model(folder, output, partial(progress, "Exporting"), to.value, force=force)
    note(f"Wrote {written.size / 1e6:,.1f} MB to {output}. {written.fidelity}")
