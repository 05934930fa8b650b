"""Take a transformers model that the engine does not run through the steps of the compression pipeline."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from taut.errors import InputError, ModelError, TautWarning
from taut.formats.matrix import Matrix
from taut.kernels.device import Device
from taut.lm.models.adapters.locating import locate_with_adapter
from taut.nn.adapters import open_original, quantization_of
from taut.nn.comparison import main_output, mean_cosine, mean_kl, speedup
from taut.nn.files import folder_version, most_folder_bytes, write_module
from taut.nn.fitting import DEFAULT_RECIPE, ModuleFitter, check_recipe
from taut.nn.kernel import torch_cpu
from taut.nn.layers import can_pack
from taut.nn.pretrained import explaining, load_pretrained, named_class, quietly, read_config, using_threads
from taut.nn.samples import Sample, random_samples, read_samples
from taut.nn.sensitivity import GRADIENT_SAMPLES, predicts_distribution, probe_losses
from taut.nn.stacks import stacked_experts, unstack, warn_of_other_experts
from taut.nn.targets import by_layer, inventory_of
from taut.nn.tensors import checksum_of
from taut.nn.widths import MODULE_WIDTHS
from taut.recipes.assignment import Assignment, Inventory
from taut.recipes.catalogue import RECIPES
from taut.recipes.choice import Budget, Choice
from taut.recipes.compressor import Compressor, Fitted
from taut.recipes.recipe import Recipe
from taut.recipes.rewrites import Rewrite
from taut.report.cards import most_label_bytes
from taut.report.progress import Progress
from taut.report.reports import ModuleReport, public_name
from taut.store.carrying import carry_files
from taut.store.folder import Manifest, describe_files, is_taut_folder, named_templates, write_manifest
from taut.store.hf_config import CONFIG, QUANTIZATION_KEY
from taut.store.module_folder import CARRIED_PATTERNS, carried_files
from taut.store.text import read_object
from taut.store.workspace import key_of
from taut.system.files import remove_folder

_RANDOM_SAMPLES = 4
_HELD_OUT_EVERY = 5  # One in this many calibration inputs is held out.
_HELD_OUT_DATA = "others"  # The report calls held-out calibration inputs this.


def check_before_loading(folder: Path, choice: Choice | None) -> None:
    """Raise the errors that the recipe and the config are enough to find."""
    if isinstance(choice, Recipe):
        check_recipe(choice)
    with quietly():
        _original_config(folder)


def packable_names(folder: Path) -> list[str]:
    """List the layers that could be packed, without loading any weights. The list is empty for an unknown class."""
    with quietly(), torch.device("meta"), contextlib.suppress(ModelError), explaining("", ""):
        config = read_config(folder)
        if kind := named_class(config):
            return [name for name, layer in kind(config).named_modules() if can_pack(layer)]
    return []


@contextlib.contextmanager
def open_compressor(
    model: str | os.PathLike[str], calibration: Path | None, device: Device, progress: Progress
) -> Iterator["PretrainedCompressor"]:
    """Load the model, and set up torch for as long as the compressor is in use."""
    with using_threads(device.threads), quietly(), torch.no_grad():
        yield PretrainedCompressor(model, calibration, device, progress)


class PretrainedCompressor(Compressor[Fitted]):
    """A transformers model with its calibration data. It makes one folder, because `measure` may free the model."""

    widths = MODULE_WIDTHS

    def __init__(
        self, model: str | os.PathLike[str], calibration: Path | None, device: Device, progress: Progress
    ) -> None:
        self.name, self.device, self.default_recipe = os.fspath(model), device, RECIPES[DEFAULT_RECIPE]
        self._progress, self._calibration_name = progress, calibration.name if calibration else ""
        with _without_repeated_warnings():  # The caller has located the model once, without its tokenizer's files.
            self._located = located = locate_with_adapter(model, CARRIED_PATTERNS, _original_config)
        self._public_name = public_name(self.name, located.folder, is_local=located.is_local(model))
        self._model, extra, self._config_changes = open_original(located, _original_config(located.base))
        self._kind = type(self._model).__name__
        if extra:
            problem = f"{self._kind} does not use {len(extra)} of the stored tensors, such as {extra[0]}."
            warnings.warn(
                f"{problem} They are left out; keep the original if you need them.", TautWarning, stacklevel=2
            )
        self.weight_count = self._model.num_parameters()
        self.source_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        self._fitting, held_out, self._held_out_kind = _samples(self._model, located.folder, calibration)
        self._held_out = [{name: v.float() if v.is_floating_point() else v for name, v in s.items()} for s in held_out]
        for experts in stacked_experts(self._model).values():
            unstack(experts)
        warn_of_other_experts(self._model)
        self._fitter = ModuleFitter(self._model, device if device.is_gpu else None)

    def check_recipe(self, recipe: Recipe) -> None:
        check_recipe(recipe)

    def check_budget(self, budget: Budget) -> None:
        if budget.max_kl is not None and not predicts_distribution(self._model):
            raise InputError(
                f"max_kl limits the KL divergence between predicted classes or tokens, and {self.name} is a "
                f"{self._kind} whose output is not such a distribution. Give a size, bits or a recipe instead."
            )
        if budget.max_kl is not None and self._held_out_kind != _HELD_OUT_DATA:
            raise InputError(
                f"max_kl is checked on held-out inputs, so {self.name} needs at least {_HELD_OUT_EVERY} calibration "
                f"inputs, and it has {len(self._fitting)}. Give more, or give a size, bits or a recipe instead."
            )
        if not self._fitting and not self._held_out:
            raise InputError(
                f"A budget measures each layer's effect on the output, and taut has no inputs for {self.name}. "
                "Give calibration data, or a recipe instead."
            )

    def inventory(self, rewrite: Rewrite | None = None) -> Inventory:
        """List the matrices. A rewrite that has passed `check_recipe` is optional, and is skipped."""
        return inventory_of(self._fitter.targets)

    def check_weights(self, packed_bytes: int | None) -> int:
        """Estimate the disk space. ModuleFitter has checked the weights already."""
        if packed_bytes is None:
            return 2 * self.source_bytes
        packable_bytes = sum(target.layers[0].get_parameter("weight").nbytes for target in self._fitter.targets)
        return 2 * packed_bytes + self.source_bytes - packable_bytes

    def key(self) -> str:
        tensors = [checksum_of(each) for each in (self._model.state_dict(), *self._fitting, *self._held_out)]
        releases = [version(package) for package in ("taut", "torch", "transformers")]
        config = read_object(self._located.folder / CONFIG)
        return key_of(tensors, self._held_out_kind, config, releases, self.device.tier)

    def folder_bytes(self, matrices: Mapping[str, Matrix], *, exact: bool = False) -> int:
        files = most_folder_bytes(self._model, by_layer(self._fitter.targets, matrices), self._write_small_files)
        return files + most_label_bytes(self._public_name, self._calibration_name, self._kind)

    def probe_losses(self, work: Path) -> dict[str, float]:
        # The first random inputs are the held-out ones.
        samples = self._fitting or random_samples(self._model, _RANDOM_SAMPLES + GRADIENT_SAMPLES)[_RANDOM_SAMPLES:]
        folder, calibrated = work / "probe", bool(self._fitting)
        losses = probe_losses(self._fitter, samples, calibrated=calibrated, folder=folder, progress=self._progress)
        shutil.rmtree(folder, ignore_errors=True)
        return losses

    def fit(self, assignment: Assignment, work: Path, suffix: str = "") -> Fitted:
        folder, advance = work / key_of(assignment), partial(self._progress, f"Packing for PyTorch{suffix}")
        return Fitted(assignment, self._fitter.fit(assignment.methods, self._fitting, folder, advance), folder)

    def measure_kl(self, fitted: Fitted, stage: str) -> float:
        """Measure a written folder, since transformers loads one in fp32 whatever type the original has."""
        folder = fitted.folder / "trial"
        folder.mkdir()
        self.write(fitted, folder)
        kl = mean_kl(_load_again(folder), self._reference, self._held_out, partial(self._progress, stage))
        remove_folder(folder)
        return kl

    def write(self, fitted: Fitted, folder: Path) -> dict[str, dict[str, Any]]:
        carried = self._write_small_files(folder)
        checksummed = write_module(self._model, by_layer(self._fitter.targets, fitted.matrices), folder)
        editable = [file for file in carried if file not in checksummed and "/" not in file] + named_templates(folder)
        files = describe_files(folder, checksummed, editable)
        # The folder must load before it can be measured.
        write_manifest(folder, Manifest(files, {}, folder_version(self._model)))
        return files

    def _write_small_files(self, folder: Path) -> list[str]:
        source = self._located.folder
        carried = carry_files(source, folder, carried_files(source))
        config = read_object(folder / CONFIG)
        if (changed := config | self._config_changes | {"architectures": [self._kind]}) != config:
            (folder / CONFIG).write_text(json.dumps(changed, indent=2), encoding="utf-8", newline="\n")
        return carried

    @property
    def _is_float32(self) -> bool:
        return all(parameter.dtype == torch.float32 for parameter in self._model.parameters())

    @cached_property
    def _reference(self) -> Any:
        """Return the original in fp32."""
        if self._is_float32:
            return self._model
        with _without_repeated_warnings():
            return open_original(self._located, _original_config(self._located.base), dtype=torch.float32)[0]

    def measure(self, fitted: Fitted, folder: Path) -> ModuleReport:
        self._fitter.warn_of_lost_zeros(fitted.assignment.name, fitted.matrices)
        cosine, speed, kl = 0.0, 0.0, None
        if self._held_out:
            if not self._is_float32:
                self._model.to("meta")  # Frees the weights before their fp32 copy is loaded.
            packed, original, advance = _load_again(folder), self._reference, partial(self._progress, "Measuring")
            cosine = mean_cosine(packed, original, self._held_out, advance)
            if fitted.assignment.max_kl is not None:
                kl = mean_kl(packed, original, self._held_out)
            speed = speedup(packed, original, self._held_out[0])
            advance(1.0)
        return ModuleReport(
            source=self._public_name,
            recipe=fitted.assignment.name,
            model_class=self._kind,
            weights=self.weight_count,
            packed_weights=sum(target.size for target in self._fitter.targets),
            source_bytes=self.source_bytes,
            folder_bytes=0,
            bits_per_weight=0.0,
            calibration=f"{len(self._fitting)} inputs from {self._calibration_name}" if self._fitting else "",
            held_out=f"{len(self._held_out)} {self._held_out_kind}" if self._held_out else "",
            cosine=cosine,
            speedup=speed,
            threads=torch.get_num_threads(),
            kernels=torch_cpu().tier,
            kl=kl,
        )


def _without_repeated_warnings() -> contextlib.AbstractContextManager[object]:
    """Silence taut's warnings while a model is opened again, since the first time gave them."""
    return warnings.catch_warnings(action="ignore", category=TautWarning)


def _load_again(folder: Path) -> Any:
    with _without_repeated_warnings():
        return load_pretrained(folder)


def _original_config(folder: Path) -> Any:
    """Return the config, unless the model is compressed already."""
    config = None if is_taut_folder(folder) else read_config(folder)
    if config is None or getattr(config, QUANTIZATION_KEY, None) or quantization_of(folder):
        raise ModelError(
            f"{folder} is already compressed, and rounding it again would add to its error. Compress the original."
        )
    return config


def _samples(model: Any, source: Path, calibration: Path | None) -> tuple[list[Sample], list[Sample], str]:
    """Return the inputs to fit on, the held-out inputs, and what to call those.

    A fifth of the data is held out. If there is too little, random inputs are used for scoring.
    """
    fitting: list[Sample] = []
    if calibration:
        with explaining(
            f"{type(model).__name__} cannot read {calibration}", "Give its inputs to taut.nn.compress in Python."
        ):
            fitting = read_samples(model, source, calibration)
        if spare := len(fitting) // _HELD_OUT_EVERY:
            return fitting[:-spare], fitting[-spare:], _HELD_OUT_DATA
    try:
        with explaining(
            f"taut cannot make up inputs for {type(model).__name__}", "Its agreement and speed were not measured."
        ):
            samples = random_samples(model, _RANDOM_SAMPLES)
            main_output(model, samples[0])
    except ModelError as problem:
        warnings.warn(str(problem), TautWarning, stacklevel=2)
        return fitting, [], ""
    return fitting, samples, "random inputs"
