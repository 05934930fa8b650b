"""Provide the tensor names that several families share."""

from taut.lm.models.gguf.family import Names, Tensor, in_layers
from taut.lm.models.gguf.orders import paired, section

DECODER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"} | in_layers(
    {
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }
)
PAIRED_DECODER = DECODER | in_layers(
    {"self_attn.q_proj": Tensor("attn_q", rows=paired), "self_attn.k_proj": Tensor("attn_k", rows=paired)}
)
POST_NORMS = in_layers(
    {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
)
GATE_ABOVE_UP = [Tensor("ffn_gate_exps", rows=section(0)), Tensor("ffn_up_exps", rows=section(1))]


def unbiased(name: str) -> Tensor:
    return Tensor(name, bias="refused")


def mlp(module: str, suffix: str = "") -> Names:
    """Return the names, within a layer, of a gated MLP. A shared expert's have the suffix "_shexp"."""
    return {f"{module}.{own}_proj": f"ffn_{own}{suffix}" for own in ("gate", "up", "down")}


def experts(block: str = "mlp", matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")) -> Names:
    """Return the names, within a layer, of experts that are stored one by one or as transformers' stacks."""
    stacks = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
    return {
        f"{block}.gate": "ffn_gate_inp",
        **{f"{block}.experts.{{expert}}.{own}": name for own, name in zip(matrices, stacks, strict=True)},
        f"{block}.experts.gate_up_proj.{{expert}}": GATE_ABOVE_UP,
        f"{block}.experts.down_proj.{{expert}}": "ffn_down_exps",
    }
