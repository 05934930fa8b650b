"""Define `taut potential compress`, `info`, `test` and `bench`."""

import dataclasses
from typing import Annotated

import typer

from taut.cli.options import Device, Json, Threads
from taut.cli.output import print_json, print_rows
from taut.cli.potential.options import Charge, Format, Key, ModelName, Multiplicity, named_keys
from taut.errors import InputError, check_integer, check_number
from taut.kernels.choice import choose_device
from taut.report.terminal import note
from taut.store.hub import as_path
from taut.system.process import shell_command


def compress(
    model: ModelName,
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    calibration: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Add a force uncertainty, calibrated on these labelled frames. Repeat it for several."
        ),
    ] = None,
    forces_key: Key = None,
    kind: Format = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a taut model in DIR.")] = False,
    as_json: Json = False,
) -> None:
    """Compress a potential by tabulating it, and report the error and the speed-up."""
    from taut.potential import compression
    from taut.potential.measure.labelled_files import Labelled

    if not calibration and (forces_key or kind):
        raise InputError("--forces-key and --format describe the files of --calibration. Give some, or omit them.")
    paths = [as_path("--calibration", name) for name in calibration or []]
    labelled = Labelled(paths, kind, named_keys(None, forces_key, None, None)) if paths else None
    folder = as_path("The output", output).absolute()
    compression.compress(model, folder, force=force, labelled=labelled)
    info(str(folder), as_json)
    if not as_json:
        note(f"\nTry it: taut potential bench {shell_command(output)}")


def info(model: ModelName, as_json: Json = False) -> None:
    """Check a potential, and show its elements and sizes."""
    from taut.potential.measure.report import description, model_rows, stored_rows
    from taut.potential.source import open_potential

    potential = open_potential(model)
    data = description(potential)
    if as_json:
        return print_json(data)
    print_rows([*model_rows(potential), ("Size", f"{data['bytes'] / 1e6:.2f} MB"), *stored_rows(potential)])


def test(
    model: ModelName,
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="Labelled structures: extended XYZ, or another ASE format.")
    ],
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the parity plots to a .png, .svg or .pdf.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the plot's file.")] = False,
    energy_key: Key = None,
    forces_key: Key = None,
    stress_key: Key = None,
    virial_key: Key = None,
    kind: Format = None,
    charge: Charge = None,
    multiplicity: Multiplicity = None,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Measure errors in energy, forces and stress on labelled structures."""
    from ase import Atoms

    from taut.potential.data.structures import formula_summary
    from taut.potential.measure import parity
    from taut.potential.measure.scoring import SHOWN, describe_errors, score
    from taut.potential.runtime.evaluator import Evaluator
    from taut.potential.source import open_potential

    plot_file = None if plot is None else as_path("--plot", plot)
    if plot_file:
        parity.check_plot_file(plot_file, force=force)
    potential = open_potential(model)
    evaluator = Evaluator(potential.model, potential.table, choose_device(device, threads), skin=0)
    keys = named_keys(energy_key, forces_key, stress_key, virial_key)
    scores = score(evaluator, as_path("DATA", data), kind=kind, keys=keys, charge=charge, multiplicity=multiplicity)
    if plot_file:
        parity.save_plots(scores, plot_file)
    found = scores.data()
    found["formula"] = formula_summary(Atoms(numbers=frame.numbers) for frame in scores.scored)
    if as_json:
        return print_json(found)
    rows = [("Data", f"{found['frames']:,} frames, {found['atoms']:,} atoms"), ("Formula", found["formula"])]
    for label in SHOWN:
        if found[label] is None:
            rows.append((label.capitalize(), "no labels"))
            continue
        used = ", ".join(f"{key!r} in {count:,} frames" for key, count in found[label]["keys"].items())
        rows.append((label.capitalize(), f"{describe_errors(label, found[label])}, from {used}"))
        if shifted := found[label].get("shifted"):
            rows.append(("", f"{describe_errors(label, shifted)} after fitting a constant for each element"))
    if slopes := [f"{name} {slope:.2f}" for name, slope in scores.stress_slopes().items() if slope is not None]:
        rows.append(("Stress slopes", ", ".join(slopes)))
    print_rows(rows)
    print(f"\n{parity.text_plots(scores)}")


def bench(
    model: ModelName,
    atoms: Annotated[int, typer.Option(help="Approximate number of atoms.")] = 8000,
    seconds: Annotated[float, typer.Option(help="Measure for at least this many seconds.")] = 2.0,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Time energy, forces and stress on a rattled fcc crystal of copper's density."""
    from taut.potential.measure.speed import measure_speed
    from taut.potential.source import open_potential

    check_integer("--atoms", atoms, 1, 100_000_000)
    check_number("--seconds", seconds, 0, 3600, "s")
    speed = measure_speed(open_potential(model), choose_device(device, threads), atoms, seconds)
    formula = f"{speed.element}{speed.atoms}"
    if as_json:
        return print_json({"formula": formula} | dataclasses.asdict(speed))
    print_rows(
        [
            ("Formula", formula),
            ("System", f"{speed.atoms:,} atoms of {speed.element}, {speed.edges_per_atom:.0f} neighbours each"),
            ("Kernels", f"{speed.kernels}, {speed.threads} thread{'s' * (speed.threads > 1)}"),
            ("Speed", f"{speed.atom_steps_per_s:,.0f} atom-steps/s, {speed.ns_per_day:.3g} ns/day at 1 fs"),
            ("Arithmetic", f"{speed.arithmetic_share:.0%} of the measured fp32 peak"),
        ]
    )


COMMANDS = [compress, info, test, bench]
