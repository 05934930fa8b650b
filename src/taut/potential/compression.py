"""Write a potential as a taut folder, and measure the table's error and speed-up from that folder."""

import dataclasses
import os
import shutil
from pathlib import Path

import numpy as np
from ase import Atoms
from threadpoolctl import threadpool_limits

from taut.kernels.cpu import choose_cpu
from taut.potential.data.sample_structures import rattled_crystal, usual_elements
from taut.potential.measure.labelled_files import Labelled
from taut.potential.measure.report import REPORT_PAGE, Report, model_card
from taut.potential.measure.speed import forces_call, neutral_state, seconds_for
from taut.potential.measure.training_summary import describe_calibration
from taut.potential.runtime.evaluator import Evaluator
from taut.potential.runtime.reference import Reference, find_edges
from taut.potential.source import Potential, open_potential, write_potential
from taut.store.folder import CARD
from taut.store.staging import check_destination, staged_folder


def compress(model: str | os.PathLike[str], output: Path, *, force: bool, labelled: Labelled | None = None) -> Report:
    """Write the folder. With `labelled` frames, the model gets an estimate of its force error."""
    check_destination(output, force=force)
    source = open_potential(model)
    kept = {key: value for key, value in (source.about or {}).items() if key in ("training", "uncertainty")}
    kept |= {"licence": source.licence} if source.licence else {}
    if labelled:
        estimating, kept["uncertainty"] = labelled.calibrate(source.model, source.table, choose_cpu())
        source = dataclasses.replace(source, model=estimating)
        if isinstance(training := kept.get("training"), dict):  # Its calibration no longer applies.
            kept["training"] = {key: value for key, value in training.items() if key != "uncertainty"}
    size = sum(weight.nbytes for weight in source.model.weights.values()) + source.table.knots.nbytes
    with staged_folder(output, force=force, needed_bytes=2 * size + 1_000_000) as folder:
        write_potential(folder, source.model, source.table, {})
        report = _measure(open_potential(folder), source.path.name)
        (folder / CARD).write_text(model_card(source, report), encoding="utf-8", newline="\n")
        if "training" in kept:  # Keep the trained model's own card, which has its errors, credit and licences.
            for path in [source.path / CARD, source.path / REPORT_PAGE, *source.path.glob("LICENSE*")]:
                if path.is_file():
                    shutil.copyfile(path, folder / path.name)
            if labelled:
                with (folder / CARD).open("a", encoding="utf-8", newline="\n") as card:
                    calibration = describe_calibration(kept["uncertainty"])
                    card.write(f"\nAfter training, the force uncertainty was made anew: {calibration}.\n")
        write_potential(folder, source.model, source.table, dataclasses.asdict(report) | kept)
    return report


def _test_structures(potential: Potential) -> list[Atoms]:
    """Build test structures: disordered solids from dense to open, and dimers from 0.7 Å out to the cutoff."""
    symbols, cutoff = usual_elements(potential.model, 8), potential.model.architecture.cutoff
    solids = [
        rattled_crystal([symbols[(seed + k) % len(symbols)] for k in range(3)], 32, spacing, 0.05 * spacing, seed)
        for seed, spacing in enumerate(np.linspace(3.0, 5.0, 6))
    ]
    lengths = np.linspace(0.7, cutoff, 97)
    positions = [(side * length, 2 * cutoff * k, 0) for k, length in enumerate(lengths) for side in (0, 1)]
    return [*solids, Atoms(np.random.default_rng(0).choice(symbols, len(positions)).tolist(), positions)]


def _measure(potential: Potential, source: str) -> Report:
    model, cpu, state = potential.model, choose_cpu(1), neutral_state(potential.model)
    reference, evaluator = Reference(model), Evaluator(model, potential.table, cpu, warns=False)
    energy_errors, force_errors, forces = [], [], []
    for atoms in _test_structures(potential):
        exact = reference(atoms, state)
        found = evaluator(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, state)
        energy_errors.append(abs(found.energy - exact.energy) / len(atoms))
        force_errors.append((found.forces - exact.forces).ravel())
        forces.append(np.abs(exact.forces).max())
    errors = np.concatenate(force_errors)

    atoms = rattled_crystal(usual_elements(model, 1), 108)
    edges, fused = find_edges(atoms, model.architecture.cutoff), forces_call(potential, cpu, atoms)
    with threadpool_limits(1):
        slow, fast = seconds_for(lambda: reference(atoms, state, edges), 0.2), seconds_for(fused, 0.2)
    return Report(
        source=source,
        energy_error_max=max(energy_errors),
        force_error_max=float(np.abs(errors).max()),
        force_error_rms=float(np.sqrt(np.mean(errors**2))),
        largest_force=float(max(forces)),
        atom_steps_per_s=len(atoms) / fast,
        speed_up=slow / fast,
    )
