"""Open a transformers model by the class that its config names. No code from the model's files is run."""

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from taut.errors import ModelError, TautError
from taut.store.folder import TOWERS, is_taut_folder
from taut.store.hf_config import CONFIG, METHOD, QUANTIZATION_KEY
from taut.store.hub import locate
from taut.store.module_folder import CARRIED_PATTERNS


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' notices and progress bars, which would run through our own."""
    logging: Any = transformers.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(count)
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def explaining(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (TautError, MemoryError):
        raise
    except Exception as problem:  # transformers raises errors of every type.
        detail = (str(problem).strip().splitlines() or [type(problem).__name__])[0].rstrip(".")
        raise ModelError(f"{what} ({detail:.300}). {advice}") from None


def read_config(folder: Path) -> Any:
    with explaining(
        f"Neither taut's engine nor transformers can read {folder / CONFIG}",
        "Check the model, or upgrade transformers.",
    ):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    _drop_named_kernels(config)
    return config


def _drop_named_kernels(config: Any) -> None:
    """Forget any kernel that a config names, since transformers would fetch that code from the Hub and run it."""
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation_internal = None
    config._experts_implementation_internal = None
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            _drop_named_kernels(part)


def named_class(config: Any) -> Any:
    """Return the class that a config names, or None if transformers has no such model."""
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    return named if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel) else None


def open_model(folder: Path, config: Any, **options: Any) -> Any:
    return open_noting_extras(folder, config, **options)[0]


def open_noting_extras(folder: Path, config: Any, **options: Any) -> tuple[Any, list[str]]:
    """Return the model, and the stored tensors that it has no place for. A `state_dict` replaces the folder's."""
    place = None if "state_dict" in options else folder

    def load(kind: Any) -> tuple[Any, set[str], list[str]]:
        with explaining(f"transformers cannot load {folder}", "Check its files."):
            model, facts = kind.from_pretrained(
                place, config=config, trust_remote_code=False, output_loading_info=True, **options
            )
        return model, {*facts["missing_keys"]}, sorted(facts["unexpected_keys"])

    name = str((config.architectures or [""])[0])
    named = named_class(config)
    model, missing, extra = load(named or transformers.AutoModel)
    if not named and extra:
        raise ModelError(
            f"{folder / CONFIG} names {name or 'no class'!r:.60}, which transformers does not have, and "
            f"{type(model).__name__} has no place for {extra[0]}. Build the model yourself, and use taut.nn.compress."
        )
    if missing and model.base_model is not model:
        # Sentence encoders are often saved without the head that their config still names.
        body, *gaps = load(transformers.AutoModel)
        if not any(gaps):
            return body, []
    if missing:
        raise ModelError(
            f"{folder} lacks {min(missing)}, which {type(model).__name__} calls for. Download or copy the model again."
        )
    return model, extra


def load_pretrained(path: str | os.PathLike[str]) -> Any:
    def vet(folder: Path) -> None:
        if not is_taut_folder(folder):
            raise ModelError(f"{path} is not a taut folder. Load it with transformers, or compress it first.")
        if not (folder / CONFIG).exists():
            raise ModelError(
                f"{path} has no {CONFIG} to build a model from. Give the module too: taut.nn.load(path, module)."
            )

    folder = locate(path, (*CARRIED_PATTERNS, TOWERS), vet)
    vet(folder)
    config = read_config(folder)
    setattr(config, QUANTIZATION_KEY, {"quant_method": METHOD})  # Folders before version 3 do not say so themselves.
    return open_model(folder, config)


def write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    vars(config).pop(QUANTIZATION_KEY, None)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
