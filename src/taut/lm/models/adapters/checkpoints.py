"""Merge an adapter into a checkpoint that the engine runs. The result lies in a temporary file, not in memory."""

from dataclasses import replace

import numpy as np

from taut.graph.plan import Plan
from taut.graph.values import Linear
from taut.graph.weights import Weights, unwrapped_name
from taut.lm.models.adapters.merging import BaseModel, merged_tensors
from taut.lm.models.adapters.reading import Adapter
from taut.lm.models.architectures import build_plan
from taut.lm.models.config import Config
from taut.lm.models.wrappers import with_text_changes
from taut.store.checkpoint import Checkpoint
from taut.store.tensor_file import Deferred, Tensors, temporary_tensor_file

_HEAD_NAMES = ("lm_head", "embed_out")  # GPT-NeoX has had both.
_BODY_NAMES = ("model", "backbone")  # Nemotron-H has both, in transformers and in its releases.
_ATTENTION_GATES = (".self_attn.g_proj", ".self_attn.gate_proj")  # So has LFM3.


def merge_into(weights: Weights, config: Config, adapter: Adapter) -> tuple[Weights, Config]:
    """Return the merged weights and their config, which changes if the adapter adds tokens or unties the head."""
    plan = build_plan(config, weights)
    plan.check(weights)
    untied = build_plan(with_text_changes(config, tie_word_embeddings=False), weights)
    linears = untied.linears().values()
    embedding, head = (next(linear for linear in linears if linear.role == role) for role in ("embedding", "head"))
    tables, is_tied = (embedding.tensor, head.tensor), len(plan.linears()) < len(linears)
    names = untied.tensor_names()
    stored = {name: own for name in names if (own := weights.stored_name(name)) in weights.checkpoint.tensors}
    tensors = {name: weights.checkpoint.tensors[own] for name, own in stored.items()}
    implied = {name: tensors[other] for name, other in (tables, tables[::-1]) if name not in stored}
    transposed = {linear.tensor for linear in linears if linear.transposed and not linear.band}
    base = BaseModel(tensors | implied, transposed, [tables] * is_tied, resizable=tables)
    merged: dict[str, np.ndarray | Deferred] = {
        **merged_tensors(_with_plan_names(adapter, untied, embedding, head), base)
    }

    sizes = {merged.get(name, base.tensors[name]).shape[0] for name in tables}
    if len(sizes) > 1:
        raise adapter.refuse(f"it leaves the embedding and the head with {min(sizes)} and {max(sizes)} tokens")
    if changes_tables := bool(merged.keys() & tables):
        merged = implied | merged
    result = Weights(
        _written(
            weights.checkpoint,
            {stored.get(name, weights.published_name(name)): t for name, t in merged.items()},
            adapter,
        )
    )
    if changes_tables and is_tied and not result.same_matrix(embedding.name, head.name):
        config = with_text_changes(config, tie_word_embeddings=False)
    return result, config if sizes == {plan.vocabulary} else with_text_changes(config, vocab_size=sizes.pop())


def _with_plan_names(adapter: Adapter, plan: Plan, embedding: Linear, head: Linear) -> Adapter:
    """Rename the adapter's modules that transformers calls otherwise than the checkpoint does."""
    body, plain = embedding.name.partition(".")[0], {name.removesuffix(".weight") for name, _ in plan.plain_tensors()}

    def renamed(name: str) -> str:
        module, dot, rest = (name := unwrapped_name(name)).partition(".")
        if (gate := name.replace(*_ATTENTION_GATES)).removesuffix(".weight") in plain:
            return gate
        if module in _BODY_NAMES and body in _BODY_NAMES:
            return f"{body}{dot}{rest}"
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
