"""Define `taut potential`. Each command imports the library itself, so that other commands do not wait for ASE."""

import typer

from taut.cli.potential import learn, models, simulate

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Run, train and compress machine-learned interatomic potentials (DPA4C).",
)
app.command()(models.compress)
app.command()(models.info)
app.command()(models.test)
app.command()(simulate.relax)
app.command()(simulate.md)
app.command()(learn.train)
app.command()(learn.distill)
app.command()(models.bench)
app.command()(simulate.lammps)
