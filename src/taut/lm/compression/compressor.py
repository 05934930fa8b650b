"""Take a language model that the engine runs through the steps of the compression pipeline."""

import json
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from taut.errors import ModelError, TautWarning
from taut.fit.method import Method
from taut.fit.rotated import Rotated
from taut.formats.matrix import Matrix
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.compression.cache_files import write_cache_file
from taut.lm.compression.checks import (
    Scan,
    check_compressible,
    check_finite,
    check_same_bits,
    check_same_codes,
    scan,
)
from taut.lm.compression.column_orders import with_gguf_orders
from taut.lm.compression.draft_head import HeadPacker, head_packer
from taut.lm.compression.effort import DEFAULT_EFFORT, EFFORTS, Effort
from taut.lm.compression.fitting import fit_model, fitting_order
from taut.lm.compression.importance import Importances
from taut.lm.compression.kept import check_something_is_left, describe_quantization, kept_outlines
from taut.lm.compression.measuring import module_fields, source_bytes, speedup, token_rates
from taut.lm.compression.memory import fits_in_memory
from taut.lm.compression.packaging import carried_bytes, weights_bytes, write_small_files, write_weights
from taut.lm.compression.rewrites import apply_rewrite, plan_after
from taut.lm.compression.scoring import Scores, compare
from taut.lm.compression.sensitivity import gradient_texts, measure_sensitivity, probe
from taut.lm.compression.texts import Text, Texts
from taut.lm.compression.towers import TowerPacker
from taut.lm.compression.zeros import check_zeros
from taut.lm.documents.reading import read_documents
from taut.lm.models.draft_head import warn_of_unusable_head
from taut.lm.models.former_modules import layer_names, model_class, tower_layer_names, was_module
from taut.lm.models.source import CACHE_FILES, Source, packed_weights
from taut.lm.state.suitability import check_suitable
from taut.recipes.allocator import Allocator
from taut.recipes.assignment import Assignment, Inventory
from taut.recipes.catalogue import DEFAULT_RECIPE, RECIPES
from taut.recipes.choice import Budget
from taut.recipes.compressor import Compressor, Fitted
from taut.recipes.recipe import Recipe, tower_method
from taut.recipes.rewrites import Balance, Rewrite
from taut.report.cards import most_label_bytes
from taut.report.progress import Advance, Progress
from taut.report.reports import Report
from taut.store.dtypes import BF16
from taut.store.folder import DRAFT_HEAD, REPACKED, TOWERS, WEIGHTS
from taut.store.tensor_file import TensorFile
from taut.store.workspace import key_of
from taut.system import machine

_LOSSLESS_BF16_SHARE = 0.72  # BF16 weights shrink to about this share of their size.
_IMPORTANCES = "importances.safetensors"
_SPARE_DISK = 1.1  # A recipe's bits leave out the scales, and the matrices that it widens.
_HEAD_LABEL_BYTES = 300  # The manifest's entries for a draft head, and its line in the card, take less than this.
_MODULE_FIELD_BYTES = 500  # A report's fields from a ModuleReport, and its lines on the towers, take less than this.


@dataclass(frozen=True)
class FittedModel(Fitted):
    source: Source  # Any rewrite has been applied to it.
    weights: Weights
    towers: Path | None  # This is their finished file.
    draft_head: Path | None

    @property
    def other_bytes(self) -> int:
        return sum(path.stat().st_size for path in (self.towers, self.draft_head) if path)


class LanguageModelCompressor(Compressor[FittedModel]):
    """A language model with its calibration text. It can make any number of compressed folders."""

    def __init__(
        self,
        source: Source,
        calibration: Path | None,
        device: Device,
        progress: Progress,
        cache_methods: Sequence[str] = (),
        *,
        text_only: bool = False,
        effort: Effort | None = None,
        draft_head: bool = True,
    ) -> None:
        documents = read_documents(calibration) if calibration else None
        check_compressible(source)
        for method in cache_methods:
            check_suitable(source, method)
        self.source, self.device, self.progress = source, device, progress
        self.name, self.public_name = source.name, source.local_name if source.is_local else source.name
        self._towers = TowerPacker(source, text_only=text_only)
        self._head, self._wants_head = head_packer(source) if draft_head else None, draft_head
        self.weight_count = source.plan.weight_count() + self._towers.weight_count
        self.source_bytes = source_bytes(source) + self._towers.source_bytes
        self.default_recipe = RECIPES["lossless" if source.quantized_with and not source.is_release else DEFAULT_RECIPE]
        self._was_module = was_module(source.config)
        self._kept = kept_outlines(source)
        self._is_large = not fits_in_memory(self.source_bytes)
        self._effort = effort or EFFORTS[DEFAULT_EFFORT]
        self.texts = Texts(source, self._kept, calibration, documents, self._effort)
        self._calibration, self._cache_methods = calibration, cache_methods
        self._cache_files: list[Path] = []

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe is not RECIPES["lossless"]:
            check_something_is_left(self.source, self._kept)
        if self._kept and recipe.rewrite and recipe.rewrite.is_optional:
            problem = (
                f"{recipe.name} does not balance the channels of {self.name}, since some of its matrices are kept."
            )
            warnings.warn(problem, TautWarning, stacklevel=2)
        elif self._kept and recipe.rewrite:
            raise ModelError(
                f"{self.name} is already quantized, with {self.source.quantized_with}, and {recipe.name} would have to "
                "change those matrices and round them again. Choose another recipe, or give it the original."
            )
        elif self._is_large and recipe.rewrite and recipe.rewrite != Balance(0):
            warnings.warn(
                f"{recipe.name} holds the matrices that it changes in memory, and {self.name} may be too large for "
                "that. If memory runs out, choose another recipe.",
                TautWarning,
                stacklevel=2,
            )

    def warn_of_unused_calibration(self) -> None:
        if self._calibration and not self._cache_methods:
            problem = f"Every value of {self.name} is kept, so the calibration text {self._calibration} is not used."
            warnings.warn(problem, TautWarning, stacklevel=2)

    def warn_of_unused_effort(self, assignment: Assignment) -> None:
        uses_text = assignment.needs_inputs or assignment.rewrite or self._cache_methods
        fits_output = self._effort.fits_model_output and any(own.only_rounds for own in assignment.methods.values())
        usual = EFFORTS[DEFAULT_EFFORT]
        has_other_text = self._effort.file_chunks != usual.file_chunks or not self._calibration
        if self._effort != usual and not (uses_text and (fits_output or has_other_text)):
            warnings.warn(f"For {assignment.name}, the effort changes nothing.", TautWarning, stacklevel=2)

    def check_budget(self, budget: Budget) -> None:
        check_something_is_left(self.source, self._kept)
        if self._head and not self._head_within(budget.max_bytes(self.weight_count)):
            warn_of_unusable_head(self.source, "The budget has no room for it.")

    @cached_property
    def _least_text_bytes(self) -> int:
        return Allocator(self.inventory(), self.widths, self.folder_bytes).least_bytes

    def _head_within(self, limit: int | None) -> HeadPacker | None:
        """Return the draft head, unless even the smallest model and towers leave no room for it."""
        if not self._head or limit is None:
            return self._head
        towers = self._towers.most_bytes(tower_method(0)) if self._towers.weight_count else 0
        return self._head if self._least_text_bytes + towers + self._head.most_bytes <= limit else None

    def _head_bytes(self, limit: int | None) -> int:
        return head.most_bytes if (head := self._head_within(limit)) else 0

    def inventory(self, rewrite: Rewrite | None = None) -> Inventory:
        inventory = Inventory.of_plan(plan_after(rewrite, self.source)).without(self._kept)
        if not self._was_module:
            return inventory
        names = {name: layer_names(self.source.config, linear) for name, linear in inventory.linears().items()}
        names |= {name: tower_layer_names(name) for name in self._towers.linears}
        return replace(inventory, towers=[*self._towers.linears.values()], other_names=names)

    def check_weights(self, packed_bytes: int | None) -> int:
        # The matrices are on the disk twice at the end: as they were saved one by one, and in the weights file.
        if packed_bytes is None:
            first = next(iter(self.source.plan.linears().values()))
            shrinks = not self.source.quantized_with and self.source.weights.dense(first).dtype == BF16
            needed = int(2 * self.source_bytes * (_LOSSLESS_BF16_SHARE if shrinks else 1))
        else:
            drafts = self.texts.can_sample and not self.texts.held_out.chunks
            written = int(_SPARE_DISK * packed_bytes) + sum(matrix.nbytes for matrix in self._kept.values())
            written += self._towers.source_bytes // 2 + self._head_bytes(None)
            needed = max(2 * written, self.texts.draft_bytes if drafts else 0)
        if self._is_large:
            warnings.warn(
                f"{self.name} takes {self.source_bytes / 1e6:,.0f} MB, and {machine.available_memory() / 1e6:,.0f} MB "
                "of memory is available, so it is read a few layers at a time. The run needs about "
                f"{needed / 1e6:,.0f} MB of disk beside its output.",
                TautWarning,
                stacklevel=2,
            )
        if packed_bytes is not None:
            self.check_finite()
        return needed

    @cached_property
    def _scan(self) -> Scan:
        return (
            scan(self.source, partial(self.progress, "Checking the weights")) if self._is_large else scan(self.source)
        )

    def check_finite(self) -> None:
        check_finite(self.source, self._scan)
        self._towers.check_finite()

    def key(self) -> str:
        texts = self.texts.fitting.chunks, self.texts.held_out.chunks, self.texts.openings(), self._effort
        checksums = self._scan.checksum, self._towers.checksum(), *([self._head.checksum] if self._head else [])
        return key_of(*checksums, self.source.config.values, texts, version("taut"), self.device.tier)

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

    @cached_property
    def _carried_bytes(self) -> int:
        return carried_bytes(self.source, compact=True)

    def folder_bytes(self, matrices: Mapping[str, Matrix], *, exact: bool = False) -> int:
        quantization = describe_quantization(self.source, self._kept) or ""
        names = self.public_name, self.texts.fitting.origin, quantization, *(path.name for path in self._cache_files)
        small_files = self._carried_bytes + sum(path.stat().st_size for path in self._cache_files)
        small_files += _MODULE_FIELD_BYTES + len(json.dumps(model_class(self.source.config))) if self._was_module else 0
        small_files += _HEAD_LABEL_BYTES if self._head else 0
        # The order decides how many digits the header's offsets have.
        matrices = {name: matrices.get(name) or self._kept[name] for name in fitting_order(self.source.plan)}
        whole = exact and not self.source.quantized_with
        return weights_bytes(self.source, matrices, whole=whole) + small_files + most_label_bytes(*names)

    def other_bytes(self, limit: int) -> int:
        towers = self._towers.most_bytes(self._tower_method(limit)) if self._towers.weight_count else 0
        return towers + self._head_bytes(limit)

    def _tower_method(self, limit: int | None) -> Rotated:
        """Return the towers' method under a budget. The KL divergence on text ignores them, so max_kl gives 8 bits."""
        if limit is None:
            return tower_method(8)
        least = self._least_text_bytes + self._head_bytes(limit)
        return self._towers.method_within(limit, self.source.plan.weight_count(), least)

    def _tower_methods(self, assignment: Assignment) -> Mapping[str, Method]:
        return assignment.towers or dict.fromkeys(self._towers.linears, self._tower_method(assignment.max_bytes))

    def _fit_towers(self, assignment: Assignment, work: Path) -> Path | None:
        if not self._towers.weight_count:
            return None
        methods = self._tower_methods(assignment)
        if not (path := work / f"towers-{key_of(methods)}.safetensors").exists():
            self._towers.write(methods, path, self.device, partial(self.progress, "Packing the towers"))
        return path

    def _pack_head(self, assignment: Assignment, work: Path) -> Path | None:
        """Return the head's file. A lossless folder of an unquantized model has the head among its kept tensors."""
        head = self._head_within(assignment.max_bytes)
        if not head or (assignment.is_exact and not self.source.quantized_with):
            return None
        if not (path := work / f"{'exact-' * assignment.is_exact}{DRAFT_HEAD}").exists():
            advance = partial(self.progress, "Packing the draft head")
            head.write(path, self.device, advance, exact=assignment.is_exact)
        return path

    def probe_losses(self, work: Path) -> dict[str, float]:
        chunks = self.calibration_chunks(work)
        found = probe(self.source, self._kept, chunks, self._effort, work / "probe", self.device.host, self.progress)
        Importances(found.importances.rows).save(work / _IMPORTANCES)
        return found.losses

    def importances(self, work: Path) -> Mapping[str, np.ndarray]:
        self.calibration_chunks(work)
        return self._importances(self.source, work / _IMPORTANCES, of_tokens=False).rows

    def _importances(self, source: Source, path: Path, *, of_tokens: bool) -> Importances:
        """Measure the rows on a few texts, or both rows and tokens on all of them, unless `path` has that already."""
        chunks, advance = self.texts.fitting.chunks, partial(self.progress, "Measuring sensitivity")
        if not path.exists():
            texts = chunks if of_tokens else gradient_texts(chunks, self._effort)
            found = measure_sensitivity(source, None, texts, self.device.host, advance).importances
            (found if of_tokens else Importances(found.rows)).save(path)
        return Importances.load(path).with_vocabulary(source.plan, chunks)

    def _importances_for(self, assignment: Assignment, source: Source, prefix: str, work: Path) -> Importances:
        """Return what the effort calls for. A source that has been rewritten has a `prefix` for its files."""
        methods = assignment.methods.values()
        if self._effort.fits_model_output and any(method.only_rounds for method in methods):
            return self._importances(source, work / f"{prefix}all-{_IMPORTANCES}", of_tokens=True)
        if (self._effort.ranks_rows or assignment.is_budget) and any(method.needs_importance for method in methods):
            return self._importances(source, work / f"{prefix}{_IMPORTANCES}", of_tokens=False)
        return Importances()

    def fit(self, assignment: Assignment, work: Path, suffix: str = "") -> FittedModel:
        source = self.source
        if assignment.rewrite and not self._kept:
            chunks, advance = self.calibration_chunks(work), partial(self.progress, "Rewriting")
            source = apply_rewrite(assignment.rewrite, source, chunks, self.device, advance)
        if not assignment.is_exact:
            self.texts.complete(fitting=assignment.needs_inputs, work=work, device=self.device, progress=self.progress)
        # A rewrite that is done again may come out otherwise, as when an eigenvector changes its sign.
        folder = work / key_of(assignment, assignment.rewrite and scan(source).checksum)
        chunks = self.texts.fitting.chunks if assignment.needs_inputs else []
        importances = self._importances_for(assignment, source, "" if source is self.source else folder.name, work)
        methods = with_gguf_orders(source, self._effort.applied_to(assignment.methods))
        advance, follows = partial(self.progress, f"Compressing{suffix}"), self._effort.fits_model_output
        weights = fit_model(
            source, methods, chunks, folder, self.device, advance, importances, follows_original=follows
        )
        towers, head = self._fit_towers(assignment, work), self._pack_head(assignment, work)
        return FittedModel(assignment, dict(weights.packed), folder, source, weights, towers, head)

    def measure_kl(self, fitted: FittedModel, stage: str) -> float:
        self.progress(stage, 0.0)
        return self._score(replace(fitted.source, weights=fitted.weights), {}, partial(self.progress, stage)).quality.kl

    def write(self, fitted: FittedModel, folder: Path) -> dict[str, dict[str, Any]]:
        whole = fitted.assignment.is_exact and not self.source.quantized_with
        if whole and not self._wants_head:
            problem = "A lossless folder keeps every tensor of the text model, so a multi-token head is not left out."
            warnings.warn(problem, TautWarning, stacklevel=2)
        write_weights(fitted.source, fitted.matrices, folder / WEIGHTS, whole=whole)
        fitted.weights.checkpoint.release()
        for path in self._cache_files:
            shutil.copyfile(path, folder / path.name)
        if fitted.towers:
            shutil.copyfile(fitted.towers, folder / TOWERS)
        if fitted.draft_head:
            shutil.copyfile(fitted.draft_head, folder / DRAFT_HEAD)
        return write_small_files(self.source, folder, compact=fitted.assignment.max_bytes is not None)

    def _score(self, model: Source, passages: Mapping[str, list[int]], advance: Advance) -> Scores:
        return compare(model, self.source, self.texts.held_out.chunks, passages, self.device, advance)

    def measure(self, fitted: FittedModel, folder: Path) -> Report:
        assignment, advance, original = fitted.assignment, partial(self.progress, "Measuring"), self.source
        model = replace(fitted.source, weights=packed_weights(TensorFile(folder / WEIGHTS)))
        advance(0.0)
        if original.quantized_with:
            check_same_codes(original, model.weights, original.weights.packed if assignment.is_exact else self._kept)
        elif assignment.is_exact:
            check_same_bits(original, model.weights)
        if not assignment.is_exact:
            check_zeros(original, fitted.source, fitted.matrices, assignment)
            fitted.weights.release()
        if fitted.towers:
            self._towers.check_same_bits(folder / TOWERS, self._tower_methods(assignment))
        quality, cosine, by_kind = (
            (None, 1.0, {})
            if assignment.is_exact
            else self._score(model, self.texts.passages(), lambda at: advance(0.8 * at))
        )
        speed, former_fields = token_rates(model, self.device), {}
        if self._was_module:
            gain = 0.0 if self._is_large or original.quantized_with else speedup(model, original, self.device)
            former_fields = module_fields(model, self._towers.linears.values(), cosine, gain)
        advance(1.0)
        is_repacked = bool(original.quantized_with) and assignment.is_exact
        fitting = self.texts.fitting if assignment.needs_inputs or fitted.source is not original else Text("", [])
        return Report(
            source=self.public_name,
            recipe=f"{original.quantized_with}{REPACKED}" if is_repacked else assignment.name,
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
            prefill_tokens_per_s=speed[0],
            decode_tokens_per_s=speed[1],
            threads=self.device.threads,
            kernels=self.device.tier,
            source_format=None if is_repacked else describe_quantization(original, self._kept),
            tower_weights=self._towers.weight_count or None,
            tower_bytes=fitted.towers.stat().st_size if fitted.towers else None,
            draft_head_bytes=fitted.draft_head.stat().st_size if fitted.draft_head else None,
            kl_by_kind=by_kind or None,
            effort=None if assignment.is_exact else self._effort.name,
            **former_fields,
        )
