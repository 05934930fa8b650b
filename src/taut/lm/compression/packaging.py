"""Putting fitted matrices, the model's other files and the report into a folder."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from taut.formats.matrix import Matrix
from taut.formats.stored import compact_json, describe_matrices
from taut.lm.models.source import (
    CACHE_FILES,
    EDITABLE_FILES,
    LICENCE_FILES,
    ORIGINS_KEY,
    SLICED_KEY,
    Source,
    carried_names,
)
from taut.report.reports import ModuleReport, Report, model_card, report_data
from taut.store.carrying import carry_files
from taut.store.dtypes import same_bits
from taut.store.folder import (
    CARD,
    FORMAT_VERSION,
    WEIGHTS,
    Manifest,
    describe_files,
    folder_bytes,
    named_templates,
    write_manifest,
)
from taut.store.hf_config import CONFIG, marked_config
from taut.store.tensor_file import file_bytes, write_tensors

_Report = TypeVar("_Report", Report, ModuleReport)
_LABEL_BYTES = 3500  # The card and the manifest, without the names that the user gave.
_NAME_GROWTH = 40  # Bytes for each character of such a name: escaped, and in several places.
_ENTRY_BYTES = 80  # A file's size and checksum in the manifest.


def _contents(
    source: Source, matrices: Mapping[str, Matrix], whole: bool
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    packed, metadata = describe_matrices(matrices)
    weights, originals = source.weights, source.weights.checkpoint.tensors
    tensors = {name: weights.tensor(name, *shape) for name, shape in source.plan.plain_tensors()} | packed
    if source.sliced_width:
        metadata[SLICED_KEY] = compact_json({"width": source.sliced_width})
    if whole:
        places = {weights.stored_name(name): name for name, _ in source.plan.plain_tensors()}
        places |= {weights.stored_name(linear.tensor): name for name, linear in source.plan.linears().items()}
        tied = {name: originals[name] for name, place in places.items() if place in matrices}
        for name, tensor in originals.items():
            if name not in places:
                twin = next((other for other, kept in tied.items() if same_bits(tensor, kept)), None)
                places[name] = places[twin] if twin else f"kept.{name}"
                tensors |= {} if twin else {places[name]: tensor}
        metadata[ORIGINS_KEY] = compact_json({name: places[name] for name in originals})
    return tensors, metadata


def write_weights(source: Source, matrices: Mapping[str, Matrix], path: Path, *, whole: bool) -> None:
    """`whole` also keeps every tensor that the plan does not read, and the name that each had."""
    write_tensors(path, *_contents(source, matrices, whole))


def weights_bytes(source: Source, matrices: Mapping[str, Matrix], *, whole: bool) -> int:
    return file_bytes(*_contents(source, matrices, whole))


def _config_of(source: Source) -> bytes:
    """Merging an adapter may have changed some values."""
    return marked_config(source.folder / CONFIG, source.config.values)


def carried_bytes(source: Source) -> int:
    """Includes the manifest's entries for named templates, since a model may have any number of those."""
    carried = [source.folder / name for name in carried_names(source.folder) if name != CONFIG]
    return (
        len(_config_of(source))
        + sum(path.stat().st_size for path in carried if path.is_file())
        + sum(_ENTRY_BYTES + len(json.dumps(name)) for name in named_templates(source.folder))
    )


def most_label_bytes(*names: str) -> int:
    return _LABEL_BYTES + _NAME_GROWTH * sum(map(len, names))


def complete_folder(source: Source, report: Report, folder: Path) -> Report:
    """The manifest comes last, so the folder does not load until it is whole."""
    carried = carry_files(source.folder, folder, carried_names(source.folder))
    editable = [name for name in carried if name in EDITABLE_FILES]
    sealed = [name for name in carried if name not in (*EDITABLE_FILES, *LICENCE_FILES)]
    (folder / CONFIG).write_bytes(_config_of(source))
    prepared = [name for name in CACHE_FILES.values() if (folder / name).exists()]
    return label_folder(folder, describe_files(folder, [WEIGHTS, *prepared, *sealed], editable), report, model_card)


def label_folder(
    folder: Path, files: dict[str, dict[str, Any]], report: _Report, card_of: Callable[[_Report], str]
) -> _Report:
    # The card and the manifest state the size of the folder that holds them, so they are rewritten until it fits.
    size = folder_bytes(folder)
    while True:
        report = replace(report, folder_bytes=size, bits_per_weight=8 * size / report.weights)
        (folder / CARD).write_text(card_of(report), encoding="utf-8")
        write_manifest(folder, Manifest(files, report_data(report), FORMAT_VERSION))
        if (written := folder_bytes(folder)) <= size:
            with (folder / CARD).open("a") as card:
                card.write("\n" * (size - written))
            return report
        size = written
