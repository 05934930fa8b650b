"""Implement `taut.compress`: read the arguments, choose a compressor for the model, and run the pipeline."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from taut.errors import InputError, OutputError
from taut.extras import require_extra
from taut.kernels.choice import choose_device
from taut.kernels.device import Device
from taut.lm.compression.cache_files import read_cache_methods
from taut.lm.compression.compressor import LanguageModelCompressor
from taut.lm.models.source import engine_refusal, locate_source, open_located, read_config
from taut.recipes.choice import Choice, read_choice
from taut.recipes.compressor import Compressor
from taut.recipes.pipeline import run_pipeline
from taut.report.progress import Progress
from taut.report.reports import ModuleReport, Report
from taut.store.hub import as_path, with_revision
from taut.store.staging import check_destination


def compress(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    recipe: str | os.PathLike[str] | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    max_kl: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    kv: str | Sequence[str] | None = None,
    force: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
) -> Report | ModuleReport:
    """Compress `model`, a folder or a name on the Hugging Face Hub, into the folder `output`.

    `revision` is a branch, a tag or a commit on the Hub, which may also be given as "NAME@REVISION". A PEFT adapter
    is merged into its base model.

    Give at most one of: `recipe`, a name or a TOML file; `size` for the whole folder, in bytes or like "92MB"; `bits`
    per weight; and `max_kl`, a limit on the KL divergence from the original. `calibration` is text, a data set or a
    folder of them. Without it, a language model generates its own. `kv` prepares the KV cache methods that need
    calibration: "palu", "kvtc", or a list of both.
    `force` replaces a taut model in `output`. `progress` is called with a stage's name and the share of that
    stage that is done. The same call resumes one that was killed or interrupted. `device`, "cpu" or "cuda", runs
    the calibration and the fitting.

    A transformers model that the engine does not run gets packed PyTorch layers instead, and a ModuleReport. Its
    `calibration` may also be a folder of images or of WAV files. Its `max_kl` needs calibration data, and a model that
    predicts classes or tokens.
    """
    model = with_revision(model, revision)
    choice, cache_methods = read_choice(recipe, size, bits, max_kl), read_cache_methods(kv)
    chosen, destination = choose_device(device, threads), as_path("The output", output)
    if os.path.realpath(destination) == os.path.realpath(as_path("The model", model)):
        raise OutputError(f"The output {destination} is the model's own folder. Choose another one.")
    check_destination(destination, force=force)
    data = None if calibration is None else as_path("The calibration file", calibration)
    if data and not data.exists():
        raise InputError(f"Cannot read {data}: there is no such file. Give a text file saved as UTF-8.")
    progress = progress or (lambda stage, share: None)
    with _open_compressor(model, choice, data, cache_methods, chosen, progress) as compressor:
        return run_pipeline(compressor, choice, destination, force=force)


def _open_compressor(
    model: str | os.PathLike[str],
    choice: Choice | None,
    data: Path | None,
    cache_methods: list[str],
    device: Device,
    progress: Progress,
) -> contextlib.AbstractContextManager[Compressor[Any]]:
    """Choose the compressor by the model's config. Refuse what that rules out before any weights are fetched."""

    def check_config(folder: Path) -> None:
        if not (refusal := engine_refusal(folder)):
            read_config(folder)
            return
        reason = f"{model} is {refusal.kind}, which taut's engine does not run"
        if cache_methods:
            raise InputError(f"{reason}, so its layers are packed for PyTorch. That takes no kv. Leave it out.")
        require_extra("transformers", f"{reason}. Packing its layers", "torch", "transformers")
        from taut.nn.pretrained_compressor import check_before_loading

        check_before_loading(folder, choice)

    located = locate_source(model, check_config)
    if not engine_refusal(located.base):
        source = open_located(model, located)
        return contextlib.nullcontext(LanguageModelCompressor(source, data, device, progress, cache_methods))
    check_config(located.base)  # Locating checks only a Hub model.
    from taut.nn.pretrained_compressor import open_compressor

    return open_compressor(model, data, device, progress)
