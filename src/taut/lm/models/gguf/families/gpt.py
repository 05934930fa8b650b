"""Describe GPT-2 and GPT-NeoX."""

import numpy as np

from taut.lm.models.gguf.family import Family, PlannedModel, Tensor, in_layers
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import Activation, Key, UsualScale, decoder


def _by_kind(model: PlannedModel, count: int) -> np.ndarray:
    """Put all queries first, then the keys, then the values. A checkpoint has each head's three together."""
    return np.arange(count).reshape(-1, 3, model.heads.size).swapaxes(0, 1).ravel()


_GPT2_LAYER = {
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_NEOX_LAYER: dict[str, str | Tensor] = {
    "input_layernorm": "attn_norm",
    "attention.query_key_value": Tensor("attn_qkv", rows=_by_kind, bias="required"),
    "attention.dense": Tensor("attn_output", bias="required"),
    "post_attention_layernorm": "ffn_norm",
    "mlp.dense_h_to_4h": "ffn_up",
    "mlp.dense_4h_to_h": "ffn_down",
}
FAMILIES = [
    Family(
        "gpt2",
        {"gpt2": "GPT2LMHeadModel"},
        [*decoder("layer_norm_epsilon", "n_inner"), Activation("gelu_new", "activation_function"), UsualScale()],
        {"transformer.wte": "token_embd", "transformer.wpe": "position_embd", "transformer.ln_f": "output_norm"}
        | {"lm_head": "output"}
        | in_layers(_GPT2_LAYER, "transformer.h"),
        pre_tokenizer="gpt-2",
    ),
    Family(
        "gptneox",
        {"gpt_neox": "GPTNeoXForCausalLM"},
        [
            *decoder("layer_norm_eps"),
            Activation("gelu"),
            UsualScale(),
            Key("use_parallel_residual", "use_parallel_residual", bool, default=True),
            Rotation(is_partial=True),
        ],
        {"gpt_neox.embed_in": "token_embd", "gpt_neox.final_layer_norm": "output_norm"}
        | {"embed_out": "output", "lm_head": "output"}
        | in_layers(_NEOX_LAYER, "gpt_neox.layers"),
        ties_head=False,
        pre_tokenizer="olmo",
    ),
]
