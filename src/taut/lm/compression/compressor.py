"""One model and its calibration text, from which any number of compressed folders can be made."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

from taut.errors import ModelError
from taut.fit.method import Method
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.compression.budget import Allocator, Budget, search_kl
from taut.lm.compression.checks import check_compressible, check_finite, check_same_bits, check_same_codes, checksum_of
from taut.lm.compression.components import fit_components
from taut.lm.compression.fitting import fit_model
from taut.lm.compression.latents import fit_latents
from taut.lm.compression.packaging import complete_folder, most_label_bytes, write_weights
from taut.lm.compression.rewrites import apply_rewrite, plan_after
from taut.lm.compression.sensitivity import probe_losses
from taut.lm.compression.texts import DRAFT, Text, Texts
from taut.lm.documents.reading import read_documents
from taut.lm.generate.engine import Engine
from taut.lm.measure.evaluation import Quality, compare
from taut.lm.measure.speed import measure_speed
from taut.lm.models.source import CACHE_FILES, Source, packed_weights
from taut.lm.state.prepared import write_prepared
from taut.recipes.catalogue import RECIPES
from taut.recipes.recipe import TABLES, Recipe, warn_of_stand_ins
from taut.recipes.zeros import count_zeros, is_pruned, spread_sample, warn_of_lost_zeros
from taut.report.progress import Progress
from taut.report.reports import Report
from taut.store.dtypes import BF16
from taut.store.folder import WEIGHTS
from taut.store.staging import staged_file
from taut.store.tensor_file import TensorFile
from taut.store.workspace import key_of, remembered

Choice = Recipe | Budget

_LEAST_LOSSLESS_SHARE = 11 / 16  # Of the source.


@dataclass(frozen=True)
class _Fit:
    source: Source  # After any rewrite.
    weights: Weights
    folder: Path
    calibrated: bool
    exact: bool


class Compressor:
    def __init__(self, source: Source, calibration: Path | None, device: Device, progress: Progress) -> None:
        documents = read_documents(calibration) if calibration else None
        self.source, self.device, self.progress = source, device, progress
        check_compressible(self.source)
        self._known_finite = False
        self._cache_files: list[Path] = []
        self.texts = Texts(self.source, calibration, documents)
        # A local path is its owner's business, and the card may be published.
        folder = Path(os.path.abspath(self.source.folder))  # noqa: PTH100
        self.source_name = folder.name if self.source.is_local else self.source.name

    def key(self) -> str:
        """Names everything that saved work depends on, other than the recipe."""
        texts = self.texts.fitting.chunks, self.texts.held_out.chunks, self.texts.openings()
        return key_of(checksum_of(self.source), self.source.config.values, texts, version("taut"), self.device.tier)

    def check(self, choice: Choice) -> int:
        """Raises now whatever would stop the work later. Returns roughly the bytes of disk that it needs."""
        plan, original_bytes = self.source.plan, self.source_bytes()
        if method := self.source.quantized_with:
            if choice is not RECIPES["lossless"]:
                raise ModelError(
                    f"{self.source.name} is already quantized, with {method}, and rounding it again would add to its "
                    "error. Give `taut compress` no recipe or budget, to repack it as it is, or give it the original."
                )
            return 2 * original_bytes
        if isinstance(choice, Budget):
            self._allocator.check(choice)
            result = min(choice.limit_bytes(self.source) or plan.weight_count(), original_bytes)
        else:
            plan = plan_after(choice.rewrite, self.source)
            linears, methods = plan.linears(), choice.assign(plan)
            if not choice.rewrite and all(method.is_exact for method in methods.values()):
                shrinks = self.source.weights.dense(next(iter(linears.values()))).dtype == BF16
                return int(2 * original_bytes * (0.72 if shrinks else 1))
            result = int(sum(linears[n].outputs * linears[n].inputs * m.rough_bits for n, m in methods.items()) / 8)
        self.check_finite()
        return max(2 * result, 0 if self.texts.held_out.chunks else plan.weight_count() * DRAFT.bits // 8)

    def check_finite(self) -> None:
        if not self._known_finite:
            check_finite(self.source)
            self._known_finite = True

    def prepare_cache(self, methods: Iterable[str], work: Path) -> None:
        """Calibrates on the original. Every later folder gets these files, and a budget counts them."""
        for method in methods:
            if not (path := work / CACHE_FILES[method]).exists():
                self.check_finite()
                self.texts.complete(fitting=True, work=work, device=self.device, progress=self.progress)
                fit = {"palu": fit_latents, "kvtc": fit_components}[method]
                tensors = fit(
                    self.source,
                    self.texts.fitting.chunks,
                    self.device.host,
                    partial(self.progress, f"Preparing {method}"),
                )
                with staged_file(path) as staging:
                    write_prepared(staging, tensors)
                self.source.weights.checkpoint.release()
            self._cache_files.append(path)
            vars(self).pop("_allocator", None)

    def write(self, choice: Choice, work: Path, folder: Path) -> Report:
        """Fills the empty `folder`. What is finished on the way is kept in `work`, and found there again."""
        (folder / WEIGHTS).touch()  # If this run is killed, the next one clears away a folder that is not empty.
        fit = self._fit_budget(choice, work) if isinstance(choice, Budget) else self._fit_recipe(choice, work)
        write_weights(
            fit.source, fit.weights.packed, folder / WEIGHTS, whole=fit.exact and not self.source.quantized_with
        )
        fit.weights.checkpoint.release()
        for path in self._cache_files:
            shutil.copyfile(path, folder / path.name)
        report = complete_folder(self.source, self._measure(choice.name, fit, folder), folder)
        limit = choice.limit_bytes(self.source) if isinstance(choice, Budget) else None
        if limit is not None and report.folder_bytes > limit:
            raise RuntimeError(f"a folder of {report.folder_bytes} bytes was planned for {limit}")
        shutil.rmtree(fit.folder, ignore_errors=True)
        return report

    def source_bytes(self) -> int:
        plan, weights = self.source.plan, self.source.weights
        if self.source.quantized_with:
            return sum(tensor.nbytes for tensor in weights.checkpoint.tensors.values())
        matrices = sum(weights.dense(linear).nbytes for linear in plan.linears().values())
        return matrices + sum(weights.tensor(name, *shape).nbytes for name, shape in plan.plain_tensors())

    @cached_property
    def _allocator(self) -> Allocator:
        labels = most_label_bytes(
            self.source_name, self.texts.fitting.origin, *(path.name for path in self._cache_files)
        )
        return Allocator(self.source, labels + sum(path.stat().st_size for path in self._cache_files))

    def _fit_recipe(self, recipe: Recipe, work: Path) -> _Fit:
        source = self.source
        plan = plan_after(recipe.rewrite, source)
        methods = recipe.assign(plan)
        warn_of_stand_ins(methods, plan.linears())
        if recipe.rewrite:
            self.texts.complete(fitting=True, work=work, device=self.device, progress=self.progress)
            source = apply_rewrite(
                recipe.rewrite, source, self.texts.fitting.chunks, self.device, partial(self.progress, "Rewriting")
            )
        # A rewrite that is done again may come out otherwise, as when an eigenvector changes its sign.
        key = key_of(recipe, recipe.rewrite and checksum_of(source))
        return self._fit(source, methods, work / key, "Compressing")

    def _fit(self, source: Source, methods: Mapping[str, Method], folder: Path, stage: str) -> _Fit:
        rewritten, needs_inputs = source is not self.source, any(method.needs_inputs for method in methods.values())
        exact = not rewritten and all(method.is_exact for method in methods.values())
        if not exact:
            self.texts.complete(fitting=needs_inputs, work=folder.parent, device=self.device, progress=self.progress)
        chunks = self.texts.fitting.chunks if needs_inputs else []
        weights = fit_model(source, methods, chunks, folder, self.device, partial(self.progress, stage))
        return _Fit(source, weights, folder, needs_inputs or rewritten, exact)

    def _fit_budget(self, budget: Budget, work: Path) -> _Fit:
        if budget.max_kl == 0:
            return self._fit_recipe(RECIPES["lossless"], work)
        limit = budget.limit_bytes(self.source)
        if limit is not None and limit > _LEAST_LOSSLESS_SHARE * self.source_bytes():
            exact = self._fit_recipe(RECIPES["lossless"], work)
            if self._allocator.folder_bytes(exact.weights.packed, whole=True) <= limit:
                return exact
            shutil.rmtree(exact.folder, ignore_errors=True)
        self.texts.complete(fitting=True, work=work, device=self.device, progress=self.progress)
        probe = partial(
            probe_losses, self.source, self.texts.fitting.chunks, work / "probe", self.device.host, self.progress
        )
        frontier = self._allocator.frontier(remembered(work / "losses.json", probe), self.device)
        if limit is not None:
            methods = self._allocator.within_size(frontier, limit)
        elif options := search_kl(frontier, most := budget.max_kl or 0.0, partial(self._try_widths, most, work)):
            methods = self._allocator.methods(options)
        else:
            return self._fit_recipe(RECIPES["lossless"], work)
        return self._fit(self.source, methods, work / key_of(methods), "Compressing")

    def _try_widths(self, most: float, work: Path, attempt: int, options: list[int]) -> float:
        """The KL that they give. Their matrices are kept only if it is within `most`."""
        methods = self._allocator.methods(options)
        folder = work / key_of(methods)

        def measure() -> float:
            weights = self._fit(self.source, methods, folder, f"Compressing, try {attempt}").weights
            engine = Engine(self.source.plan, weights, self.device)
            return self._quality(engine, partial(self.progress, f"Checking, try {attempt}")).kl

        if (kl := remembered(folder.with_suffix(".json"), measure)) > most:
            shutil.rmtree(folder, ignore_errors=True)
        return kl

    def _quality(self, engine: Engine, advance: Callable[[float], None]) -> Quality:
        original = Engine(self.source.plan, self.source.weights, self.device)
        quality = compare(engine, original, self.texts.held_out.chunks, advance)
        self.source.weights.checkpoint.release()
        return quality

    def _check_zeros(self, recipe: str, fit: _Fit) -> None:
        original, fitted, pruned = self.source.weights, fit.source.plan.linears(), []
        for linear in self.source.plan.linears().values():
            if linear.role not in TABLES and is_pruned(original.dense(linear)):
                pruned.append(linear)
            original.checkpoint.release()
        counts = (
            count_zeros(original.dense(w), fit.weights.packed[w.name], fit.source.weights.dense(fitted[w.name]))
            for w in spread_sample(pruned)
        )
        warn_of_lost_zeros(self.source.name, recipe, counts)
        fit.weights.checkpoint.release()

    def _measure(self, name: str, fit: _Fit, folder: Path) -> Report:
        plan, advance, original = fit.source.plan, partial(self.progress, "Measuring"), self.source
        weights = packed_weights(TensorFile(folder / WEIGHTS))
        advance(0.0)
        if fit.exact:
            (check_same_codes if original.quantized_with else check_same_bits)(original, weights)
        else:
            self._check_zeros(name, fit)
        engine = Engine(plan, weights, self.device)
        quality = None if fit.exact else self._quality(engine, lambda share: advance(0.8 * share))
        speed = measure_speed(engine, min(512, plan.context), min(64, plan.context), repetitions=2)
        advance(1.0)
        fitting = self.texts.fitting if fit.calibrated else Text("", [])
        return Report(
            source=self.source_name,
            recipe=f"{original.quantized_with}, repacked" if original.quantized_with else name,
            weights=original.plan.weight_count(),
            source_bytes=self.source_bytes(),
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
