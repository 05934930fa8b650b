"""Register the commands of `taut`."""

from typing import Annotated

import typer

from taut.cli import cache, compress, evaluate, generate, measure, potential, serve, store
from taut.report.terminal import note
from taut.store.uncompressed import show_announcements

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(store.pull)
app.command("list")(store.list_models)
app.command("rm")(store.remove)
app.command()(store.push)
app.command()(compress.compress)
app.command()(compress.recipes)
app.command()(compress.compare)
app.command()(compress.export)
app.command()(generate.run)
app.command()(generate.chat)
app.command()(serve.serve)
app.command()(measure.info)
app.command("eval")(evaluate.evaluate)
app.command()(measure.bench)
app.command()(measure.analyze)
app.add_typer(cache.app, name="cache")
app.add_typer(potential.app, name="potential")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"taut {version('taut')}")
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Quantize language models and run them, or train and run interatomic potentials.

    \b
    Language models:
      taut pull HuggingFaceTB/SmolLM2-135M-Instruct --name smol
      taut run smol "Why is the sky blue?"
      taut serve

    \b
    Interatomic potentials:
      taut potential md starter Cu --steps 1000 -o cu.extxyz
    """
    if context.invoked_subcommand in ("run", "chat", "serve"):
        show_announcements(lambda advice: note(f"Note: {advice}"))
