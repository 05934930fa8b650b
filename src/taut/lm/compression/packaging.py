"""Write a language model's fitted matrices and its other files into a folder, or count their bytes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from taut.formats.matrix import Matrix
from taut.formats.stored import compact_json, describe_matrices
from taut.lm.models.source import (
    CACHE_FILES,
    EDITABLE_FILES,
    KEPT_PREFIX,
    LICENCE_FILES,
    ORIGINS_KEY,
    SLICED_KEY,
    TRANSPOSED_KEY,
    Source,
    carried_names,
    files_for_transformers,
)
from taut.lm.models.towers import tower_tensors
from taut.store.carrying import carry_files
from taut.store.dtypes import same_bits
from taut.store.folder import (
    DRAFT_HEAD,
    TOWERS,
    WEIGHTS,
    describe_files,
    named_templates,
)
from taut.store.hf_config import CONFIG, marked_config
from taut.store.tensor_file import file_bytes, write_tensors
from taut.store.text import read_object

_TOKENIZER = "tokenizer.json"
_ENTRY_BYTES = 80  # A file's size and checksum take this much of the manifest.


def _contents(
    source: Source, matrices: Mapping[str, Matrix], whole: bool
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    weights, originals, published = source.weights, source.weights.checkpoint.tensors, source.weights.published_name
    packed, metadata = describe_matrices({published(name): matrix for name, matrix in matrices.items()})
    tensors = {published(name): weights.tensor(name, *shape) for name, shape in source.plan.plain_tensors()} | packed
    if source.sliced_width:
        metadata[SLICED_KEY] = compact_json({"width": source.sliced_width})
    if whole:
        towers = tower_tensors(source, weights.checkpoint)
        originals = {name: tensor for name, tensor in originals.items() if name not in towers}
        places = {weights.stored_name(name): published(name) for name, _ in source.plan.plain_tensors()}
        places |= {weights.stored_name(linear.tensor): name for name, linear in source.plan.linears().items()}
        tied = {name: originals[name] for name, place in places.items() if place in matrices}
        for name, tensor in originals.items():
            if name not in places:
                twin = next((other for other, kept in tied.items() if same_bits(tensor, kept)), None)
                places[name] = places[twin] if twin else KEPT_PREFIX + name
                tensors |= {} if twin else {places[name]: tensor}
        metadata[ORIGINS_KEY] = compact_json({name: places[name] for name in originals})
        if stacks := {w.tensor: True for w in source.plan.linears().values() if w.stack and w.transposed}:
            metadata[TRANSPOSED_KEY] = compact_json(stacks)
    return tensors, metadata


def write_weights(source: Source, matrices: Mapping[str, Matrix], path: Path, *, whole: bool) -> None:
    """Write the weights file. `whole` also keeps every tensor that the plan does not read, and its original name."""
    write_tensors(path, *_contents(source, matrices, whole))


def weights_bytes(source: Source, matrices: Mapping[str, Matrix], *, whole: bool) -> int:
    return file_bytes(*_contents(source, matrices, whole))


def _config_of(source: Source) -> bytes:
    """Return config.json, with any values that merging an adapter has changed."""
    return marked_config(source.folder / CONFIG, source.config.values)


def _rewritten_files(source: Source, compact: bool) -> dict[str, bytes]:
    """Return the small files that are not plain copies. Indentation can be over half of a tokenizer's bytes."""
    files = {CONFIG: _config_of(source)}
    if compact and (path := source.folder / _TOKENIZER).is_file():
        files[_TOKENIZER] = json.dumps(read_object(path), ensure_ascii=False, separators=(",", ":")).encode()
    return files


def carried_bytes(source: Source, *, compact: bool = False) -> int:
    """Count the bytes of the small files. Add the manifest's entries for those whose number has no bound."""
    rewritten = _rewritten_files(source, compact)
    carried = [source.folder / name for name in carried_names(source) if name not in rewritten]
    unbounded = (*named_templates(source.folder), *files_for_transformers(source))
    return (
        sum(map(len, rewritten.values()))
        + sum(path.stat().st_size for path in carried if path.is_file())
        + sum(_ENTRY_BYTES + len(json.dumps(name)) for name in unbounded)
    )


def write_small_files(source: Source, folder: Path, *, compact: bool) -> dict[str, dict[str, Any]]:
    """Copy the config, the tokenizer and the licence. Return the manifest's entries for the whole folder.

    `compact` leaves out the tokenizer's indentation, so that a size budget can spend those bytes on weights.
    """
    carried = carry_files(source.folder, folder, carried_names(source))
    editable = [name for name in carried if name in EDITABLE_FILES]
    unchecked = (*EDITABLE_FILES, *LICENCE_FILES, *files_for_transformers(source))
    checksummed = [name for name in carried if name not in unchecked]
    for name, contents in _rewritten_files(source, compact).items():
        (folder / name).write_bytes(contents)
    prepared = [name for name in (*CACHE_FILES.values(), TOWERS, DRAFT_HEAD) if (folder / name).exists()]
    return describe_files(folder, [WEIGHTS, *prepared, *checksummed], editable)
