"""Open a model's multi-token prediction head. A head only drafts tokens, so no fault of it stops the model."""

import re
import warnings
from dataclasses import dataclass, replace

import numpy as np

from taut.errors import ModelError, TautWarning
from taut.graph.plan import Plan
from taut.graph.weights import Weights, unwrapped_name
from taut.lm.models.architectures.draft_heads import HeadForm, head_form, plan_head
from taut.lm.models.source import KEPT_PREFIX, Source, packed_weights
from taut.lm.models.unused_tensors import PREDICTION_PREFIXES, listed, unused_names
from taut.store.checkpoint import Checkpoint, open_checkpoint
from taut.store.dtypes import same_bits
from taut.store.folder import DRAFT_HEAD, open_tensor_files, read_manifest
from taut.store.hub import download

_TABLE_COPIES = {".embed_tokens.weight": "embedding", ".shared_head.head.weight": "head"}
_COMPARED_ROWS = 64  # Two tables that agree in this many rows count as one, since a table can take gigabytes.


@dataclass(frozen=True)
class DraftHead:
    """A head has a plan and weights of its own, in which its layers are numbered from 0."""

    plan: Plan
    weights: Weights


def open_draft_head(source: Source, *, private: bool = False) -> DraftHead | None:
    """Return the model's head, if it has one. Warn of a head that is damaged or of an unknown kind."""
    try:
        manifest = read_manifest(source.folder) if source.gguf else source.manifest
        if not manifest or DRAFT_HEAD not in manifest.files:
            return _from_checkpoint(source, private)
        if source.manifest and not source.is_local:
            download(source.name, [DRAFT_HEAD], source.folder.name)
        alone = replace(manifest, files={DRAFT_HEAD: manifest.files[DRAFT_HEAD]})
        weights = packed_weights(open_tensor_files(source.folder, alone, [DRAFT_HEAD], private=private)[DRAFT_HEAD])
        return _checked(source, weights)
    except ModelError as problem:
        warn_of_unusable_head(source, problem)
        return None


def warn_of_unusable_head(source: Source, problem: object) -> None:
    warnings.warn(
        f"The multi-token head of {source.name} is not used, which only makes replies slower: {problem}",
        TautWarning,
        stacklevel=3,
    )


def _checked(source: Source, weights: Weights) -> DraftHead:
    plan = plan_head(source.config, weights)
    plan.check(weights)
    return DraftHead(plan, weights)


def _prediction_tensors(source: Source, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Return the tensors for multi-token prediction, without the prefix that a wrapper or a lossless folder adds."""
    prefixes = (*PREDICTION_PREFIXES, *source.plan.prediction_prefixes)
    named = ((unwrapped_name(name.removeprefix(KEPT_PREFIX)), tensor) for name, tensor in checkpoint.tensors.items())
    return {name.replace("model.mtp.", "mtp."): tensor for name, tensor in named if name.startswith(prefixes)}


def _from_checkpoint(source: Source, private: bool) -> DraftHead | None:
    method, checkpoint = None if source.gguf else source.quantized_with, source.weights.checkpoint
    if method and source.located:  # That source has dropped what it does not use.
        checkpoint = open_checkpoint(source.located.base)
    if not (stored := _prediction_tensors(source, checkpoint)):
        return None
    form = head_form(source.config)
    names = {own: name for name in stored if (own := form.own_name(name))}
    checkpoint = replace(checkpoint, tensors={own: stored[name] for own, name in names.items()})
    try:
        if method:
            from taut.lm.models.prequantized.loading import read_quantized

            model = read_quantized(checkpoint, source.config, method, plan_head, private=private)
            head, unused = DraftHead(model.plan, model.weights), model.unused
        else:
            head = _checked(source, Weights(checkpoint))
            unused = unused_names(head.weights, head.plan)
    except ModelError as problem:
        raise ModelError(_with_stored_names(form, str(problem))) from None
    unused = [*(names[own] for own in unused), *(name for name in stored if not form.own_name(name))]
    if unused := [name for name in unused if not _is_table_copy(source, name, stored[name])]:
        note = f"The multi-token head of {source.name} drafts without these tensors: {listed(unused)}."
        warnings.warn(note, TautWarning, stacklevel=3)
    return head


def _with_stored_names(form: HeadForm, message: str) -> str:
    stored = {own: prefix for prefix, own in form.prefixes.items()}
    return re.sub("|".join(map(re.escape, stored)), lambda own: stored[own[0]], message)


def _is_table_copy(source: Source, name: str, tensor: np.ndarray) -> bool:
    """Say whether this is a copy of the embedding or of the output matrix, as DeepSeek's and GLM's heads have."""
    role = next((role for ending, role in _TABLE_COPIES.items() if name.endswith(ending)), None)
    table = next((w for step in source.plan.steps for w in step.matrices if w.role == role), None)
    if not table or table.name in source.weights.packed or tensor.shape != table.shape:
        return False
    return same_bits(tensor[:_COMPARED_ROWS], source.weights.dense(table)[:_COMPARED_ROWS])
