"""Implement `taut.compress`: read the arguments, choose a compressor for the model, and run the pipeline."""

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from taut.errors import InputError, ModelError, OutputError, TautError, TautWarning
from taut.extras import require_extra
from taut.kernels.choice import choose_device
from taut.kernels.device import Device
from taut.lm.compression.cache_files import read_cache_methods
from taut.lm.compression.compressor import LanguageModelCompressor
from taut.lm.compression.effort import DEFAULT_EFFORT, EFFORTS, Effort, read_effort
from taut.lm.models.adapters.locating import Located
from taut.lm.models.former_modules import folder_was_module
from taut.lm.models.gguf.locating import LocatedGguf
from taut.lm.models.source import engine_refusal, locate_source, open_located, read_config
from taut.recipes.choice import Choice, read_choice
from taut.recipes.compressor import Compressor
from taut.recipes.pipeline import run_pipeline
from taut.recipes.recipe import Recipe
from taut.report.progress import Progress
from taut.report.reports import ModuleReport, Report
from taut.store.folder import is_taut_folder
from taut.store.hf_config import CONFIG, QUANTIZATION_KEY
from taut.store.hub import as_path, with_revision
from taut.store.module_folder import CARRIED_PATTERNS
from taut.store.staging import check_destination
from taut.store.text import read_object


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
    text_only: bool = False,
    draft_head: bool = True,
    effort: str = DEFAULT_EFFORT,
    force: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
) -> Report | ModuleReport:
    """Compress `model`, a folder, a GGUF file or a name on the Hugging Face Hub, into the folder `output`.

    `revision` is a branch, a tag or a commit on the Hub, which may also be given as "NAME@REVISION". A PEFT adapter
    is merged into its base model.

    Give at most one of: `recipe`, a name or a TOML file; `size` for the whole folder, in bytes or like "92MB"; `bits`
    per weight; and `max_kl`, a limit on the KL divergence from the original. `calibration` is text, a data set or a
    folder of them. Without it, a language model generates its own. `kv` prepares the KV cache methods that need
    calibration: "palu", "kvtc", or a list of both. `text_only` leaves out a multimodal model's vision and audio
    towers, which only transformers uses. `draft_head=False` leaves out a checkpoint's multi-token head, which only
    makes replies faster. `effort` is "quick", "normal" or "high", and trades time for loss.
    `force` replaces a taut model in `output`. `progress` is called with a stage's name and the share of that
    stage that is done. The same call resumes one that was killed or interrupted. `device`, "cpu" or "cuda", runs
    the calibration and the fitting.

    A transformers model that the engine does not run gets packed PyTorch layers instead, and a ModuleReport. Its
    `calibration` may also be a folder of images or of WAV files. Its `max_kl` needs calibration data, and a model that
    predicts classes or tokens.
    """
    model = with_revision(model, revision)
    choice, cache_methods, level = read_choice(recipe, size, bits, max_kl), read_cache_methods(kv), read_effort(effort)
    for name, flag in {"text_only": text_only, "draft_head": draft_head}.items():
        if not isinstance(flag, bool):
            raise InputError(f"{name} is {flag!r:.40}; give True or False.")
    chosen, destination = choose_device(device, threads), as_path("The output", output)
    if os.path.realpath(destination) == os.path.realpath(as_path("The model", model)):
        raise OutputError(f"The output {destination} is the model's own folder. Choose another one.")
    check_destination(destination, force=force)
    if destination.suffix.lower() == ".gguf":
        warnings.warn(
            f"{destination} will be a taut folder. For a GGUF file, compress with a recipe such as gguf-q4_k, and then "
            "run `taut export DIR --to gguf`.",
            TautWarning,
            stacklevel=2,
        )
    data = None if calibration is None else as_path("The calibration file", calibration)
    if data and not data.exists():
        raise InputError(f"Cannot read {data}: there is no such file. Give a text file saved as UTF-8.")
    progress = progress or (lambda stage, share: None)
    with _open_compressor(
        model, choice, data, cache_methods, chosen, progress, level, text_only=text_only, draft_head=draft_head
    ) as compressor:
        return run_pipeline(compressor, choice, destination, force=force)


@contextlib.contextmanager
def _open_compressor(
    model: str | os.PathLike[str],
    choice: Choice | None,
    data: Path | None,
    cache_methods: list[str],
    device: Device,
    progress: Progress,
    effort: Effort,
    *,
    text_only: bool,
    draft_head: bool,
) -> Iterator[Compressor[Any]]:
    """Choose the compressor by the model's config. Refuse what that rules out before any weights are fetched."""
    given = {"kv": cache_methods, "text_only": text_only, "effort": effort != EFFORTS[DEFAULT_EFFORT]}
    given["draft_head"] = not draft_head
    engine_option = next((name for name, value in given.items() if value), None)

    def check_config(folder: Path) -> None:
        if not (refusal := engine_refusal(folder)):
            if engine_option or not _may_be_module(folder):
                read_config(folder)
            return
        reason = f"{model} is {refusal.kind}, which taut's engine does not run"
        if engine_option:
            raise InputError(
                f"{reason}, so its layers are packed for PyTorch. The option {engine_option} applies only to models "
                "that the engine runs. Leave it out."
            )
        require_extra("transformers", f"{reason}. Packing its layers", "torch", "transformers")
        from taut.nn.pretrained_compressor import check_before_loading

        check_before_loading(folder, choice)

    located, problem = _locate(model, check_config), None
    if engine_refusal(located.base):
        check_config(located.base)  # Locating checks only a Hub model.
    else:
        may_be_module = not engine_option and _may_be_module(located.base)
        try:
            source = open_located(model, located)
            engine = LanguageModelCompressor(
                source, data, device, progress, cache_methods, text_only=text_only, effort=effort, draft_head=draft_head
            )
        except ModelError as error:
            if not may_be_module:
                raise
            problem = error
        if not problem and not (may_be_module and (problem := _rule_for_module(choice, engine))):
            yield engine
            return
    from taut.nn.pretrained_compressor import check_before_loading, open_compressor

    with contextlib.ExitStack() as stack:
        try:
            check_before_loading(located.base, choice)
            compressor = stack.enter_context(open_compressor(model, data, device, progress))
        except TautError as error:
            raise problem or error from None  # If neither can read the model, the engine says best why.
        if problem:
            instead = "Instead, its layers are packed for PyTorch, and `taut run` will use transformers."
            warnings.warn(f"taut's engine cannot take {model}: {problem} {instead}", TautWarning, stacklevel=2)
        yield compressor


def _locate(model: str | os.PathLike[str], check_config: Callable[[Path], None]) -> Located:
    """Find the model, with the files that only transformers reads if its folder will carry those."""
    located = locate_source(model, check_config)
    if isinstance(located, LocatedGguf) or engine_refusal(located.base) or not folder_was_module(located.base):
        return located
    with warnings.catch_warnings(action="ignore", category=TautWarning):  # The first time gave them.
        return locate_source(model, check_config, CARRIED_PATTERNS)


def _may_be_module(folder: Path) -> bool:
    """Say whether a model of one of the engine's types may still be packed for PyTorch, as the first release did."""
    if is_taut_folder(folder) or read_object(folder / CONFIG).get(QUANTIZATION_KEY) or not folder_was_module(folder):
        return False
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def _rule_for_module(choice: Choice | None, engine: LanguageModelCompressor) -> ModelError | None:
    """Return the problem, if a recipe's rules name layers that only the PyTorch module has."""
    if not isinstance(choice, Recipe) or not choice.rules:
        return None
    inventory = engine.inventory()
    linears = [*inventory.linears().values(), *inventory.towers]
    if not (unmatched := [rule for rule in choice.rules if not rule.select(linears, inventory)]):
        return None
    from taut.nn.pretrained_compressor import packable_names

    names = packable_names(engine.source.folder)
    if not all(rule.matches(names) for rule in choice.rules):
        return None
    return ModelError(f"the rule for {unmatched[0].layers!r} in {choice.name} names no matrix that it compresses.")
