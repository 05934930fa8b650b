"""Read and write the calibrated Palu and KVTC files that `taut compress --kv` adds. See docs/formats.md."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from taut.errors import InputError, ModelError
from taut.formats.stored import compact_json, read_metadata
from taut.lm.models.source import CACHE_FILES, Source
from taut.lm.state.layout import Bases, Layout
from taut.store.tensor_file import write_tensors
from taut.store.text import FETCH_AGAIN
from taut.system.process import shell_command

_KEY = "taut.cache"
_VERSION = 1


def write_prepared(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    write_tensors(path, tensors, {_KEY: compact_json({"version": _VERSION})})


def prepared_methods(source: Source) -> list[str]:
    return [method for method, name in CACHE_FILES.items() if source.manifest and name in source.manifest.files]


class Prepared:
    def __init__(self, source: Source, method: str) -> None:
        if method not in prepared_methods(source):
            original = "MODEL" if source.manifest else shell_command(source.name)
            raise InputError(
                f"{source.name} was not prepared for {method}, which needs calibration. "
                f"Make a folder that is: taut compress {original} -o DIR --kv {method}"
            )
        self.file = source.cache_files[method]
        if (version := read_metadata(self.file, _KEY).get("version")) != _VERSION:
            raise ModelError(
                f"{self.file.path} has version {version!r:.20}, and this release reads {_VERSION}. Upgrade taut."
            )

    def tensor(self, name: str, dtype: type, *shape: int | None) -> np.ndarray:
        """Return a tensor of this type and shape. None in `shape` allows any length."""
        found = self.file.tensors.get(name)
        if found is None or found.dtype != dtype or found.ndim != len(shape):
            raise self.damaged(name)
        if any(size not in (None, real) for size, real in zip(shape, found.shape, strict=True)):
            raise self.damaged(name)
        return found

    def damaged(self, name: str) -> ModelError:
        return ModelError(f"{self.file.path} is damaged: {name} is missing, or does not fit the model. {FETCH_AGAIN}")


def read_bases(source: Source) -> list[Bases]:
    prepared, found = Prepared(source, "palu"), []
    for number, heads in enumerate(layer.step.heads for layer in Layout(source.plan.steps).layers):
        keys = prepared.tensor(f"{number}.keys", np.float16, None, None, None)
        groups, width = keys.shape[:2]
        if groups * width != heads.kv * heads.size or width % heads.size:
            raise prepared.damaged(f"{number}.keys")
        found.append(Bases(keys, prepared.tensor(f"{number}.values", np.float16, groups, width, None)))
    return found
