"""Plan a multi-token prediction (MTP) head, which drafts tokens for speculative decoding.

A head predicts token i + 2 from the model's hidden state at i, after the final norm, and the embedding of token i + 1.
It normalizes both, joins them with the embedding first, and projects them to the hidden size. The rest is a model of
the same architecture with one layer, so the architecture's own function plans it. The sources are `MtpModel` in
transformers, and deepseek_mtp.py, qwen3_5_mtp.py and nemotron_h_mtp.py in vLLM.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from taut.graph.plan import Plan
from taut.graph.steps import Embed, Normalize
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import find_architecture, parts
from taut.lm.models.config import Config
from taut.lm.models.wrappers import text_config

EMBEDDING_NORM, HIDDEN_NORM, JOINING = "model.enorm", "model.hnorm", "model.eh_proj"


@dataclass(frozen=True)
class HeadForm:
    """A form says how one family's head differs from its model."""

    changes: Mapping[str, Any]  # These turn the model's config into that of the head's layers.
    # Gives the plan's prefix for each of the checkpoint's. The first that matches applies.
    prefixes: Mapping[str, str]

    def own_name(self, stored: str) -> str | None:
        """Return the plan's name for a tensor of a checkpoint, or None if that is no part of the head."""
        found = next((prefix for prefix in self.prefixes if stored.startswith(prefix)), None)
        return found and self.prefixes[found] + stored.removeprefix(found)


def _joining_prefixes(layer: str) -> dict[str, str]:
    return {f"{layer}.{own.removeprefix('model.')}.": f"{own}." for own in (EMBEDDING_NORM, HIDDEN_NORM, JOINING)}


def _deepseek_form(config: Config) -> HeadForm:
    layer = f"model.layers.{len(parts.read_layers(config))}"
    return HeadForm(
        {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": None},
        _joining_prefixes(layer) | {f"{layer}.shared_head.norm.": "model.norm.", f"{layer}.": "model.layers.0."},
    )


def _qwen_form(config: Config) -> HeadForm:
    modules = {"pre_fc_norm_embedding": EMBEDDING_NORM, "pre_fc_norm_hidden": HIDDEN_NORM, "fc": JOINING}
    modules |= {"norm": "model.norm", "layers.0": "model.layers.0"}
    return HeadForm(
        {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": [], "decoder_sparse_step": 1},
        {f"mtp.{stored}.": f"{own}." for stored, own in modules.items()},
    )


def _nemotron_form(config: Config) -> HeadForm:
    """Return the form of the releases, whose heads have a layer of attention and one of experts."""
    config.choice("mtp_hybrid_override_pattern", ["*E"], "*E")
    return HeadForm(
        {"layer_types": ["full_attention", "moe"]},
        _joining_prefixes("mtp.layers.0")
        | {"mtp.layers.1.final_layernorm.": "model.norm_f."}
        | {f"mtp.layers.{layer}.": f"model.layers.{layer}." for layer in (0, 1)},
    )


_FORMS: dict[str, Callable[[Config], HeadForm]] = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _deepseek_form),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _qwen_form),
    "nemotron_h": _nemotron_form,
}


def head_form(config: Config) -> HeadForm:
    text = text_config(config)
    return _FORMS[text.choice("model_type", [*_FORMS])](text)


def plan_head(config: Config, weights: Weights) -> Plan:
    """Plan a head, without the embedding and the output matrix, which are the model's.

    Its inputs are its last two buffers: the next token's embedding, and the hidden state. Its result is a hidden state.
    """
    plan = find_architecture(config)(text_config(config).changed(**head_form(config).changes), weights)
    embed, *layers, final_norm, _ = plan.steps
    assert isinstance(embed, Embed)
    assert isinstance(final_norm, Normalize)
    width, plan.steps = embed.table.inputs, []
    normed = plan.new_value(width), plan.new_value(width)
    plan.linear(_joined(plan, *normed), Linear(JOINING, "other", width, 2 * width))
    plan.steps[-1] = replace(plan.steps[-1], outputs=embed.outputs)
    norms = [
        replace(final_norm, name=name, inputs=(plan.new_value(width),), outputs=(output,))
        for name, output in zip((EMBEDDING_NORM, HIDDEN_NORM), normed, strict=True)
    ]
    plan.steps = [*norms, *plan.steps, *layers, final_norm]
    return plan


def _joined(plan: Plan, left: Value, right: Value) -> Value:
    """Concatenate two values of one width. Each is repeated, and zeroed in the other's half."""
    twice, ones, zeros = [*range(left.width)] * 2, (1.0,) * left.width, (0.0,) * left.width
    return plan.add(
        plan.scale(plan.gather(left, twice), ones + zeros), plan.scale(plan.gather(right, twice), zeros + ones)
    )
