"""Find a model's files. A folder or a Hub repository that holds an adapter may lead to another, its base."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from taut.errors import InputError, ModelError, TautWarning
from taut.lm.models.adapters.reading import adapter_weights_in, warn_of_unmerged
from taut.lm.models.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterSettings
from taut.store import hub
from taut.store.checkpoint import find_entry
from taut.store.folder import is_taut_folder
from taut.store.hf_config import CONFIG, QUANTIZATION_KEY
from taut.store.overlay import Overlay
from taut.store.text import read_object

# Trainers change these keys of config.json without meaning to change the model, or taut takes them from the adapter.
_INCIDENTAL_KEYS = {
    *("_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype", "pad_token_id", "vocab_size"),
    QUANTIZATION_KEY,
}
_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"}


@dataclass(frozen=True)
class Located:
    base: Path  # Holds config.json and the weights.
    adapter: Path | None  # Holds the adapter, if there is one.
    overlay: Overlay | None = None

    @property
    def folder(self) -> Path:
        """Return a folder with all of the model's files. Where both have a file, the adapter's replaces the base's."""
        return self.overlay.folder if self.overlay else self.base

    def is_local(self, model: str | os.PathLike[str]) -> bool:
        return hub.is_local(model, self.adapter or self.base)


def locate_with_adapter(
    model: str | os.PathLike[str], small_files: Sequence[str], check_config: Callable[[Path], object]
) -> Located:
    """Find a model and any adapter. `check_config` may refuse the base before its weights are downloaded."""
    folder = hub.locate_small_files(model, [*small_files, ADAPTER_CONFIG])
    is_local, has_config = hub.is_local(model, folder), (folder / CONFIG).exists()

    def own_weights(adapter: Path | None) -> Located:
        return Located(hub.complete(model, folder, check_config), adapter)

    if is_taut_folder(folder):
        return own_weights(folder)
    if not (folder / ADAPTER_CONFIG).exists():
        if is_local and not has_config:
            _refuse_folder_of_models(folder)
        return own_weights(folder)
    for name in ADAPTER_WEIGHTS:
        if not is_local and not adapter_weights_in(folder):
            hub.download(os.fspath(model), [name], folder.name)
    if has_config and (not adapter_weights_in(folder) or (is_local and find_entry(folder))):
        return own_weights(folder)
    # As in transformers, a Hub repository leads to the base even if it has weights, which are often merged already.
    settings = AdapterSettings(folder)
    if not adapter_weights_in(folder):
        raise ModelError(f"{model} is an adapter without its {ADAPTER_WEIGHTS[0]}. Download or copy it again.")
    if has_config and settings.base()[0] == os.fspath(model).partition("@")[0]:
        return own_weights(folder)
    try:
        base = _locate_base(model, settings, small_files, check_config)
    except _MissingBaseError as problem:
        located = own_weights(None) if has_config else None
        if not located or not find_entry(located.base):
            raise ModelError(str(problem)) from None
        warn_of_unmerged(f"in {model}", f"its base model, {settings.base()[0]:.200}, cannot be used")
        return located
    _warn_of_other_config(folder, base)
    name = Path(os.path.abspath(folder)).name  # noqa: PTH100
    return Located(base, folder, Overlay(name, _files_of(base, folder)))


def _refuse_folder_of_models(folder: Path) -> None:
    """Raise if the models are in subfolders, where a trainer saves checkpoints and PEFT saves named adapters."""
    if inner := sorted({path.parent.name for name in (CONFIG, ADAPTER_CONFIG) for path in folder.glob(f"*/{name}")}):
        raise ModelError(
            f"{folder} has no {CONFIG} or {ADAPTER_CONFIG}, but these folders in it do: {', '.join(inner):.300}. "
            f"Give one of them, such as {folder / inner[0]}."
        )


class _MissingBaseError(Exception):
    pass


def _locate_base(
    model: object, settings: AdapterSettings, small_files: Sequence[str], check_config: Callable[[Path], object]
) -> Path:
    name, revision = settings.base()
    try:
        base = hub.with_revision(name, None if os.path.exists(name) else revision)  # noqa: PTH110
        folder = hub.locate_small_files(base, small_files)
        if not (folder / CONFIG).exists():
            raise ModelError(f"It has no {CONFIG}, so it is not a whole model.")
        if read_object(folder / CONFIG).get(QUANTIZATION_KEY) or is_taut_folder(folder):
            raise ModelError("It is quantized, and an adapter is merged only into BF16, fp16 or fp32 weights.")
    except (ModelError, InputError) as problem:
        raise _MissingBaseError(
            f"{model} is an adapter for {name:.200}, which cannot be used. {problem} "
            f"To use another base model, set base_model_name_or_path in {settings.path}."
        ) from None
    return hub.complete(base, folder, check_config)


def _files_of(base: Path, adapter: Path) -> dict[str, Path]:
    files = {path.name: path for path in base.iterdir() if path.name not in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)}
    own = {path.name: path for path in adapter.iterdir() if not path.name.startswith(("model", "pytorch_model"))}
    own_settings = read_object(adapter / "tokenizer_config.json", optional=True)
    if "chat_template" in own_settings:
        # A template in a file of its own comes first, so the base's would hide the adapter's.
        files = {name: path for name, path in files.items() if "chat_template" not in name}
    if own.keys() & _VOCABULARY_FILES:  # The base's vocabulary would hide the adapter's, or be mixed with it.
        files = {name: path for name, path in files.items() if name not in _VOCABULARY_FILES}
    if "eos_token" in own_settings:  # transformers would take the base's end token from this older file.
        files.pop("special_tokens_map.json", None)
    return files | own | {CONFIG: base / CONFIG}


def _warn_of_other_config(adapter: Path, base: Path) -> None:
    own, used = read_object(adapter / CONFIG, optional=True), read_object(base / CONFIG)
    if differing := sorted(key for key in own.keys() & used.keys() - _INCIDENTAL_KEYS if own[key] != used[key]):
        warnings.warn(
            f"{adapter / CONFIG} differs from the base model's in {', '.join(differing):.200}. As in PEFT, the base "
            "model's is used. To use this one, copy the base model's weights into that folder.",
            TautWarning,
            stacklevel=3,
        )
