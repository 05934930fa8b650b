"""Write a trained model, and score it from the written folder on the held-out frames."""

import dataclasses
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from taut.kernels.device import Device
from taut.potential.measure.calibration import Sample, calibrated
from taut.potential.measure.outliers import Outlier, describe_outliers
from taut.potential.measure.report import REPORT_PAGE
from taut.potential.measure.scoring import Scored, Scores, error_sizes, score_frame, without_pressure
from taut.potential.measure.training_summary import caution
from taut.potential.model import Model
from taut.potential.runtime.evaluator import Evaluator
from taut.potential.source import Potential, open_potential, write_potential
from taut.potential.table import Table, tabulate
from taut.potential.training.dataset import Dataset, subsample
from taut.potential.training.frames import Frame
from taut.potential.training.report_page import report_page, trained_card
from taut.potential.training.stress_check import Finding
from taut.potential.training.trainer import Trainer
from taut.store.folder import CARD
from taut.store.staging import staged_folder


def write_results(
    output: Path,
    model: Model,
    data: Dataset,
    trainer: Trainer,
    origin: list[str],
    device: Device,
    parent: Potential | None,
    *,
    force: bool,
) -> dict[str, Any]:
    """Write the folder, and return its summary. A fine-tuned model's `parent` is scored on the same frames."""
    table, progress, frames = tabulate(model), trainer.progress, data.validation
    places = [frame.place for frame in data.frames]
    neighbours = data.neighbour_counts()
    model, uncertainty = _with_estimator(model, table, data, device)
    with staged_folder(output, force=force, needed_bytes=8 * model.parameters + 1_000_000) as folder:
        write_potential(folder, model, table, {})
        written = open_potential(folder)
        scored = _score_all(written, frames, device)
        scores, held_out = Scores.of(scored), sum(frame.held_out for frame in frames)
        counts = {kind: sum(kind in frame.pairs for frame in scored) for kind in scores.comparisons}
        summary = {
            "origin": origin,
            "findings": describe_findings(trainer.findings, trainer.outliers, data),
            "outliers": [outlier.data(places) for outlier in trainer.outliers],
            "training_frames": len(data.trusted),
            "guessed_frames": sum(frame.pseudo_labelled for frame in data.training),
            "held_out_frames": held_out,
            "scored_frames": counts,
            "caution": caution(held_out, counts),
            "steps": progress.step,
            "best_step": progress.best_step,
            "seconds": progress.seconds,
            "atoms_per_s": progress.atoms / max(progress.seconds, 1e-9),
            "errors": _errors(scores),
            "parent_errors": parent and _errors(Scores.of(_score_all(parent, frames, device))),
            "by_element": _by_element(scored),
            "by_type": _by_type(frames, scored),
            "curve": progress.curve,
            "fewest_neighbours": {symbol: seen[0] for symbol, seen in neighbours.items()},
            "unseen_neighbours": {symbol: gap for symbol, seen in neighbours.items() if (gap := _first_wide_gap(seen))},
            "uncertainty": uncertainty,
        }
        (folder / REPORT_PAGE).write_text(report_page(written, summary, scores), encoding="utf-8", newline="\n")
        (folder / CARD).write_text(trained_card(written, summary), encoding="utf-8", newline="\n")
        write_potential(folder, model, table, {"training": summary})
    return summary


def _with_estimator(model: Model, table: Table, data: Dataset, device: Device) -> tuple[Model, dict[str, Any] | None]:
    """Calibrate on the held-out frames that have forces. If none has, training frames must do."""

    def with_forces(frames: list[Frame]) -> list[Sample]:
        return [Sample(each.atoms, each.state, each.labels.forces) for each in frames if each.labels.forces is not None]

    held_out = with_forces([frame for frame in data.frames if frame.held_out])
    if not (labelled := held_out or with_forces(subsample(data.trusted, 50_000))):
        return model, None
    known = [Sample(frame.atoms, frame.state) for frame in data.trusted]
    model, summary = calibrated(model, table, device, known, labelled)
    return model, summary | {"held_out": bool(held_out)}


def _first_wide_gap(counts: list[int]) -> list[int] | None:
    """Return the first and last number of neighbours that no atom has, between lone atoms or dimers and the rest."""
    gaps = ([below + 1, above - 1] for below, above in itertools.pairwise([-1, *counts]) if above > 2 * (below + 1))
    return next(gaps, None)


def describe_findings(findings: list[Finding], outliers: list[Outlier], data: Dataset) -> list[str]:
    outlying = describe_outliers(outliers, [frame.place for frame in data.frames] if outliers else [])
    advice = "Such labels are left out of training and of the reported errors. Check how they were calculated."
    return [*map(str, findings), *(f"{sentence}. {advice}" for sentence in outlying)]


def _score_all(potential: Potential, frames: list[Frame], device: Device) -> list[Scored]:
    evaluator = Evaluator(potential.model, potential.table, device, skin=0, warns=False)
    return [_score(evaluator, frame) for frame in frames]


def _score(evaluator: Evaluator, frame: Frame) -> Scored:
    """Score a frame, using only the part of its stress that training used."""
    labels = dataclasses.replace(frame.labels, stress=None) if frame.stress_use == "none" else frame.labels
    scored = score_frame(evaluator, frame.atoms, labels, frame.state)
    return Scored(scored.numbers, without_pressure(scored.pairs)) if frame.stress_use == "shear" else scored


def _errors(scores: Scores) -> dict[str, dict[str, float]]:
    return {kind: comparison.errors() for kind, comparison in scores.comparisons.items()}


def _by_element(scored: list[Scored]) -> dict[str, Any]:
    with_forces = [frame for frame in scored if "forces" in frame.pairs]
    if not with_forces:
        return {}
    numbers = np.concatenate([frame.numbers for frame in with_forces])
    errors = np.concatenate([np.subtract(*frame.pairs["forces"]) for frame in with_forces])
    return {
        chemical_symbols[number]: {"atoms": int(count), "forces": error_sizes(errors[numbers == number])}
        for number, count in zip(*np.unique(numbers, return_counts=True), strict=True)
    }


def _by_type(frames: list[Frame], scored: list[Scored]) -> dict[str, Any]:
    groups, several = defaultdict(list), len({frame.source for frame in frames}) > 1
    for frame, result in zip(frames, scored, strict=True):
        groups[f"{frame.source}: {frame.group}" if several else frame.group].append(result)
    return {name: {"frames": len(groups[name])} | _errors(Scores.of(groups[name])) for name in sorted(groups)}
