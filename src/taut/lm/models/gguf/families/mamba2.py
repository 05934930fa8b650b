"""Describe Mamba-2."""

from taut.graph.recurrent import Convolve, StateSpace
from taut.lm.models.gguf.families import recurrence
from taut.lm.models.gguf.family import Family, in_layers
from taut.lm.models.gguf.settings import SILU, Sizes, rms_epsilon

FAMILIES = [
    Family(
        "mamba2",
        {"mamba2": "Mamba2ForCausalLM"},
        [
            Sizes(),
            rms_epsilon("layer_norm_epsilon"),
            SILU,
            recurrence.ScanSizes("num_heads", "n_groups", "state_size", "head_dim", "conv_kernel"),
            recurrence.ConvolutionBias("use_conv_bias"),
            recurrence.Expansion("expand"),
        ],
        {"backbone.embeddings": "token_embd", "backbone.embedding": "token_embd"}
        | {"backbone.norm_f": "output_norm", "lm_head": "output"}
        | in_layers({"norm": "attn_norm", **recurrence.mamba_layer("mixer")}, "backbone.layers"),
        (Convolve, StateSpace),
    )
]
