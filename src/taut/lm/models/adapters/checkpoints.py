"""Merge an adapter into a checkpoint that the engine runs. The result lies in a temporary file, not in memory."""

from dataclasses import replace

import numpy as np

from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.lm.models.adapters.merging import BaseModel, merged_tensors
from taut.lm.models.adapters.reading import Adapter
from taut.lm.models.architectures import build_plan
from taut.lm.models.config import Config
from taut.store.checkpoint import Checkpoint
from taut.store.tensor_file import Deferred, Tensors, temporary_tensor_file

_HEAD_NAMES = ("lm_head", "embed_out")  # GPT-NeoX has had both.


def merge_into(weights: Weights, config: Config, adapter: Adapter) -> tuple[Weights, Config]:
    """Return the merged weights and their config, which changes if the adapter adds tokens or unties the head."""
    plan = build_plan(config, weights)
    plan.check(weights)
    untied = build_plan(config.changed(tie_word_embeddings=False), weights)
    linears = untied.linears().values()
    embedding, head = (next(linear for linear in linears if linear.role == role) for role in ("embedding", "head"))
    tables, is_tied = (embedding.tensor, head.tensor), len(plan.linears()) < len(linears)
    names = [*(linear.tensor for linear in linears), *(name for name, _ in untied.plain_tensors())]
    stored = {name: own for name in names if (own := weights.stored_name(name)) in weights.checkpoint.tensors}
    tensors = {name: weights.checkpoint.tensors[own] for name, own in stored.items()}
    implied = {name: tensors[other] for name, other in (tables, tables[::-1]) if name not in stored}
    transposed = {linear.tensor for linear in linears if linear.transposed}
    base = BaseModel(tensors | implied, transposed, [tables] * is_tied, resizable=tables)
    merged: dict[str, np.ndarray | Deferred] = {**merged_tensors(_with_head_named(adapter, head), base)}

    sizes = {merged.get(name, base.tensors[name]).shape[0] for name in tables}
    if len(sizes) > 1:
        raise adapter.refuse(f"it leaves the embedding and the head with {min(sizes)} and {max(sizes)} tokens")
    if changes_tables := bool(merged.keys() & tables):
        merged = implied | merged
    result = Weights(_written(weights.checkpoint, {stored.get(name, name): t for name, t in merged.items()}, adapter))
    if changes_tables and is_tied and not result.same_matrix(embedding.name, head.name):
        config = config.changed(tie_word_embeddings=False)
    return result, config if sizes == {plan.vocabulary} else config.changed(vocab_size=sizes.pop())


def _with_head_named(adapter: Adapter, head: Linear) -> Adapter:
    def renamed(name: str) -> str:
        module, dot, rest = name.partition(".")
        return f"{head.name}{dot}{rest}" if module in _HEAD_NAMES else name

    return replace(
        adapter,
        parts={renamed(name): parts for name, parts in adapter.parts.items()},
        replacements={renamed(name): tensor for name, tensor in adapter.replacements.items()},
    )


def _written(base: Checkpoint, merged: Tensors, adapter: Adapter) -> Checkpoint:
    def release() -> None:
        base.release()
        adapter.checkpoint.release()

    # A private copy of the base would stay in memory beside the merged tensors, so all of it moves to the file.
    tensors = {**base.tensors, **merged} if base.is_private else merged
    file = temporary_tensor_file(tensors, f"the weights merged with {adapter.checkpoint.entry}", release)
    files = [file] if base.is_private else [*base.files, file]
    return Checkpoint(base.entry, base.tensors | {name: file.tensors[name] for name in tensors}, files)
