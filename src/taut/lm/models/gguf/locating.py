"""Find a model that may be a GGUF file, and the folder that such a file was repacked into."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from taut.errors import ModelError
from taut.lm.models.adapters.locating import Located, locate_with_adapter
from taut.lm.models.adapters.settings import ADAPTER_CONFIG
from taut.lm.models.gguf.cache import Repacked, repacked
from taut.store import gguf_names, hub
from taut.store.checkpoint import find_entry
from taut.store.folder import POTENTIAL, is_taut_folder
from taut.store.hf_config import CONFIG
from taut.store.uncompressed import announce_if_uncompressed


@dataclass(frozen=True)
class LocatedGguf(Located):
    parts: Sequence[Path] = field(kw_only=True)
    record: Repacked = field(kw_only=True)

    @classmethod
    def of(cls, parts: Sequence[Path]) -> "LocatedGguf":
        """Locate a file's copy, which is made now if there is none."""
        record = repacked(parts)
        return cls(record.folder, None, parts=parts, record=record)

    def is_local(self, model: str | os.PathLike[str]) -> bool:
        return os.path.exists(hub.as_path("The model", model))  # noqa: PTH110


class _NoConfigError(Exception):
    pass


def _has_model(folder: Path) -> bool:
    others = ((folder / name).exists() for name in (ADAPTER_CONFIG, POTENTIAL))
    return is_taut_folder(folder) or bool(find_entry(folder)) or any(others)


def locate_model(model: str | os.PathLike[str], small_files: Sequence[str], vet: Callable[[Path], object]) -> Located:
    """Find a model's files. A folder or a Hub repository stands for its GGUF file only if it has no other weights."""
    if parts := gguf_names.find_gguf(model):
        return LocatedGguf.of(parts)
    if os.path.exists(path := hub.as_path("The model", model)):  # noqa: PTH110
        if not path.is_dir():
            raise ModelError(f"{path} is a file, but not a GGUF file. Give one, or the folder that holds config.json.")
        parts = None if _has_model(path) else gguf_names.in_folder(path)
        return LocatedGguf.of(parts) if parts else locate_with_adapter(model, small_files, vet)

    def vet_config(folder: Path) -> None:
        if not (folder / CONFIG).exists() and not _has_model(folder):
            raise _NoConfigError
        vet(folder)
        if find_entry(folder):  # An index of shards shows that it is no GGUF repository, before a long download.
            announce_if_uncompressed(os.fspath(model), folder)

    try:
        located = locate_with_adapter(model, small_files, vet_config)
    except _NoConfigError:
        located = None
    if not (located and _has_model(located.base)) and (parts := gguf_names.on_hub(os.fspath(model), None)):
        return LocatedGguf.of(parts)
    located = located or locate_with_adapter(model, small_files, vet)
    if find_entry(located.base):
        announce_if_uncompressed(os.fspath(model), located.base)
    return located
