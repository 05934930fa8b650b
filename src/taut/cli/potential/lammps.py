"""Define `taut potential lammps`."""

from typing import Annotated

import typer

from taut.cli.output import print_rows
from taut.report.terminal import note
from taut.store.hub import as_path
from taut.system.process import shell_command


def lammps(
    lmp: Annotated[
        str | None, typer.Option(metavar="PROGRAM", help="The LAMMPS executable to check.  [default: lmp]")
    ] = None,
    headers: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="The C++ headers of that LAMMPS.  [default: those of the lammps package]"),
    ] = None,
) -> None:
    """Rebuild the LAMMPS plugin (pair_style taut), and check it against the ASE calculator."""
    from taut.potential.lammps.check import rebuild_and_check

    checked = rebuild_and_check(lmp, None if headers is None else as_path("--headers", headers).absolute())
    agreement = (
        f"passed; forces agree with the ASE calculator to {checked.force_difference:.0e} eV/Å, "
        f"and their uncertainty to {checked.uncertainty_difference:.0e}"
    )
    print_rows(
        [("LAMMPS", f"{checked.version}, {checked.program}"), ("Plugin", str(checked.plugin)), ("Check", agreement)]
    )
    if lmp or headers:
        note(f"\nBefore running it: export LAMMPS_PLUGIN_PATH={shell_command(str(checked.plugin.parent))}")


COMMANDS = [lammps]
