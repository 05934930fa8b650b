"""Describe Llama, Mistral, Mixtral, Ministral 3, SmolLM3 and Phi-3."""

from typing import Any

from taut.lm.models.gguf.families.names import DECODER, PAIRED_DECODER, experts
from taut.lm.models.gguf.family import Family, PlannedModel, Setting, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import Mixture
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import ATTENTION_BIAS, MLP_BIAS, Activation, IgnoredWindow, UsualScale, decoder

ROTATION = Rotation(has_divisors=True, has_longrope=True)
_BASICS = [*decoder(), Activation(), IgnoredWindow(), UsualScale()]
_TRAINED = "rope.scaling.original_context_length"


class QueryGrowth(Setting):
    """This setting covers Ministral 3's factor on the queries, which grows with each multiple of the trained length."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        file.rename("rope.scaling_beta", "attention.temperature_scale")  # This is Ollama's name.
        if not file.get("attention.temperature_scale"):
            config.update(model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=None)
            return
        config["sliding_window"] = None
        config["rope_parameters"] |= {
            "llama_4_scaling_beta": file.number("attention.temperature_scale"),
            "original_max_position_embeddings": file.integer(_TRAINED),
        }

    def write(self, model: PlannedModel, file: Written) -> None:
        if growth := model.attention[0].query_growth:
            file.keys.update({"attention.temperature_scale": float(growth.beta), _TRAINED: growth.period})


class EveryFourthUnrotated(Setting):
    """This setting covers SmolLM3's layers without RoPE. llama.cpp has only the published pattern."""

    def _usual(self, layers: int) -> list[int]:
        return [int((number + 1) % 4 > 0) for number in range(layers)]

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        is_listed = file.has("attention.rope_pattern")
        layers = config["num_hidden_layers"]
        config["no_rope_layers"] = (
            [*map(int, file.per_layer("attention.rope_pattern"))] if is_listed else self._usual(layers)
        )

    def write(self, model: PlannedModel, file: Written) -> None:
        if [int(bool(model.rope_of(step))) for step in model.attention] != self._usual(model.layer_count):
            raise model.refuse("its own pattern of layers without rotations")


def _mend_llama(file: Metadata) -> None:
    tokens = file.get("tokenizer.ggml.tokens")
    is_llama3 = isinstance(tokens, list) and tokens[128009:128010] == ["<|eot_id|>"]
    if is_llama3 and file.get("tokenizer.ggml.pre", "default") == "default":  # The first files of Llama 3 name none.
        file.values["tokenizer.ggml.pre"] = "llama-bpe"


FAMILIES = [
    Family(
        "llama",
        {
            "llama": "LlamaForCausalLM",
            "ministral": "MinistralForCausalLM",
            "mistral": "MistralForCausalLM",
            "mixtral": "MixtralForCausalLM",
        },
        [*_BASICS, ATTENTION_BIAS, MLP_BIAS, Mixture(model_type=("mixtral", "MixtralForCausalLM")), ROTATION],
        PAIRED_DECODER | in_layers({**experts("block_sparse_moe", ("w1", "w3", "w2")), **experts()}),
        mend=_mend_llama,
    ),
    Family(
        "mistral3",
        {"ministral3": "Ministral3ForCausalLM"},
        [*_BASICS, ROTATION, QueryGrowth()],
        PAIRED_DECODER,
        pre_tokenizer="tekken",
    ),
    Family(
        "smollm3",
        {"smollm3": "SmolLM3ForCausalLM"},
        [*_BASICS, ATTENTION_BIAS, Rotation(), EveryFourthUnrotated()],
        PAIRED_DECODER,
    ),
    Family(
        "phi3",
        {"phi3": "Phi3ForCausalLM"},
        [
            *decoder(),
            Activation(),
            IgnoredWindow(is_read=True),
            UsualScale(),
            Rotation(is_partial=True, has_longrope=True),
        ],
        DECODER | in_layers({"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}),
    ),
]
