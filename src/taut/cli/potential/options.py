"""Arguments and options that several potential commands share."""

from typing import Annotated

import typer

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A taut folder, a DeePMD .pt, .dp, .yaml or .pt2 file, or OWNER/REPOSITORY[/FILE] on the Hub.",
    ),
]
Structure = Annotated[str, typer.Argument(metavar="STRUCTURE", help="Any file that ASE reads; its last frame is used.")]
Format = Annotated[
    str | None,
    typer.Option("--format", metavar="NAME", help="ASE's name for the input's format.  [default: by its name]"),
]
Charge = Annotated[
    int | None, typer.Option(help="For a model with a charge state.  [default: the structure's, or the model's]")
]
Multiplicity = Annotated[int | None, typer.Option(help="Spin multiplicity, likewise.")]
Key = Annotated[str | None, typer.Option(metavar="KEY", help="Read this label from this key alone.")]
