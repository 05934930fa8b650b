"""Take a language model that the engine runs through the steps of the compression pipeline."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from taut.formats.matrix import Matrix
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.compression.cache_files import write_cache_file
from taut.lm.compression.checks import (
    check_compressible,
    check_finite,
    check_same_bits,
    check_same_codes,
    check_unquantized,
    checksum_of,
)
from taut.lm.compression.fitting import fit_model
from taut.lm.compression.packaging import carried_bytes, weights_bytes, write_small_files, write_weights
from taut.lm.compression.rewrites import apply_rewrite, plan_after
from taut.lm.compression.sensitivity import probe_losses
from taut.lm.compression.texts import DRAFT, Text, Texts
from taut.lm.documents.reading import read_documents
from taut.lm.generate.engine import Engine
from taut.lm.measure.evaluation import Quality, compare
from taut.lm.measure.speed import measure_speed
from taut.lm.models.source import CACHE_FILES, Source, packed_weights
from taut.recipes.assignment import Assignment, Inventory
from taut.recipes.catalogue import DEFAULT_RECIPE, RECIPES
from taut.recipes.choice import Budget
from taut.recipes.compressor import Compressor, Fitted
from taut.recipes.recipe import TABLES, Recipe
from taut.recipes.rewrites import Rewrite
from taut.recipes.zeros import count_zeros, is_pruned, spread_sample, warn_of_lost_zeros
from taut.report.cards import most_label_bytes
from taut.report.progress import Advance, Progress
from taut.report.reports import Report, public_name
from taut.store.dtypes import BF16
from taut.store.folder import WEIGHTS
from taut.store.tensor_file import TensorFile
from taut.store.workspace import key_of

_LOSSLESS_BF16_SHARE = 0.72  # BF16 weights shrink to about this share of their size.


@dataclass(frozen=True)
class FittedModel(Fitted):
    source: Source  # Any rewrite has been applied to it.
    weights: Weights


class LanguageModelCompressor(Compressor[FittedModel]):
    """A language model with its calibration text. It can make any number of compressed folders."""

    def __init__(
        self,
        source: Source,
        calibration: Path | None,
        device: Device,
        progress: Progress,
        cache_methods: Sequence[str] = (),
    ) -> None:
        documents = read_documents(calibration) if calibration else None
        check_compressible(source)
        self.source, self.device, self.progress = source, device, progress
        self.name, self.public_name = source.name, public_name(source.name, source.folder, is_local=source.is_local)
        self.weight_count, self.source_bytes = source.plan.weight_count(), _source_bytes(source)
        self.default_recipe = RECIPES["lossless" if source.quantized_with else DEFAULT_RECIPE]
        self.texts = Texts(source, calibration, documents)
        self._cache_methods = cache_methods
        self._cache_files: list[Path] = []
        self._known_finite = False

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe is not RECIPES["lossless"]:
            check_unquantized(self.source)

    def check_budget(self, budget: Budget) -> None:
        check_unquantized(self.source)

    def inventory(self, rewrite: Rewrite | None = None) -> Inventory:
        return Inventory.of_plan(plan_after(rewrite, self.source))

    def check_weights(self, packed_bytes: int | None) -> int:
        if packed_bytes is None:
            first = next(iter(self.source.plan.linears().values()))
            shrinks = not self.source.quantized_with and self.source.weights.dense(first).dtype == BF16
            return int(2 * self.source_bytes * (_LOSSLESS_BF16_SHARE if shrinks else 1))
        self.check_finite()
        return max(2 * packed_bytes, 0 if self.texts.held_out.chunks else self.weight_count * DRAFT.bits // 8)

    def check_finite(self) -> None:
        if not self._known_finite:
            check_finite(self.source)
            self._known_finite = True

    def key(self) -> str:
        texts = self.texts.fitting.chunks, self.texts.held_out.chunks, self.texts.openings()
        return key_of(checksum_of(self.source), self.source.config.values, texts, version("taut"), self.device.tier)

    def prepare(self, work: Path) -> None:
        self._cache_files = [work / CACHE_FILES[method] for method in self._cache_methods]
        for method, path in zip(self._cache_methods, self._cache_files, strict=True):
            if not path.exists():
                self.check_finite()
                advance = partial(self.progress, f"Preparing {method}")
                write_cache_file(method, self.source, self.calibration_chunks(work), path, self.device, advance)

    def calibration_chunks(self, work: Path) -> list[list[int]]:
        """Return the calibration text. The model samples it first, if no file was given."""
        self.texts.complete(fitting=True, work=work, device=self.device, progress=self.progress)
        return self.texts.fitting.chunks

    def folder_bytes(self, matrices: Mapping[str, Matrix], *, exact: bool = False) -> int:
        names = self.public_name, self.texts.fitting.origin, *(path.name for path in self._cache_files)
        small_files = carried_bytes(self.source) + sum(path.stat().st_size for path in self._cache_files)
        return weights_bytes(self.source, matrices, whole=exact) + small_files + most_label_bytes(*names)

    def probe_losses(self, work: Path) -> dict[str, float]:
        return probe_losses(self.source, self.calibration_chunks(work), work / "probe", self.device.host, self.progress)

    def fit(self, assignment: Assignment, work: Path, suffix: str = "") -> FittedModel:
        source = self.source
        if assignment.rewrite:
            chunks, advance = self.calibration_chunks(work), partial(self.progress, "Rewriting")
            source = apply_rewrite(assignment.rewrite, source, chunks, self.device, advance)
        if not assignment.is_exact:
            self.texts.complete(fitting=assignment.needs_inputs, work=work, device=self.device, progress=self.progress)
        # A rewrite that is done again may come out otherwise, as when an eigenvector changes its sign.
        folder = work / key_of(assignment, assignment.rewrite and checksum_of(source))
        chunks = self.texts.fitting.chunks if assignment.needs_inputs else []
        advance = partial(self.progress, f"Compressing{suffix}")
        weights = fit_model(source, assignment.methods, chunks, folder, self.device, advance)
        return FittedModel(assignment, weights.packed, folder, source, weights)

    def measure_kl(self, fitted: FittedModel, stage: str) -> float:
        engine = Engine(fitted.source.plan, fitted.weights, self.device)
        return self._quality(engine, partial(self.progress, stage)).kl

    def write(self, fitted: FittedModel, folder: Path) -> dict[str, dict[str, Any]]:
        whole = fitted.assignment.is_exact and not self.source.quantized_with
        write_weights(fitted.source, fitted.matrices, folder / WEIGHTS, whole=whole)
        fitted.weights.checkpoint.release()
        for path in self._cache_files:
            shutil.copyfile(path, folder / path.name)
        return write_small_files(self.source, folder)

    def _quality(self, engine: Engine, advance: Advance) -> Quality:
        original = Engine(self.source.plan, self.source.weights, self.device)
        quality = compare(engine, original, self.texts.held_out.chunks, advance)
        self.source.weights.checkpoint.release()
        return quality

    def _check_zeros(self, fitted: FittedModel) -> None:
        original, rewritten, pruned = self.source.weights, fitted.source.plan.linears(), []
        for linear in self.source.plan.linears().values():
            if linear.role not in TABLES and is_pruned(original.dense(linear)):
                pruned.append(linear)
            original.checkpoint.release()
        counts = (
            count_zeros(original.dense(w), fitted.matrices[w.name], fitted.source.weights.dense(rewritten[w.name]))
            for w in spread_sample(pruned)
        )
        warn_of_lost_zeros(self.name, fitted.assignment.name, counts)
        fitted.weights.checkpoint.release()

    def measure(self, fitted: FittedModel, folder: Path) -> Report:
        assignment = fitted.assignment
        plan, advance, original = fitted.source.plan, partial(self.progress, "Measuring"), self.source
        weights = packed_weights(TensorFile(folder / WEIGHTS))
        advance(0.0)
        if assignment.is_exact:
            (check_same_codes if original.quantized_with else check_same_bits)(original, weights)
        else:
            self._check_zeros(fitted)
        engine = Engine(plan, weights, self.device)
        quality = None if assignment.is_exact else self._quality(engine, lambda share: advance(0.8 * share))
        speed = measure_speed(engine, min(512, plan.context), min(64, plan.context), repetitions=2)
        advance(1.0)
        fitting = self.texts.fitting if assignment.needs_inputs or assignment.rewrite else Text("", [])
        return Report(
            source=self.public_name,
            recipe=f"{original.quantized_with}, repacked" if original.quantized_with else assignment.name,
            weights=self.weight_count,
            source_bytes=self.source_bytes,
            folder_bytes=0,
            bits_per_weight=0.0,
            calibration=fitting.origin,
            calibration_tokens=fitting.tokens,
            held_out=self.texts.held_out.origin if quality else "",
            scored_tokens=quality.scored_tokens if quality else 0,
            kl=quality.kl if quality else 0.0,
            top1_agreement=quality.top1_agreement if quality else 1.0,
            prefill_tokens_per_s=speed.prefill_tokens_per_s or 0.0,
            decode_tokens_per_s=speed.decode_tokens_per_s or 0.0,
            threads=self.device.threads,
            kernels=self.device.tier,
        )


def _source_bytes(source: Source) -> int:
    plan, weights = source.plan, source.weights
    if source.quantized_with:
        return sum(tensor.nbytes for tensor in weights.checkpoint.tensors.values())
    matrices = sum(weights.dense(linear).nbytes for linear in plan.linears().values())
    return matrices + sum(weights.tensor(name, *shape).nbytes for name, shape in plan.plain_tensors())
