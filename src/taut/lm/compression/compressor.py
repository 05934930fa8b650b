"""One model and its calibration text, from which any number of compressed folders can be made."""

import json
import math
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xxhash

from taut.errors import ModelError
from taut.fit.allocation import Frontier
from taut.fit.method import Method
from taut.fit.statistics import slabs
from taut.kernels.cpu import Cpu
from taut.lm.compression import budget as budgets
from taut.lm.compression.budget import Allocator, Budget
from taut.lm.compression.calibration import read_documents, spread
from taut.lm.compression.fitting import fit_model
from taut.lm.compression.packaging import complete_folder, most_label_bytes, write_weights
from taut.lm.compression.report import Report
from taut.lm.compression.sensitivity import measure_losses
from taut.lm.compression.texts import DRAFT, Progress, Text, Texts
from taut.lm.engine import Engine
from taut.lm.evaluation import Quality, compare
from taut.lm.export import original_tensors
from taut.lm.recipes.catalogue import RECIPES
from taut.lm.recipes.recipe import Recipe
from taut.lm.source import Source, open_source, packed_weights
from taut.lm.speed import measure_speed
from taut.lm.weights import Weights
from taut.store.dtypes import BF16, raw_bytes, same_bits
from taut.store.folder import WEIGHTS
from taut.store.staging import staged_file
from taut.store.tensor_file import Deferred, TensorFile
from taut.store.workspace import key_of

Choice = Recipe | Budget

_PROBE_CHUNKS = 24
_GRADIENT_TEXTS = 8
_GRADIENT_TOKENS = 256  # Every activation of a text is held at once.
_KL_MARGIN = 0.9  # Of the limit, to aim for.
_KL_CLOSE = 0.7  # Of the limit; a model that is above this is not worth making again.
_KL_ATTEMPTS = 4
_LEAST_LOSSLESS_SHARE = 11 / 16  # Of the source.


@dataclass(frozen=True)
class _Fit:
    source: Source  # After any rewrite.
    weights: Weights
    folder: Path
    calibrated: bool
    exact: bool


class Compressor:
    def __init__(self, model: str | os.PathLike[str], calibration: Path | None, cpu: Cpu, progress: Progress) -> None:
        documents = read_documents(calibration) if calibration else None
        self.source, self.cpu, self.progress = open_source(model), cpu, progress
        _check_compressible(self.source)
        self.texts = Texts(self.source, calibration, documents)
        # A local path is its owner's business, and the card may be published.
        folder = Path(os.path.abspath(self.source.folder))  # noqa: PTH100
        self.source_name = folder.name if self.source.is_local else self.source.name

    def key(self) -> str:
        """Names everything that saved work depends on, other than the recipe."""
        texts = self.texts.fitting.chunks, self.texts.held_out.chunks, self.texts.openings()
        return key_of(_checksum(self.source), self.source.config.values, texts, version("taut"), self.cpu.tier)

    def check(self, choice: Choice) -> int:
        """Raises now whatever would stop the work later. Returns roughly the bytes of disk that it needs."""
        plan, original_bytes = self.source.plan, self.source_bytes()
        if isinstance(choice, Budget):
            self._allocator.check(choice)
            result = min(choice.limit_bytes(self.source) or plan.weight_count(), original_bytes)
        else:
            plan = choice.rewrite.plan(self.source) if choice.rewrite else plan
            linears, methods = plan.linears(), choice.assign(plan)
            if not choice.rewrite and all(method.is_exact for method in methods.values()):
                shrinks = self.source.weights.dense(next(iter(linears.values()))).dtype == BF16
                return int(2 * original_bytes * (0.72 if shrinks else 1))
            result = int(sum(linears[n].outputs * linears[n].inputs * m.rough_bits for n, m in methods.items()) / 8)
        self.check_finite()
        return max(2 * result, 0 if self.texts.held_out.chunks else plan.weight_count() * DRAFT.bits // 8)

    def check_finite(self) -> None:
        if self._not_finite:
            raise ModelError(
                f"The tensor {self._not_finite} of {self.source.name} holds NaN or infinity, and only finite weights "
                "can be rounded or scored. Use an undamaged checkpoint."
            )

    def write(self, choice: Choice, work: Path, folder: Path) -> Report:
        """Fills the empty `folder`. What is finished on the way is kept in `work`, and found there again."""
        (folder / WEIGHTS).touch()  # If this run is killed, the next one clears away a folder that is not empty.
        fit = self._fit_budget(choice, work) if isinstance(choice, Budget) else self._fit_recipe(choice, work)
        write_weights(fit.source, fit.weights.packed, folder / WEIGHTS, whole=fit.exact)
        fit.weights.checkpoint.release()
        report = complete_folder(self.source, self._measure(choice.name, fit, folder), folder)
        limit = choice.limit_bytes(self.source) if isinstance(choice, Budget) else None
        if limit is not None and report.folder_bytes > limit:
            raise RuntimeError(f"a folder of {report.folder_bytes} bytes was planned for {limit}")
        shutil.rmtree(fit.folder, ignore_errors=True)
        return report

    def source_bytes(self) -> int:
        plan, weights = self.source.plan, self.source.weights
        matrices = sum(weights.dense(linear).nbytes for linear in plan.linears().values())
        return matrices + sum(weights.tensor(name, size).nbytes for name, size in plan.vectors())

    @cached_property
    def _allocator(self) -> Allocator:
        return Allocator(self.source, most_label_bytes(self.source_name, self.texts.fitting.origin))

    @cached_property
    def _not_finite(self) -> str | None:
        source = self.source
        tensors = {f"{name}.weight": source.weights.dense(linear) for name, linear in source.plan.linears().items()}
        tensors |= {name: source.weights.tensor(name, size)[None] for name, size in source.plan.vectors()}
        for name, tensor in tensors.items():
            if not all(np.isfinite(slab).all() for _, slab in slabs(tensor)):
                return name
            source.weights.checkpoint.release()
        return None

    def _fit_recipe(self, recipe: Recipe, work: Path) -> _Fit:
        source = self.source
        if recipe.rewrite:
            self.texts.complete(fitting=True, work=work, cpu=self.cpu, progress=self.progress)
            source = recipe.rewrite.apply(
                source, self.texts.fitting.chunks, self.cpu, partial(self.progress, "Rewriting")
            )
        # A rewrite that is done again may come out otherwise, as when an eigenvector changes its sign.
        key = key_of(recipe, recipe.rewrite and _checksum(source))
        return self._fit(source, recipe.assign(source.plan), work / key, "Compressing")

    def _fit(self, source: Source, methods: Mapping[str, Method], folder: Path, stage: str) -> _Fit:
        rewritten, needs_inputs = source is not self.source, any(method.needs_inputs for method in methods.values())
        exact = not rewritten and all(method.is_exact for method in methods.values())
        if not exact:
            self.texts.complete(fitting=needs_inputs, work=folder.parent, cpu=self.cpu, progress=self.progress)
        chunks = self.texts.fitting.chunks if needs_inputs else []
        weights = fit_model(source, methods, chunks, folder, self.cpu, partial(self.progress, stage))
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
        frontier = self._allocator.frontier(self._losses(work), self.cpu)
        if limit is not None:
            methods = self._allocator.within_size(frontier, limit)
            return self._fit(self.source, methods, work / key_of(methods), "Compressing")

        return self._fit_within_kl(frontier, budget.max_kl or 0.0, work)

    def _fit_within_kl(self, frontier: Frontier, most: float, work: Path) -> _Fit:
        """The predicted KL is only near the real one, so each try corrects the aim of the next."""
        aim, passed, too_fine, too_coarse = most, None, 0.0, math.inf
        for attempt in range(1, _KL_ATTEMPTS + 1):
            options = frontier.within_loss(aim if passed or attempt < _KL_ATTEMPTS else 0)
            predicted, methods = frontier.loss_of(options), self._allocator.methods(options)
            if attempt > 1 and not too_fine < predicted < too_coarse:
                break  # Nothing lies between what passed and what failed.
            again = f", try {attempt}" if attempt > 1 else ""
            fit = self._fit(self.source, methods, work / key_of(methods), f"Compressing{again}")
            engine = Engine(self.source.plan, fit.weights, self.cpu)
            kl = self._quality(engine, partial(self.progress, f"Checking{again}")).kl
            if dropped := fit if kl > most else passed:
                shutil.rmtree(dropped.folder, ignore_errors=True)
            if kl > most:
                too_coarse = predicted
            else:
                passed, too_fine = fit, predicted
                if kl > _KL_CLOSE * most:
                    break
            aim = predicted * _KL_MARGIN * most / max(kl, 0.01 * most)
            if not too_fine < aim < too_coarse:
                aim = math.sqrt(too_fine * too_coarse)
        return passed or self._fit_recipe(RECIPES["lossless"], work)

    def _losses(self, work: Path) -> dict[str, float]:
        self.texts.complete(fitting=True, work=work, cpu=self.cpu, progress=self.progress)
        saved, chunks = work / "losses.json", self.texts.fitting.chunks
        if not saved.exists():
            # The probe's error is measured on other text than it was fitted to, as the final error will be.
            methods, fitted = (
                dict.fromkeys(self.source.plan.linears(), budgets.PROBE),
                spread(chunks[::2], _PROBE_CHUNKS),
            )
            probe = fit_model(self.source, methods, fitted, work / "probe", self.cpu, partial(self.progress, "Probing"))
            texts = [chunk[:_GRADIENT_TOKENS] for chunk in spread(chunks[1::2] or chunks, _GRADIENT_TEXTS)]
            losses = measure_losses(
                self.source, probe, texts, self.cpu, partial(self.progress, "Measuring sensitivity")
            )
            if not math.isfinite(sum(losses.values())):
                raise ModelError(f"{self.source.name} gives values that are not finite. Check its weights.")
            with staged_file(saved) as staging:
                staging.write_text(json.dumps(losses))
            shutil.rmtree(work / "probe", ignore_errors=True)
        return dict(json.loads(saved.read_text()))

    def _quality(self, engine: Engine, advance: Callable[[float], None]) -> Quality:
        original = Engine(self.source.plan, self.source.weights, self.cpu)
        quality = compare(engine, original, self.texts.held_out.chunks, advance)
        self.source.weights.checkpoint.release()
        return quality

    def _measure(self, name: str, fit: _Fit, folder: Path) -> Report:
        plan, advance, original = fit.source.plan, partial(self.progress, "Measuring"), self.source
        weights = packed_weights(TensorFile(folder / WEIGHTS))
        advance(0.0)
        if fit.exact:
            _check_same_bits(original, weights)
        engine = Engine(plan, weights, self.cpu)
        quality = None if fit.exact else self._quality(engine, lambda share: advance(0.8 * share))
        speed = measure_speed(engine, min(512, plan.context), min(64, plan.context), repetitions=2)
        advance(1.0)
        fitting = self.texts.fitting if fit.calibrated else Text("", [])
        return Report(
            source=self.source_name,
            recipe=name,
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
            threads=self.cpu.threads,
            kernels=self.cpu.tier,
        )


def _checksum(source: Source) -> str:
    checksum = xxhash.xxh3_64()
    for name, tensor in source.weights.checkpoint.tensors.items():
        checksum.update(ascii((name, tensor.dtype, tensor.shape)).encode())
        checksum.update(raw_bytes(tensor).data)
        source.weights.checkpoint.release()
    return checksum.hexdigest()


def _check_compressible(source: Source) -> None:
    if source.manifest:
        raise ModelError(
            f"{source.name} is already compressed, in taut's format, and rounding it again would add to its error. "
            f"Compress the original, {source.manifest.about.get('source')}."
        )
    if source.plan.context < 4:
        raise ModelError(f"{source.name} has a context of {source.plan.context} tokens; calibration needs at least 4.")


def _check_same_bits(original: Source, weights: Weights) -> None:
    """An exact recipe is not scored on text: every tensor of the written file is compared instead."""
    found = original_tensors(original.plan, weights)
    for name, tensor in original.weights.checkpoint.tensors.items():
        if not same_bits(kept.make() if isinstance(kept := found[name], Deferred) else kept, tensor):
            raise ModelError(
                f"{name} did not read back as it was written. Check the disk and the memory, and try again."
            )
        original.weights.checkpoint.release()
        weights.checkpoint.release()
