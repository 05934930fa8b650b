"""`taut compress` for a transformers model that the engine does not run: pack its layers, store it, measure it."""

import json
import os
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from taut.errors import ModelError, TautWarning
from taut.kernels.device import Device
from taut.lm.compression.packaging import label_folder
from taut.lm.models.adapters.locating import locate_with_adapter
from taut.nn.files import write_module
from taut.nn.kernel import torch_cpu
from taut.nn.layers import Packed
from taut.nn.pretrained import explaining, load_pretrained, open_original, quietly, read_config
from taut.nn.samples import Sample, random_samples, read_samples
from taut.nn.swapping import check_recipe, pack_module
from taut.recipes.recipe import Recipe
from taut.report.progress import Progress
from taut.report.reports import ModuleReport, module_card
from taut.store.carrying import carry_files
from taut.store.folder import FORMAT_VERSION, Manifest, describe_files, is_taut_folder, named_templates, write_manifest
from taut.store.hf_config import CONFIG, QUANTIZATION_KEY
from taut.store.module_folder import CARRIED_PATTERNS, carried_files
from taut.store.staging import staged_folder
from taut.store.text import read_object

_RANDOM_SAMPLES = 4
_SPEED_ROUNDS = 5
_LEAST_WIDTH = 8  # The cosine of fewer numbers says little.


def compress_module(
    model: str | os.PathLike[str],
    output: Path,
    recipe: Recipe,
    calibration: Path | None,
    force: bool,
    device: Device,
    progress: Progress,
) -> ModuleReport:
    check_recipe(recipe)
    threads_before = torch.get_num_threads()
    try:
        torch.set_num_threads(device.threads)
        with quietly(), torch.no_grad():
            return _compress(model, output, recipe, calibration, force, device, progress)
    finally:
        torch.set_num_threads(threads_before)


def _vet(folder: Path) -> Any:
    if is_taut_folder(folder) or getattr(config := read_config(folder), QUANTIZATION_KEY, None):
        raise ModelError(
            f"{folder} is already compressed, and rounding it again would add to its error. Compress the original."
        )
    return config


def _compress(
    name: str | os.PathLike[str],
    output: Path,
    recipe: Recipe,
    calibration: Path | None,
    force: bool,
    device: Device,
    progress: Progress,
) -> ModuleReport:
    located = locate_with_adapter(name, CARRIED_PATTERNS, _vet)
    model, extra, changes = open_original(located, _vet(located.base))
    source = located.folder
    if extra:
        problem = f"{type(model).__name__} does not use {len(extra)} of the stored tensors, such as {extra[0]}."
        warnings.warn(f"{problem} They are left out; keep the original if you need them.", TautWarning, stacklevel=2)
    weights, source_bytes = model.num_parameters(), sum(parameter.nbytes for parameter in model.parameters())
    fitting, held_out, held_out_kind = _samples(model, source, calibration)
    with staged_folder(output, force=force, needed_bytes=source_bytes // 2) as folder:
        carried = carry_files(source, folder, carried_files(source))
        config = read_object(folder / CONFIG)
        if (changed := config | changes | {"architectures": [type(model).__name__]}) != config:
            (folder / CONFIG).write_text(json.dumps(changed, indent=2))
        pack_module(
            model, recipe, fitting or None, partial(progress, "Packing for PyTorch"), device if device.is_gpu else None
        )
        kernels = {layer.kernel for layer in model.modules() if isinstance(layer, Packed)}
        packed_weights, kind = sum(kernel.outputs * kernel.inputs for kernel in kernels), type(model).__name__
        sealed = write_module(model, folder)
        editable = [file for file in carried if file not in sealed and "/" not in file] + named_templates(folder)
        files = describe_files(folder, sealed, editable)
        write_manifest(folder, Manifest(files, {}, FORMAT_VERSION))
        del model, kernels
        cosine = speedup = 0.0
        if held_out:
            with warnings.catch_warnings(action="ignore", category=TautWarning):  # They were given the first time.
                pair = load_pretrained(folder), open_original(located, _vet(located.base), dtype=torch.float32)[0]
            cosine, speedup = _measure(*pair, held_out, partial(progress, "Measuring"))
        report = ModuleReport(
            source=Path(os.path.abspath(source)).name if located.is_local(name) else os.fspath(name),  # noqa: PTH100
            recipe=recipe.name,
            model_class=kind,
            weights=weights,
            packed_weights=packed_weights,
            source_bytes=source_bytes,
            folder_bytes=0,
            bits_per_weight=0.0,
            calibration=f"{len(fitting)} inputs from {calibration.name}" if calibration else "",
            held_out=f"{len(held_out)} {held_out_kind}" if held_out else "",
            cosine=cosine,
            speedup=speedup,
            threads=torch.get_num_threads(),
            kernels=torch_cpu().tier,
        )
        return label_folder(folder, files, report, module_card)


def _samples(model: Any, source: Path, calibration: Path | None) -> tuple[list[Sample], list[Sample], str]:
    """To fit on, and to score on with their kind: a fifth of the data, or random inputs if there is too little."""
    fitting: list[Sample] = []
    if calibration:
        with explaining(
            f"{type(model).__name__} cannot read {calibration}", "Give its inputs to taut.nn.compress in Python."
        ):
            fitting = read_samples(model, source, calibration)
        if spare := len(fitting) // 5:
            return fitting[:-spare], fitting[-spare:], "others"
    try:
        with explaining(
            f"taut cannot make up inputs for {type(model).__name__}", "Its agreement and speed were not measured."
        ):
            main_output(model, (samples := random_samples(model, _RANDOM_SAMPLES))[0])
    except ModelError as problem:
        warnings.warn(str(problem), TautWarning, stacklevel=2)
        return fitting, [], ""
    return fitting, samples, "random inputs"


def main_output(model: Any, sample: Sample) -> torch.Tensor:
    """The logits or the last hidden states, with a row for each position."""
    first: torch.Tensor = model(**sample)[0]
    if first.numel() < _LEAST_WIDTH:
        first = model(**sample, output_hidden_states=True).hidden_states[-1]
    return (first.flatten(1) if first.ndim > 3 or first.shape[-1] < _LEAST_WIDTH else first.flatten(0, -2)).double()


def _measure(
    packed: Any, original: Any, samples: list[Sample], advance: Callable[[float], None]
) -> tuple[float, float]:
    samples = [{name: v.float() if v.is_floating_point() else v for name, v in sample.items()} for sample in samples]
    cosines = []
    for number, sample in enumerate(samples):
        advance(number / (len(samples) + 1))
        cosines.append(torch.cosine_similarity(main_output(packed, sample), main_output(original, sample)))

    def seconds(model: Any) -> float:
        start = time.perf_counter()
        model(**samples[0])
        return time.perf_counter() - start

    speedup = statistics.median(seconds(original) / seconds(packed) for _ in range(_SPEED_ROUNDS))
    advance(1.0)
    return float(torch.cat(cosines).mean()), speedup
