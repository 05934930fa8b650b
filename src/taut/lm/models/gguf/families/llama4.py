"""Describe Llama 4."""

from typing import Any

from taut.graph.attention import QueryGrowth
from taut.graph.steps import Gather
from taut.lm.models.gguf.families.llama import EveryFourthUnrotated
from taut.lm.models.gguf.families.names import DECODER, experts, mlp
from taut.lm.models.gguf.family import Family, PlannedModel, Setting, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import expert_width, mixture_of, mlp_width
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import ATTENTION_BIAS, Activation, AttentionHeads, Sizes, rms_epsilon

_CHUNK, _GROWTH = 8192, QueryGrowth(0.1, 8192, 1)
_MAVERICK_EXPERTS = 128  # llama.cpp knows the model without norms on its queries and keys by this number.


class PublishedAttention(Setting):
    """This setting covers the chunks, the growth of the queries and their norm.

    No file has them, and llama.cpp takes the releases'.
    """

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        for key in ("attention.sliding_window", "attention.chunk_size"):
            if file.integer(key, _CHUNK, least=0) != _CHUNK:
                raise file.refuse(key, f"{_CHUNK}, as in every release of Llama 4")
        config["use_qk_norm"] = file.flag("use_qk_norm", file.integer("expert_count") != _MAVERICK_EXPERTS)

    def write(self, model: PlannedModel, file: Written) -> None:
        for step in model.attention:
            if (step.chunk, step.query_growth) != ((_CHUNK, None) if model.rope_of(step) else (None, _GROWTH)):
                raise model.refuse("its own length of chunks, or its own growth of the queries")
        if model.config.flag("use_qk_norm", True) == (len(mixture_of(model).experts) == _MAVERICK_EXPERTS):
            raise model.refuse("a use_qk_norm that differs from the release with its number of experts")


class InterleavedExperts(Setting):
    """This setting covers experts in the last layer of each period, and a wider MLP in the others."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config.update(
            interleave_moe_layer_step=file.integer("interleave_moe_layer_step"),
            num_local_experts=file.integer("expert_count"),
            num_experts_per_tok=file.integer("expert_used_count"),
            intermediate_size=file.integer("expert_feed_forward_length"),
            intermediate_size_mlp=file.integer("feed_forward_length"),
        )

    def write(self, model: PlannedModel, file: Written) -> None:
        first, layers = mixture_of(model), [step.router.layer or 0 for step in model.plan.mixtures]
        if layers != [*range(layers[0], model.layer_count, layers[0] + 1)]:
            raise model.refuse("its own pattern of layers with experts")
        file.keys.update(
            interleave_moe_layer_step=layers[0] + 1,
            expert_count=len(first.experts),
            expert_used_count=first.chosen,
            expert_feed_forward_length=expert_width(model),
            feed_forward_length=mlp_width(model),
        )


_NAMES = {**experts("feed_forward"), **mlp("feed_forward"), **mlp("feed_forward.shared_expert", "_shexp")}
_BASICS = [Sizes(), AttentionHeads(), rms_epsilon("rms_norm_eps"), Activation(), ATTENTION_BIAS]
FAMILIES = [
    Family(
        "llama4",
        {"llama4_text": "Llama4ForCausalLM"},
        [
            *_BASICS,
            InterleavedExperts(),
            EveryFourthUnrotated(),
            PublishedAttention(),
            Rotation(5e5, has_divisors=True),
        ],
        DECODER | in_layers({**_NAMES, "feed_forward.router": "ffn_gate_inp"}),
        steps=(Gather,),
        pre_tokenizer="llama4",
    )
]
