"""The table of commands."""

from typing import Annotated

import typer

from taut.cli import compress, generate, measure, potential, serve

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(compress.compress)
app.command()(compress.recipes)
app.command()(compress.compare)
app.command()(compress.export)
app.command()(generate.run)
app.command()(generate.chat)
app.command()(serve.serve)
app.command()(measure.info)
app.command("eval")(measure.evaluate)
app.command()(measure.bench)
app.command()(measure.analyze)
app.add_typer(potential.app, name="potential")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"taut {version('taut')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compress a trained neural network and run it compressed."""
