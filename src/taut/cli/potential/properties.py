"""Define `taut potential properties`, `neb` and `analyze`."""

import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from taut.cli.options import Device, Json, Threads
from taut.cli.output import print_json, print_rows
from taut.cli.potential.options import D3, Charge, Format, ModelName, Multiplicity, Structure
from taut.errors import OutputError, TautError, TautWarning
from taut.report.terminal import note, progress_display
from taut.store.hub import as_path
from taut.store.staging import check_file_destination, staged_file

ReplacePage = Annotated[bool, typer.Option("--force", help="Replace PAGE.")]


def _page_file(output: str | None, default: str, force: bool, inputs: list[Path]) -> Path:
    file = as_path("The output", default if output is None else output)
    if file.suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"Cannot write the page as {file}. End its name in .html. For the numbers, add --json.")
    check_file_destination(file, force=force, inputs=inputs)
    return file


def _write_page(file: Path, page: str) -> None:
    with staged_file(file) as staging:
        staging.write_text(page, encoding="utf-8", errors="replace", newline="\n")


def _show_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, TautWarning, stacklevel=1)


def properties(
    model: ModelName,
    structure: Structure,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="PAGE", help="The HTML page to write.  [default: STRUCTURE-properties.html]"
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Compute only these, separated by commas: cohesive, eos, elastic, phonons, vacancies, surfaces.",
        ),
    ] = None,
    supercell: Annotated[
        float,
        typer.Option(
            metavar="Å", help="Least side of the supercell for phonons and vacancies, and thickness of slabs."
        ),
    ] = 14.0,
    max_index: Annotated[int, typer.Option(help="Largest Miller index of the surfaces.")] = 1,
    symprec: Annotated[float, typer.Option(metavar="Å", help="Tolerance for finding the space group.")] = 0.01,
    force: ReplacePage = False,
    kind: Format = None,
    d3: D3 = None,
    charge: Charge = None,
    multiplicity: Multiplicity = None,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Compute a crystal's equation of state, elastic constants, phonons, and vacancy and surface energies."""
    from taut.potential import Calculator
    from taut.potential.analysis.properties import TITLES, Settings, compute_properties
    from taut.potential.analysis.properties_page import all_warnings, properties_page, summary_rows
    from taut.potential.data.structures import choose_structure, formula_summary

    names = tuple(name.strip().lower() for given in only or () for name in given.split(","))
    settings, source = Settings(names, supercell, max_index, symprec), as_path("The structure", structure)
    file = _page_file(output, f"{source.stem}-properties.html", force, [source, as_path("The model", model)])
    atoms = choose_structure(structure, kind)
    calculator = Calculator(model, charge=charge, multiplicity=multiplicity, threads=threads, device=device, d3=d3)
    with progress_display() as show:
        found = compute_properties(atoms, calculator, settings, calculator._potential.model.fewest_neighbours, show)
    formula = formula_summary([atoms])
    inputs = [("Model", model + (f", with D3 for {d3}" if d3 else "")), ("Structure", f"{structure}, {formula}")]
    _write_page(file, properties_page(found, inputs))
    _show_warnings(all_warnings(found))
    if as_json:
        print_json({"formula": formula} | found.data() | {"page": str(file)})
    else:
        print_rows([("Formula", formula), *summary_rows(found), ("Page", str(file))])
    if found.failed:
        reasons = " ".join(f"{TITLES[name]} failed. {reason}" for name, reason in found.failed.items())
        raise TautError(f"{reasons} The other results are in {file}.")


def neb(
    model: ModelName,
    start: Annotated[str, typer.Argument(metavar="START", help="The initial state, in a file that ASE reads.")],
    end: Annotated[str, typer.Argument(metavar="END", help="The final state, with the same atoms and cell.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="TRAJ", help="The path to write, .extxyz or .traj.")
    ] = "neb.extxyz",
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="The plot, .png, .svg or .pdf.  [default: TRAJ, ending in .png]")
    ] = None,
    images: Annotated[int, typer.Option(help="Number of images between the end points.")] = 7,
    fmax: Annotated[float, typer.Option(help="Stop when no force on the band is larger than this, in eV/Å.")] = 0.01,
    steps: Annotated[int, typer.Option(help="Maximum number of optimizer steps for the band.")] = 2000,
    relax_ends: Annotated[bool, typer.Option(help="Relax START and END first.")] = True,
    match_atoms: Annotated[
        bool, typer.Option("--match-atoms", help="Pair the atoms of START and END by position, not by their order.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace TRAJ and the plot.")] = False,
    kind: Format = None,
    d3: D3 = None,
    charge: Charge = None,
    multiplicity: Multiplicity = None,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Find the energy barrier between two structures, with the climbing-image nudged elastic band (NEB)."""
    from taut.potential import Calculator
    from taut.potential.analysis import neb_files
    from taut.potential.analysis.neb import Settings, find_path
    from taut.potential.data.structures import formula_summary, read_structure
    from taut.potential.measure.parity import check_plot_file

    settings, file = Settings(images, fmax, steps, relax_ends, match_atoms), as_path("The output", output)
    sources = [as_path("START", start), as_path("END", end)]
    neb_files.trajectory_format(file)
    picture = file.with_suffix(".png") if plot is None else as_path("The plot", plot)
    check_file_destination(file, force=force, inputs=[*sources, as_path("The model", model)])
    check_plot_file(picture, force=force)
    first, last = (read_structure(source, kind) for source in sources)
    calculator = Calculator(model, charge=charge, multiplicity=multiplicity, threads=threads, device=device, d3=d3)
    noted = time.monotonic()

    def watch(step: int, barrier: float, largest: float) -> None:
        nonlocal noted
        if time.monotonic() - noted >= 2:
            noted = time.monotonic()
            note(f"Step {step}: barrier {barrier:.4f} eV, largest force {largest:.4f} eV/Å")

    path = find_path(first, last, calculator, settings, watch)
    neb_files.write_path(file, path)
    neb_files.plot_path(picture, path)
    _show_warnings(path.caveats.warnings)
    band, formula = path.band, formula_summary([first])
    if as_json:
        print_json({"formula": formula} | path.data() | {"trajectory": str(file), "plot": str(picture)})
    else:
        remarks = " (not converged)" * (not band.converged) + " (uncertain)" * path.caveats.uncertain
        print_rows(
            [
                ("Formula", formula),
                ("Barrier", f"{band.barrier:.4f} eV, at image {band.highest_image}{remarks}"),
                ("Reverse barrier", f"{band.reverse_barrier:.4f} eV"),
                ("Reaction energy", f"{band.reaction_energy:z.4f} eV"),
                ("Steps", f"{band.steps}, to a largest force of {band.largest_force:.2g} eV/Å"),
                ("Uncertainty", path.caveats.describe_uncertainty()),
                ("Path", f"{file}, {len(path.images)} frames"),
                ("Plot", str(picture)),
            ]
        )
    if not band.converged:
        raise TautError(
            f"Forces on the band are still above {fmax:g} eV/Å after {steps} steps. Raise --steps or --fmax. "
            f"The path so far is in {file}."
        )


def analyze(
    trajectory: Annotated[
        str,
        typer.Argument(
            metavar="TRAJECTORY", help="The output of md, a LAMMPS dump, an XDATCAR, or another file that ASE reads."
        ),
    ],
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="PAGE", help="The HTML page to write.  [default: TRAJECTORY-analysis.html]"
        ),
    ] = None,
    skip: Annotated[int, typer.Option(metavar="FRAMES", help="Leave out this many frames of equilibration.")] = 0,
    frame_time: Annotated[
        float | None, typer.Option(metavar="FS", help="Time between frames.  [default: from the frames' time_fs]")
    ] = None,
    timestep: Annotated[
        float | None,
        typer.Option(metavar="FS", help="The run's time step, for a file with step numbers, such as a LAMMPS dump."),
    ] = None,
    fit: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="FROM TO", help="Fit the MSD between these times in ps.  [default: 2% to 10% of the run]"),
    ] = None,
    rmax: Annotated[float, typer.Option(metavar="Å", help="Range of the RDF. It may exceed the cell.")] = 8.0,
    bins: Annotated[int, typer.Option(help="Number of bins in the RDF.")] = 200,
    elements: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="The element of each type in a LAMMPS dump.  [default: from its columns]"),
    ] = None,
    force: ReplacePage = False,
    kind: Format = None,
    as_json: Json = False,
) -> None:
    """Compute a trajectory's radial distribution (RDF), mean square displacement (MSD) and diffusion coefficients."""
    from taut.potential.analysis.trajectory import Settings, analyze_trajectory
    from taut.potential.analysis.trajectory_page import summary_rows, trajectory_page

    symbols = () if elements is None else tuple(name.strip() for name in elements.split(","))
    settings = Settings(rmax, bins, skip, frame_time, timestep, fit, symbols)
    source = as_path("The trajectory", trajectory)
    file = _page_file(output, f"{source.stem}-analysis.html", force, [source])
    with progress_display() as show:
        found = analyze_trajectory(source, settings, kind, show)
    _write_page(file, trajectory_page(found, trajectory))
    _show_warnings(found.warnings)
    if as_json:
        return print_json(found.data() | {"page": str(file)})
    print_rows([*summary_rows(found), ("Page", str(file))])


COMMANDS = [properties, neb, analyze]
