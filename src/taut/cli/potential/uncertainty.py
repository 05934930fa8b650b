"""Define `taut potential select`, `learn` and `deviation`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from taut.cli.options import Device, Json, Threads
from taut.cli.output import print_json, print_rows
from taut.cli.potential.options import Format, ModelName
from taut.cli.potential.train import Output, Variant
from taut.errors import InputError
from taut.kernels.choice import choose_device
from taut.report.terminal import note, printable, progress_display
from taut.store.hub import as_path
from taut.system.process import shell_command

ForceFile = Annotated[bool, typer.Option("--force", help="Replace OUT.")]


def select(
    model: ModelName,
    pool: Annotated[list[str], typer.Argument(metavar="POOL...", help="Files of frames, such as trajectories.")],
    count: Annotated[int, typer.Option("--count", "-n", metavar="N", help="How many frames to pick.")] = 50,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="Write the picked frames to this .extxyz or .traj file."),
    ] = None,
    min_uncertainty: Annotated[
        float, typer.Option(help="Leave out frames in which no atom is more uncertain than this, in eV/Å.")
    ] = 0.0,
    max_uncertainty: Annotated[
        float, typer.Option(help="Leave out frames with an atom that is more uncertain than this, in eV/Å.")
    ] = 10.0,
    committee: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="Use the deviation from this model instead. Repeat it for several models."),
    ] = None,
    keep_labels: Annotated[
        bool, typer.Option("--keep-labels", help="Keep the frames' energies, forces and stresses in OUT.")
    ] = False,
    force: ForceFile = False,
    kind: Format = None,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Pick uncertain and diverse frames for the next DFT run."""
    from taut.potential.measure import pools
    from taut.potential.measure.selection import select_frames

    frames = pools.Pool([as_path("A pool", name) for name in pool], kind)
    file = None if output is None else as_path("The output", output)
    if file:
        frames.check_output(file, force=force)
    evaluators = pools.open_committee([model, *(committee or [])], choose_device(device, threads))
    with progress_display() as show:
        read = frames.read(lambda done, share: show("Selecting", share, f"{done:,} frames"))
        found = select_frames(evaluators, read, count, lowest=min_uncertainty, highest=max_uncertainty)
    left_out = {
        f"no more uncertain than {min_uncertainty:g} eV/Å": found.too_certain,
        f"more uncertain than {max_uncertainty:g} eV/Å": found.too_uncertain,
    }
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in left_out.items() if number)
    if not found.picked:
        raise InputError(f"No frame can be picked: {reasons}. Change --min-uncertainty or --max-uncertainty.")
    if file:
        frames.write_picked(file, found.picked, keep_labels=keep_labels)
    if len(found.picked) < count:
        note(f"Warning: Only {len(found.picked):,} of {count:,} frames are picked. The others are left out, or copies.")
    picked = [
        {"file": each.place.file, "frame": each.place.number, "uncertainty": each.largest} for each in found.picked
    ]
    if as_json:
        counts = {"frames": found.frames, "too_certain": found.too_certain, "too_uncertain": found.too_uncertain}
        return print_json(counts | {"picked": picked})
    rows = [("Pool", f"{found.frames:,} frames"), ("Left out", reasons or "none")]
    print_rows([*rows, ("Picked", f"{len(picked):,} frames" + f", in {output}" * bool(file))])
    print(f"\n{'eV/Å':>8}{'frame':>9}  file")
    for each in found.picked:
        print(f"{each.largest:8.3f}{each.place.number:9}  {printable(each.place.file)}")
    if not file:
        note("\nTo write these frames, add -o picked.extxyz")


def learn(
    teacher: Annotated[
        str,
        typer.Argument(
            metavar="CALCULATOR",
            help="What labels the frames: MODULE:NAME of an ASE calculator or of a function that makes one, as in "
            "ase.calculators.emt:EMT, or a potential.",
        ),
    ],
    structures: Annotated[
        list[str], typer.Argument(metavar="STRUCTURES...", help="Files that ASE reads, or elements such as Cu.")
    ],
    output: Output,
    labels: Annotated[int, typer.Option(metavar="N", help="Label this many frames in all.")] = 100,
    per_round: Annotated[int, typer.Option(metavar="N", help="Label this many frames between two trainings.")] = 15,
    temperature: Annotated[
        float, typer.Option(metavar="K", help="Highest temperature of the MD that explores, in kelvin.")
    ] = 2000.0,
    target_uncertainty: Annotated[
        float | None, typer.Option(help="Stop early when no explored atom is more uncertain than this, in eV/Å.")
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Frames that the same calculator labelled earlier. Repeat it for several."),
    ] = None,
    start_from: Annotated[str | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this model.")] = None,
    variant: Variant = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Training steps of the final model.")] = 10_000,
    seed: Annotated[int, typer.Option(help="Random seed. The same seed reproduces a run.")] = 0,
    kind: Format = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a taut model in DIR.")] = False,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Train a potential by active learning. The same command resumes a run, and more --labels extend one."""
    from taut.potential.measure.report import REPORT_PAGE
    from taut.potential.measure.training_summary import training_rows
    from taut.potential.training import learning_api

    # Many calculators print a log, which must not mix with the JSON.
    with progress_display() as show, contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        summary = learning_api.learn(
            teacher,
            structures,
            output,
            labels=labels,
            per_round=per_round,
            temperature=temperature,
            target_uncertainty=target_uncertainty,
            data=data or (),
            start_from=start_from,
            variant=variant,
            steps=steps,
            format=kind,
            seed=seed,
            threads=threads,
            device=device,
            force=force,
            note=note,
            progress=lambda status, share: show("Learning", share, status),
        )
    if as_json:
        return print_json(summary)
    labelled = ("Labelled", f"{summary['labels']:,} frames, in {summary['labels_file']}")
    print_rows([labelled, *training_rows(summary), ("Report", str(Path(output, REPORT_PAGE)))])
    note(f"\nTry it: taut potential info {shell_command(output)}")


def deviation(
    frames: Annotated[str, typer.Argument(metavar="FRAMES", help="A file of frames, such as a trajectory.")],
    models: Annotated[list[str], typer.Argument(metavar="MODELS...", help="Two or more potentials.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="Write the table to this file, such as model_devi.out."),
    ] = None,
    force: ForceFile = False,
    kind: Format = None,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Compare several models on each frame, in the columns of DeePMD-kit's model deviation."""
    from taut.potential.measure import pools
    from taut.potential.measure.deviation import COLUMNS, as_table, deviations
    from taut.store.staging import check_file_destination, staged_file

    if len(models) < 2:
        raise InputError("Only one model is given, and a deviation needs two or more. Name the others after it.")
    pool = pools.Pool([as_path("FRAMES", frames)], kind)
    file = None if output is None else as_path("The output", output)
    if file:
        check_file_destination(file, force=force, inputs=[*pool.paths, *map(Path, models)])
    evaluators = pools.open_committee(models, choose_device(device, threads))
    with progress_display() as show:
        rows = list(deviations(evaluators, pool.read(lambda done, _: show("Comparing", 0, f"{done:,} frames"))))
    if file:
        with staged_file(file) as staging:
            staging.write_text(as_table(rows), encoding="utf-8", newline="\n")
    if as_json:
        print_json(dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True)))
    elif file:
        largest = [row[COLUMNS.index("max_devi_f")] for row in rows]
        worst = f"up to {max(largest):.3g} eV/Å, in frame {largest.index(max(largest))}"
        print_rows([("Frames", f"{len(rows):,}"), ("Force deviation", worst), ("Table", str(output))])
    else:
        print(as_table(rows), end="")


COMMANDS = [select, learn, deviation]
