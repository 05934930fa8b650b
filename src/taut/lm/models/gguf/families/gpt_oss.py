"""Describe gpt-oss."""

import math
import warnings
from typing import Any

import numpy as np

from taut.errors import ModelError, TautWarning
from taut.graph.attention import Rope
from taut.graph.steps import ClampedSwiglu, Gather
from taut.lm.models.gguf.families.names import DECODER
from taut.lm.models.gguf.family import Family, PlannedModel, Tensor, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import Mixture
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import ATTENTION_BIAS, Only, Windows, decoder
from taut.lm.models.rope import read_rope, rope_settings

_TRUNCATE = "rope.scaling.yarn_truncate"


class UnroundedYarn(Rotation):
    """This YaRN blends between exact bounds, which older files do not record. llama.cpp rounds them to whole pairs."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        if file.get("rope.scaling.type") == "yarn":
            file.values.setdefault(_TRUNCATE, False)
        super().read(file, config)

    def _write_scaling(self, model: PlannedModel, file: Written, rope: Rope) -> float:
        rounded = rope_settings(model.config).changed(truncate=True)
        usual = read_rope(rounded, model.heads.size, model.config.integer("max_position_embeddings", 131072))
        is_alike = usual.yarn and math.isclose(usual.factor, rope.factor)
        if is_alike:
            file.keys[_TRUNCATE] = bool(rope.yarn)
        if is_alike and not rope.yarn:
            problem = f"llama.cpp rounds the bounds of {model.name}'s YaRN, as it does for every gpt-oss"
            warnings.warn(f"{problem}, so its logits will differ from the model's.", TautWarning, stacklevel=3)
        return super()._write_scaling(model, file, usual if is_alike else rope)


def _mend(file: Metadata) -> None:
    """Give a file of Ollama's the names and keys of llama.cpp's."""
    if file.has_tensor("blk.{layer}.ffn_gate_up_exps.weight"):
        raise ModelError(
            f"{file.path} joins its experts' gate and up matrices in an early way that taut does not read. "
            "Download the model again."
        )
    if not file.has_tensor("blk.{layer}.attn_out.weight"):
        return
    for part in ("weight", "bias"):
        file.rename_tensors(f"attn_out.{part}", f"attn_output.{part}")
    file.rename_tensors("attn_sinks", "attn_sinks.weight")
    file.rename_tensors("ffn_norm.weight", "post_attention_norm.weight")
    file.values = {"rope.scaling.type": "yarn"} | file.values | {"tokenizer.ggml.pre": "gpt-4o"}


def _alternate(name: str, first: int) -> Tensor:
    return Tensor(name, rows=lambda _, count: np.arange(first, count, 2))


_NAMES = DECODER | in_layers(
    {
        "self_attn.o_proj": Tensor("attn_output", bias="required"),
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj.{expert}": [_alternate("ffn_gate_exps", 0), _alternate("ffn_up_exps", 1)],
        "mlp.experts.down_proj.{expert}": "ffn_down_exps",
    }
)
_SWIGLU = [Only("swiglu_limit", (7.0,)), Only("swiglu_alpha", (1.702,))]
FAMILIES = [
    Family(
        "gpt-oss",
        {"gpt_oss": "GptOssForCausalLM"},
        [*decoder(), ATTENTION_BIAS, Mixture(), *_SWIGLU, Windows(2, default=128), UnroundedYarn(1.5e5)],
        _NAMES,
        steps=(Gather, ClampedSwiglu),
        ties_head=False,
        other_names=("gptoss",),
        mend=_mend,
    )
]
