"""Run the command line. This is the one place where a failure becomes a message and an exit status."""

import gc
import os
import sys
import warnings

from taut.cli.interrupts import exit_at_once_on_signals, unwinding_on_signals
from taut.errors import TautError, TautWarning
from taut.report.terminal import printable
from taut.system.streams import is_broken_pipe, prepare_standard_streams


def _show_warning(message: Warning | str, category: type[Warning], *_: object) -> None:
    kind = "Warning" if category is TautWarning else category.__name__
    print(f"{kind}: {printable(str(message))}", file=sys.stderr)


def main() -> None:
    exit_at_once_on_signals()
    gc.disable()  # What the imports create stays alive, so searching it for garbage only delays the start.
    from taut.cli.app import app  # Imported late, so that Ctrl-C is already handled while the commands load.

    gc.freeze()
    gc.enable()
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    # The Hub's cache works without links, and the warning would ask most users of Windows to be administrators.
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")
    prepare_standard_streams()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        with unwinding_on_signals(saves_work=sys.argv[1:2] == ["potential"]):
            try:
                # On Windows, typer expands wildcards and variables. That suits data files, but would change a prompt.
                app(prog_name="taut", windows_expand_args=sys.argv[1:2] == ["potential"])
            finally:
                sys.stdout.flush()
    except TautError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except MemoryError:
        sys.exit("Error: There is not enough memory. Close other programs, or use a smaller model or a shorter text.")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would fail again on flushing it.
        sys.exit(1 if is_broken_pipe(error) else f"Error: {printable(str(error))}")
