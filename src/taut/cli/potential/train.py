"""Define `taut potential train` and `distill`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from taut.cli.options import Device, Json, Threads
from taut.cli.output import print_json, print_rows
from taut.cli.potential.options import Format, Key, named_keys
from taut.report.terminal import note, progress_display
from taut.system.process import shell_command

Output = Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")]
Variant = Annotated[
    str | None,
    typer.Option(metavar="nano|mini|neo|air|plus", help="Model size, from fastest to largest.  [default: nano]"),
]
Minutes = Annotated[float | None, typer.Option(metavar="M", help="Train for this many minutes.  [default: 10]")]
Steps = Annotated[
    int | None, typer.Option(metavar="N", help="Train for this many steps instead, which makes the run reproducible.")
]
BatchAtoms = Annotated[int, typer.Option(metavar="ATOMS", help="Batch size in atoms, summed over all ranks.")]
Rate = Annotated[
    float | None, typer.Option(help="The peak learning rate.  [default: 0.005, or 0.0003 when fine-tuning]")
]
EnergyWeight = Annotated[float, typer.Option(metavar="W", help="Weight in the loss of the energy error, in eV/atom.")]
ForcesWeight = Annotated[float, typer.Option(metavar="W", help="Weight in the loss of the force error, in eV/Å.")]
StressWeight = Annotated[
    float, typer.Option(metavar="W", help="Weight in the loss of the stress error, as a virial in eV/atom.")
]
Seed = Annotated[int, typer.Option(help="Random seed for the initial weights, the validation split and the shuffling.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a taut model in DIR, or another run's checkpoint.")]


@contextlib.contextmanager
def _progress_callbacks() -> Iterator[dict[str, Any]]:
    with progress_display() as show:
        yield {"note": note, "progress": lambda status, share: show("Training", share, status)}


def _finish(summary: dict[str, Any] | None, output: str, as_json: bool) -> None:
    from taut.potential.measure.report import REPORT_PAGE
    from taut.potential.measure.training_summary import training_rows

    if summary and as_json:
        print_json(summary)
    elif summary:
        print_rows([*training_rows(summary), ("Report", str(Path(output, REPORT_PAGE)))])
        note(f"\nTry it: taut potential info {shell_command(output)}")


def train(
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="Extended XYZ, DeePMD's npy folders, or other ASE formats.")
    ],
    output: Output,
    variant: Variant = None,
    minutes: Minutes = None,
    steps: Steps = None,
    start_from: Annotated[str | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this model.")] = None,
    validation: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Fraction of the frames to hold out for validation.  [default: 0.05]"),
    ] = None,
    validation_data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Validate on this file instead of a random split. Repeat it for several files."
        ),
    ] = None,
    batch: BatchAtoms = 200,
    rate: Rate = None,
    energy_weight: EnergyWeight = 3.0,
    forces_weight: ForcesWeight = 1.0,
    stress_weight: StressWeight = 0.25,
    seed: Seed = 0,
    energy_key: Key = None,
    forces_key: Key = None,
    stress_key: Key = None,
    virial_key: Key = None,
    kind: Format = None,
    force: Force = False,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Train or fine-tune a potential on DFT data. The same command resumes a run that was stopped."""
    from taut.potential.training import api

    keys = named_keys(energy_key, forces_key, stress_key, virial_key)
    common: dict[str, Any] = {
        "minutes": minutes,
        "steps": steps,
        "batch": batch,
        "rate": rate,
        "energy_weight": energy_weight,
        "forces_weight": forces_weight,
        "stress_weight": stress_weight,
        "seed": seed,
        "threads": threads,
        "device": device,
    }
    with _progress_callbacks() as callbacks:
        summary = api.train(
            data,
            output,
            variant=variant,
            start_from=start_from,
            validation=validation,
            validation_data=validation_data or None,
            keys=keys,
            format=kind,
            force=force,
            **common,
            **callbacks,
        )
    _finish(summary, output, as_json)


def distill(
    teacher: Annotated[
        str,
        typer.Argument(
            metavar="TEACHER", help="A potential, or MODULE:NAME of an ASE calculator, as in ase.calculators.emt:EMT."
        ),
    ],
    structures: Annotated[
        list[str], typer.Argument(metavar="STRUCTURES...", help="Files that ASE reads, or elements such as Cu.")
    ],
    output: Output,
    variant: Variant = None,
    minutes: Minutes = None,
    steps: Steps = None,
    temperature: Annotated[
        float, typer.Option(metavar="K", help="Highest temperature of the MD that samples training frames, in kelvin.")
    ] = 2000.0,
    batch: BatchAtoms = 200,
    rate: Rate = None,
    energy_weight: EnergyWeight = 3.0,
    forces_weight: ForcesWeight = 1.0,
    stress_weight: StressWeight = 0.25,
    seed: Seed = 0,
    kind: Format = None,
    force: Force = False,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Distil a slow model into a fast potential that imitates it near the given structures."""
    from taut.potential.training import api

    common: dict[str, Any] = {
        "minutes": minutes,
        "steps": steps,
        "batch": batch,
        "rate": rate,
        "energy_weight": energy_weight,
        "forces_weight": forces_weight,
        "stress_weight": stress_weight,
        "seed": seed,
        "threads": threads,
        "device": device,
    }
    with _progress_callbacks() as callbacks:
        summary = api.distill(
            teacher,
            structures,
            output,
            variant=variant,
            temperature=temperature,
            format=kind,
            force=force,
            **common,
            **callbacks,
        )
    _finish(summary, output, as_json)


COMMANDS = [train, distill]
