"""The entry point, and the one place where a failure becomes a message and an exit status."""

import os
import signal
import sys
import warnings
from typing import Annotated

import typer

from taut.cli import compress, generate, measure, potential, serve
from taut.cli.output import printable
from taut.errors import TautError, TautWarning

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


def _show_warning(message: Warning | str, category: type[Warning], *_: object) -> None:
    kind = "Warning" if category is TautWarning else category.__name__
    print(f"{kind}: {printable(str(message))}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, as an interrupt does.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        try:
            app(prog_name="taut")
        finally:
            sys.stdout.flush()
    except TautError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except MemoryError:
        sys.exit("Error: There is not enough memory. Close other programs, or use a smaller model or a shorter text.")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would fail again on flushing it.
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"Error: {printable(str(error))}")
