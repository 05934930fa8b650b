"""Describe Qwen2 and Qwen3, with the text models of Qwen2.5-VL and Qwen3-VL."""

from taut.lm.models.gguf.families.names import DECODER, experts
from taut.lm.models.gguf.family import Family, Tensor, in_layers
from taut.lm.models.gguf.mixtures import Mixture
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import ATTENTION_BIAS, Activation, Fixed, IgnoredWindow, UsualScale, decoder

_BASICS = [*decoder(), Activation(), IgnoredWindow(), UsualScale()]
_NAMES = DECODER | in_layers({"self_attn.o_proj": Tensor("attn_output", bias="refused"), **experts()})
_MIXTURE = [Mixture("num_experts", "moe_intermediate_size"), Fixed({"norm_topk_prob": True})]

# On text, the rotations of the models that see images are the plain ones.
FAMILIES = [
    Family(
        "qwen2",
        {"qwen2": "Qwen2ForCausalLM"},
        [*_BASICS, Rotation()],
        DECODER,
        other_names=("qwen2vl", "qwen25vl"),
        pre_tokenizer="qwen2",
    ),
    Family(
        "qwen3",
        {"qwen3": "Qwen3ForCausalLM", "qwen3_vl_text": "Qwen3VLTextModel"},
        [*_BASICS, ATTENTION_BIAS, Rotation()],
        _NAMES,
        other_names=("qwen3vl",),
        pre_tokenizer="qwen2",
    ),
    Family(
        "qwen3moe",
        {"qwen3_moe": "Qwen3MoeForCausalLM", "qwen3_vl_moe_text": "Qwen3VLMoeTextModel"},
        [*_BASICS, ATTENTION_BIAS, *_MIXTURE, Rotation()],
        _NAMES,
        other_names=("qwen3vlmoe",),
        pre_tokenizer="qwen2",
    ),
]
