"""Arguments and options that several potential commands share."""

from typing import Annotated

import typer

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="starter, a taut folder, a DeePMD .pt, .dp, .yaml or .pt2 file, or OWNER/REPOSITORY[/FILE][@REVISION] "
        "on the Hub.",
    ),
]
Structure = Annotated[
    str, typer.Argument(metavar="STRUCTURE", help="A file that ASE reads (its last frame), or an element.")
]
Format = Annotated[
    str | None,
    typer.Option("--format", metavar="NAME", help="ASE's name for the input's format.  [default: by its name]"),
]
Charge = Annotated[
    int | None, typer.Option(help="For a model with a charge state.  [default: the structure's, or the model's]")
]
Multiplicity = Annotated[int | None, typer.Option(help="Spin multiplicity, likewise.")]
Key = Annotated[str | None, typer.Option(metavar="KEY", help="Read this label from this key alone.")]


def named_keys(*keys: str | None) -> dict[str, str]:
    return {
        label: key for label, key in zip(("energy", "forces", "stress", "virial"), keys, strict=True) if key is not None
    }
