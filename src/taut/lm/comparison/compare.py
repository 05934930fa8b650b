"""Implement `taut compare`: compress in several ways from the same text, then score and time each folder."""

import math
import re
import statistics
import warnings
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from taut.errors import InputError, TautWarning, check_integer
from taut.graph.attention import ProjectHeads
from taut.graph.plan import Experts
from taut.graph.steps import Embed, Project
from taut.kernels.cpu import choose_cpu
from taut.lm.calibration.chunks import CHUNK_TOKENS
from taut.lm.comparison.answers import ANSWER_TOKENS, Questions
from taut.lm.comparison.keeping import folders_for, keep_model
from taut.lm.comparison.page import comparison_page
from taut.lm.comparison.results import Comparison, Point
from taut.lm.compression.activations import run_steps
from taut.lm.compression.compressor import LanguageModelCompressor
from taut.lm.compression.effort import DEFAULT_EFFORT, read_effort
from taut.lm.compression.packaging import carried_bytes
from taut.lm.compression.sensitivity import output_errors
from taut.lm.compression.texts import HELD_OUT_CHUNKS, Text
from taut.lm.documents.reading import name_of
from taut.lm.generate.engine import Engine
from taut.lm.measure.evaluation import log_probabilities, read_chunks, score, scored_count
from taut.lm.measure.speed import measure_speed
from taut.lm.models.source import Source, open_source
from taut.recipes.catalogue import RECIPES
from taut.recipes.choice import Budget, Choice
from taut.recipes.file import find_recipe
from taut.recipes.pipeline import Job, check_job
from taut.report.progress import Progress
from taut.sizes import parse_size
from taut.store.folder import folder_bytes
from taut.store.hub import as_path
from taut.store.staging import check_file_destination, check_free_space, staged_file, staged_folder
from taut.store.workspace import finished_file, key_of, mark_finished, remembered, workspace
from taut.system.process import shell_command

DEFAULT_RECIPES = ("t3", "t4", "t5", "q4", "q8", "lossless", "higgs", "nf4", "sparsegpt-2of4-q4", "low-rank")
ORIGINAL = "original"
_SPEED_ROUNDS = 3
_ERROR_TOKENS = 128
_is_size = re.compile(r"[\d.]+\s*[a-z]{0,3}", re.IGNORECASE).fullmatch


def compare_recipes(
    model: str,
    output: str,
    recipes: list[str] | None,
    *,
    calibration: str | None,
    text: str | None,
    chunks: int | None,
    force: bool,
    threads: int | None,
    progress: Progress,
    effort: str = DEFAULT_EFFORT,
    keep: str | None = None,
    timing: bool = True,
    prompts: list[str] | None = None,
    answer_tokens: int = ANSWER_TOKENS,
) -> Comparison:
    cpu, destination = choose_cpu(threads), as_path("The output", output)
    if chunks is not None and text is None:
        raise InputError("--chunks counts the chunks of --text, which is not given. Give both, or neither.")
    check_integer("--answer-tokens", answer_tokens, 0)
    choices = _read_choices(recipes)
    kept_in = None if keep is None else as_path("--keep", keep)
    if kept_in and kept_in.resolve() == destination.resolve():
        raise InputError(f"{keep} is given both for the page and for --keep. Give two names.")
    kept = folders_for(choices, kept_in, force=force) if kept_in else {}
    file = None if calibration is None else as_path("The calibration file", calibration)
    path = None if text is None else as_path("--text", text)
    check_file_destination(destination, force=force, inputs=(file, path))
    compressor = LanguageModelCompressor(
        open_source(model), file, cpu, progress, text_only=True, effort=read_effort(effort)
    )
    scored = _read_scored(compressor, path, chunks, file) if path else None
    questions = Questions(compressor.source, prompts, answer_tokens)
    compressor.check_finite()
    jobs = {name: check_job(compressor, choice) for name, choice in choices.items()}
    needed = [job.disk_bytes for job in jobs.values()]
    with workspace(destination, compressor.key()) as work, threadpool_limits(cpu.threads):
        expected_bytes = (
            2 * (scored.tokens if scored else HELD_OUT_CHUNKS * CHUNK_TOKENS) * compressor.source.plan.vocabulary
        )
        needed_bytes = (sum(needed) + max(needed)) // 2 + expected_bytes
        check_free_space(destination, needed_bytes, already_in=work)
        if kept_in:  # It is probably on the same disk.
            check_free_space(kept_in, needed_bytes + sum(needed) // 2, already_in=work)
        compressor.calibration_chunks(work)
        trials = _Trials(compressor, scored or compressor.texts.held_out, work)
        base = ["taut", "compress", model, "-o", "DIR", *(["--calibration", calibration] if calibration else [])]
        base += ["--effort", effort] if effort != DEFAULT_EFFORT else []
        points, folders = [trials.original()], [compressor.source.folder]
        for number, (name, choice) in enumerate(choices.items()):
            compressor.progress = partial(_report_share, progress, number, len(choices))
            command = shell_command(*base, "--size" if _is_size(name) else "--recipe", name)
            folders.append(trials.folder(choice, jobs[name]))
            points.append(replace(trials.point(choice, folders[-1]), recipe=name, command=command))
        progress("Comparing", 1.0)
        points = trials.answered(points, folders, questions, progress) if questions.texts else points
        points = trials.timed(points, folders, progress) if timing else points
        for number, target in enumerate(kept.values(), 1):
            keep_model(folders[number], target, force=force)
            points[number] = replace(points[number], folder=str(target))
        found = Comparison(
            compressor.public_name,
            compressor.texts.fitting.origin,
            trials.scored.origin,
            sum(map(scored_count, trials.scored.chunks)),
            cpu.threads,
            cpu.tier,
            points,
            questions.texts,
        )
        with staged_file(destination) as staging:
            staging.write_text(comparison_page(found), encoding="utf-8", errors="replace", newline="\n")
    return found


def _read_scored(compressor: LanguageModelCompressor, path: Path, chunks: int | None, calibration: Path | None) -> Text:
    scored = Text(name_of(path), read_chunks(compressor.source, compressor.source, path, chunks))
    if not calibration:
        return scored
    outer, inner = sorted((path.resolve(), calibration.resolve()), key=lambda given: len(given.parts))
    if path.samefile(calibration) or inner.is_relative_to(outer):
        raise InputError(f"{inner} is given both to calibrate and to score on. Leave out --text, or give other text.")
    if shared := sum(chunk in compressor.texts.fitting.chunks for chunk in scored.chunks):
        warnings.warn(
            f"{shared} of the {len(scored.chunks)} chunks of {path} are also in {calibration}, so the calibrated "
            "recipes will score too well. Give other text.",
            TautWarning,
            stacklevel=2,
        )
    return scored


def _report_share(progress: Progress, done: int, count: int, stage: str, share: float) -> None:
    """Show one progress bar for all recipes, instead of several for each."""
    progress("Comparing", (done + {"Compressing": 0.8 * share, "Measuring": 0.8 + 0.1 * share}.get(stage, 0)) / count)


def _read_choices(lists: list[str] | None) -> dict[str, Choice]:
    names = [name.strip() for item in lists or DEFAULT_RECIPES for name in item.split(",") if name.strip()]
    if not names:
        raise InputError("--recipes is empty. Give names with commas between, like q4,nf4, or leave it out.")
    names = [each for name in names for each in (RECIPES if name.lower() == "all" else [name])]
    return {name: Budget(size=parse_size(name)) if _is_size(name) else find_recipe(name) for name in names}


class _Trials:
    """The compressed models of a comparison and their scores. Whatever is finished is saved in `work`."""

    def __init__(self, compressor: LanguageModelCompressor, scored: Text, work: Path) -> None:
        self._compressor, self._source, self._device, self._work = (
            compressor,
            compressor.source,
            compressor.device,
            work,
        )
        self.scored = scored

    def original(self) -> Point:
        size = self._compressor.source_bytes + carried_bytes(self._source)
        return Point(ORIGINAL, "", size, 8 * size / self._source.plan.weight_count(), 0.0, 0.0, 1.0, [])

    def folder(self, choice: Choice, job: Job) -> Path:
        folder = self._work / f"model-{key_of(choice)}"
        if not folder.exists():
            with staged_folder(folder, force=False, needed_bytes=0) as staging:
                job.write(self._work, staging)
            mark_finished(folder)
        return folder

    def point(self, choice: Choice, folder: Path) -> Point:
        saved = self._work / f"point-{key_of(choice, self.scored)}.json"
        return Point(**remembered(saved, lambda: asdict(self._score(choice, folder))))

    def _score(self, choice: Choice, folder: Path) -> Point:
        model, size = open_source(folder), folder_bytes(folder)
        quality = score(
            Engine(model.plan, model.weights, self._device), self._expected, self.scored.chunks, lambda _: None
        )
        errors = self._layer_errors(model) if isinstance(choice, Budget) or not choice.rewrite else []
        bits = 8 * size / self._source.plan.weight_count()
        return Point("", "", size, bits, quality.kl, quality.kl_standard_error, quality.top1_agreement, errors)

    def _expected(self, chunk: list[int]) -> np.ndarray:
        saved = self._work / f"expected-{key_of(chunk)}.npy"
        if not saved.exists():
            with finished_file(saved) as staging:
                np.save(
                    staging, log_probabilities(Engine(self._source.plan, self._source.weights, self._device), chunk)
                )
        return np.asarray(np.load(saved))

    @cached_property
    def _original_values(self) -> dict[int, np.ndarray]:
        text = self.scored.chunks[0][:_ERROR_TOKENS]
        return run_steps(self._source.plan.steps, self._source.weights, text, {}, self._device)

    def _layer_errors(self, model: Source) -> list[dict[str, float]]:
        """Return each matrix's relative error. It is the median over tokens, since a few are far larger than most."""
        text, values = self.scored.chunks[0][:_ERROR_TOKENS], self._original_values
        layers: list[dict[str, float]] = [{}]
        number = None  # The embeddings come before the first layer, and the head after the last.
        for step in self._source.plan.steps:
            if not isinstance(step, Project | ProjectHeads | Embed | Experts):
                continue
            first = step.router if isinstance(step, Experts) else step.matrices[0]
            if not isinstance(step, Embed) and first.layer != number:
                number = first.layer
                layers.append({})
            errors = output_errors(step, model.weights, text, values, self._device)
            for (name, error), output in zip(errors.items(), step.outputs, strict=True):
                sizes = np.linalg.norm(values[output.buffer].astype(np.float64), axis=1)
                ratio = float(np.median(np.linalg.norm(error.astype(np.float64), axis=1) / np.maximum(sizes, 1e-30)))
                layers[-1][name] = ratio if math.isfinite(ratio) else 1.0
        return layers

    def answered(
        self, points: list[Point], folders: list[Path], questions: Questions, progress: Progress
    ) -> list[Point]:
        found: list[Point] = []
        for point, folder in zip(points, folders, strict=True):
            progress("Answering", len(found) / len(points))
            model = open_source(folder) if found else self._source
            found.append(replace(point, answers=questions.answers(Engine(model.plan, model.weights, self._device))))
        progress("Answering", 1.0)
        return found

    def timed(self, points: list[Point], folders: list[Path], progress: Progress) -> list[Point]:
        """Add the speeds. The models take turns, so that a busy moment does not fall on one alone."""
        speeds: list[list[tuple[float, float]]] = [[] for _ in folders]
        turns = _SPEED_ROUNDS * len(folders)
        for turn in range(turns):
            progress("Timing", turn / turns)
            model = open_source(folders[turn % len(folders)])
            engine, context = Engine(model.plan, model.weights, self._device), model.plan.context
            speed = measure_speed(engine, min(512, context), min(64, context), repetitions=1)
            speeds[turn % len(folders)].append((speed.prefill_samples[0], speed.decode_samples[0]))
        progress("Timing", 1.0)
        medians = ([statistics.median(rates) for rates in zip(*rounds, strict=True)] for rounds in speeds)
        return [
            replace(point, prefill_tokens_per_s=prefill, decode_tokens_per_s=decode)
            for point, (prefill, decode) in zip(points, medians, strict=True)
        ]
