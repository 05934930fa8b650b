"""taut compress."""

import shlex
from typing import Annotated

import typer

import taut
from taut.cli.options import Json, Threads
from taut.cli.output import note, print_json, print_rows, progress_display
from taut.lm.compression.report import report_data, report_rows
from taut.lm.recipes import DEFAULT_RECIPE, RECIPES


def compress(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face Hub.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    recipe: Annotated[
        str, typer.Option(metavar="NAME", help=f"Bits for most weights: {', '.join(RECIPES)}.")
    ] = DEFAULT_RECIPE,
    calibration: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Plain text, or JSON Lines with a text field.  [default: the model's own]"),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a taut model in DIR.")] = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Compress a language model, and report what that cost."""
    with progress_display() as progress:
        report = taut.compress(
            model, output, recipe=recipe, calibration=calibration, force=force, threads=threads, progress=progress
        )
    if as_json:
        return print_json(report_data(report))
    print_rows(report_rows(report))
    note(f'\nTry it: taut run {shlex.quote(output)} "Your prompt"')
