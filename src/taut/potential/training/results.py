"""Writing a trained model, and scoring it from the written folder on the frames that were held out."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from taut.kernels.device import Device
from taut.potential.evaluator import Evaluator
from taut.potential.model import Model
from taut.potential.report import REPORT_PAGE, trained_card
from taut.potential.scoring import Scored, Scores, error_sizes, score_frame
from taut.potential.source import open_potential, write_potential
from taut.potential.table import tabulate
from taut.potential.training.dataset import Dataset
from taut.potential.training.frames import Frame
from taut.potential.training.page import report_page
from taut.potential.training.trainer import Trainer
from taut.store.folder import CARD
from taut.store.staging import staged_folder


def write_results(
    output: Path, model: Model, data: Dataset, trainer: Trainer, origin: list[str], device: Device, *, force: bool
) -> dict[str, Any]:
    table, position, frames = tabulate(model), trainer.position, data.validation
    with staged_folder(output, force=force, needed_bytes=8 * model.parameters + 1_000_000) as folder:
        write_potential(folder, model, table, {})
        written = open_potential(folder)
        evaluator = Evaluator(written.model, written.table, device, skin=0, warns=False)
        scored = [_score(evaluator, frame) for frame in frames]
        scores = Scores.of(scored)
        summary = {
            "origin": origin,
            "findings": [str(finding) for finding in trainer.findings],
            "training_frames": len(data.evidence),
            "guessed_frames": len(data.training) - len(data.evidence),
            "held_out_frames": len(data.frames) - len(data.training),
            "steps": position.step,
            "best_step": position.best_step,
            "seconds": position.seconds,
            "atoms_per_s": position.atoms / max(position.seconds, 1e-9),
            "errors": _errors(scores),
            "by_element": _by_element(scored),
            "by_type": _by_type(frames, scored),
            "curve": position.curve,
        }
        (folder / REPORT_PAGE).write_text(report_page(written, summary, scores), encoding="utf-8")
        (folder / CARD).write_text(trained_card(written, summary), encoding="utf-8")
        write_potential(folder, model, table, {"training": summary})
    return summary


def _score(evaluator: Evaluator, frame: Frame) -> Scored:
    """Only what training took from a stress is scored."""
    labels = dataclasses.replace(frame.labels, stress=None) if frame.stress_use == "none" else frame.labels
    scored = score_frame(evaluator, frame.atoms, labels, frame.state)
    if frame.stress_use == "shear" and "stress" in scored.pairs:
        for stress in scored.pairs["stress"]:
            stress[:, :3] -= stress[:, :3].mean()
    return scored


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
