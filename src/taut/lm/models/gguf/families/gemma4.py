"""Describe Gemma 4."""

import re
from typing import Any

import numpy as np

from taut.graph.attention import Attend
from taut.graph.steps import Scale
from taut.kernels.device import MAX_HEAD_SIZE
from taut.lm.models.gguf.families.gemma import FINAL_CAP, GELU, NAMES
from taut.lm.models.gguf.families.names import GATE_ABOVE_UP, unbiased
from taut.lm.models.gguf.family import Family, PlannedModel, Setting, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import expert_width, mlp_width
from taut.lm.models.gguf.reader import damaged
from taut.lm.models.gguf.settings import KV_HEADS, Sizes, Windows, rms_epsilon

_SUFFIXES = {"sliding_attention": "_swa", "full_attention": ""}  # Each kind of layer has keys of its own.
_DIVISORS = "rope_freqs.weight"
_STILL = 1e30  # This divisor stops a pair of dimensions from turning.


def _kind(step: Attend) -> str:
    return "sliding_attention" if step.window else "full_attention"


class ListedWindows(Windows):
    """This setting covers windows whose pattern the file must list."""

    def write(self, model: PlannedModel, file: Written) -> None:
        file.keys["attention.sliding_window"] = max(step.window or 1 for step in model.attention)
        file.keys["attention.sliding_window_pattern"] = [bool(step.window) for step in model.attention]


class HeadsByKind(Setting):
    """This setting covers the heads and their RoPE, which differ between the windowed and the global layers."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        queries, kinds, sizes = file.shared_by_layers("attention.head_count"), config["layer_types"], {}
        if kinds[-1] != "full_attention":
            raise file.refuse("attention.sliding_window_pattern", "a last layer without a window")
        for kind, suffix in _SUFFIXES.items():
            size = sizes[kind] = file.integer(f"attention.key_length{suffix}", least=2, most=MAX_HEAD_SIZE)
            for key in (f"attention.value_length{suffix}", f"rope.dimension_count{suffix}"):
                if file.integer(key, size) != size:
                    raise file.refuse(key, f"the keys' length of {size}")
        own = zip(kinds, file.per_layer(KV_HEADS, queries), strict=True)
        layers = [{"head_dim": sizes[kind], "num_key_value_heads": kv} for kind, kv in own]
        table = {str(number): layer for number, layer in enumerate(layers) if layer != layers[0]}
        config.update(layers[0], num_attention_heads=queries, per_layer_config=table)
        divisors = file.take_divisors(_DIVISORS, sizes["full_attention"] // 2)
        turning = int((divisors == 1).sum())
        if (divisors[turning:] < _STILL / 2).any():
            raise damaged(file.path, f"the tensor {_DIVISORS} does not just stop the slowest rotations")
        share = min(1, (turning + 0.25) / len(divisors)) if len(divisors) != 4 * turning else 0.25
        config["rope_parameters"] = {
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": file.number("rope.freq_base_swa", 1e4, above=1),
            },
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": share}
            | {"rope_theta": file.number("rope.freq_base", 1e6, above=1)},
        }

    def write(self, model: PlannedModel, file: Written) -> None:
        file.keys["attention.head_count"] = model.heads.queries
        file.keys[KV_HEADS] = [step.heads.kv for step in model.attention]
        for kind, suffix in _SUFFIXES.items():
            steps = [step for step in model.attention if _kind(step) == kind] or model.attention
            size, rope = steps[0].heads.size, model.rope_of(steps[0])
            assert rope
            if any(step.heads.size != size for step in steps):
                raise model.refuse("heads of several sizes in one kind of layer")
            shares = rope.frequencies / rope.base ** -(np.arange(size // 2) / (size // 2))
            turns = shares > 0
            if rope.factor != 1 or not np.allclose(shares, turns) or (steps[0].window and not turns.all()):
                raise model.refuse("scaled rotations")
            lengths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
            file.keys.update({key + suffix: size for key in lengths} | {f"rope.freq_base{suffix}": float(rope.base)})
            file.tensors[_DIVISORS] = np.where(turns, 1, _STILL)  # The global layers come last.


class SharedLayers(Setting):
    """This setting covers the last layers, which read the KV cache of earlier ones and may have wider MLPs."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        layers = config["num_hidden_layers"]
        shared = file.integer("attention.shared_kv_layers", 0, least=0, most=layers - 1)
        widths = file.per_layer("feed_forward_length")
        is_wide = widths[-1] != widths[0]
        if widths != [widths[0]] * (layers - shared) + [widths[0] * (1 + is_wide)] * shared:
            raise file.refuse("feed_forward_length", "one width, or twice that in the layers that share a KV cache")
        for name in [*file.tensors]:
            if (found := re.match(r"blk\.(\d{1,4})\.attn_(k|v|k_norm)\.", name)) and int(found[1]) >= layers - shared:
                del file.tensors[name]  # The published checkpoints have these, and nothing reads them.
        first_global = config["layer_types"].index("full_attention")
        config.update(num_kv_shared_layers=shared, intermediate_size=widths[0], use_double_wide_mlp=is_wide)
        config["attention_k_eq_v"] = not any(
            f"blk.{first_global}.attn_{own}.weight" in file.tensors for own in ("v", "qkv")
        )

    def write(self, model: PlannedModel, file: Written) -> None:
        own = [step for step in model.attention if not step.shared]
        sources = [step.shared is own[-2:][not step.window] for step in model.attention if step.shared and own[1:]]
        if len(own) < 2 or not all(sources):
            raise model.refuse("other layers with a KV cache than two or more, of which the last two are shared")
        widths = [each.inputs for name, each in model.plan.linears().items() if name.endswith("mlp.down_proj")]
        file.keys["attention.shared_kv_layers"] = len(model.attention) - len(own)
        file.keys["feed_forward_length"] = widths if len({*widths}) > 1 else mlp_width(model)


class LayerEmbeddings(Setting):
    """This setting covers the embedding that each layer has of its own."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config["hidden_size_per_layer_input"] = file.integer("embedding_length_per_layer_input", 0, least=0)
        config["vocab_size_per_layer_input"] = config["vocab_size"]

    def write(self, model: PlannedModel, file: Written) -> None:
        table = model.plan.linears().get("model.embed_tokens_per_layer")
        if table and table.outputs != model.plan.vocabulary:
            raise model.refuse("another vocabulary for the embeddings of its layers")
        file.keys["embedding_length_per_layer_input"] = table.inputs // model.layer_count if table else 0


class ExpertsBesideMlp(Setting):
    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        if count := file.integer("expert_count", 0, least=0):
            config.update(enable_moe_block=True, num_experts=count, top_k_experts=file.integer("expert_used_count"))
            config["moe_intermediate_size"] = file.integer("expert_feed_forward_length")

    def write(self, model: PlannedModel, file: Written) -> None:
        for step in model.plan.mixtures[:1]:
            file.keys.update(expert_count=len(step.experts), expert_used_count=step.chosen)
            file.keys["expert_feed_forward_length"] = expert_width(model)


def _mend(file: Metadata) -> None:
    file.rename_tensors("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale")  # This is Ollama's name.


_NAMES = {
    **NAMES,
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
} | in_layers(
    {
        "self_attn.o_proj": unbiased("attn_output"),
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj.{expert}": GATE_ABOVE_UP,
        "experts.down_proj.{expert}": "ffn_down_exps",
        **{f"experts.{{expert}}.{own}_proj": f"ffn_{own}_exps" for own in ("gate", "up", "down")},
    }
)
_SETTINGS = [Sizes(), rms_epsilon("rms_norm_eps"), GELU, FINAL_CAP, ListedWindows(6), HeadsByKind(), SharedLayers()]
FAMILIES = [
    Family(
        "gemma4",
        {"gemma4_text": "Gemma4ForCausalLM", "gemma4_unified_text": "Gemma4UnifiedForCausalLM"},
        [*_SETTINGS, LayerEmbeddings(), ExpertsBesideMlp()],
        _NAMES,
        steps=(Scale,),
        mend=_mend,
    )
]
