"""Describe Gemma 2 and Gemma 3."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from taut.lm.models.gguf.families.names import DECODER, POST_NORMS
from taut.lm.models.gguf.family import Family, PlannedModel, Setting, Tensor, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import ATTENTION_BIAS, Activation, Key, Windows, decoder, final_cap

# Ollama keeps a model's template in a file of its own, in Go's language. This one writes the same turns.
_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for message in messages[1 if system else 0:] %}"
    "{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\n' }}"
    "{{ (system if loop.first else '') + message.content | trim + '<end_of_turn>\n' }}{% endfor %}"
    "{{ '<start_of_turn>model\n' if add_generation_prompt else '' }}"
)


@dataclass(frozen=True)
class QueryScalar(Setting):
    """This setting covers the divisor of attention scores.

    No file has it, and llama.cpp knows the largest model by its layers.
    """

    largest_layers: int
    is_in_norm: bool = False  # An export can move any other divisor into the queries' norm.

    def _usual(self, layers: int, hidden: int, heads: int, size: int) -> int:
        return hidden // heads if layers == self.largest_layers else size

    def ratio(self, model: PlannedModel) -> float:
        """Return the model's scale for attention scores, divided by llama.cpp's."""
        usual = self._usual(model.layer_count, model.embed.table.inputs, model.heads.queries, model.heads.size)
        return float(model.attention[0].scale / usual**-0.5)

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim")
        config["query_pre_attn_scalar"] = self._usual(*(config[key] for key in keys))

    def write(self, model: PlannedModel, file: Written) -> None:
        if not self.is_in_norm and not math.isclose(self.ratio(model), 1):
            raise model.refuse("its own scale for attention scores")


class Caps(Setting):
    """This setting covers Gemma 2's soft caps, which llama.cpp always applies."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config["attn_logit_softcapping"] = file.number("attn_logit_softcapping", 50.0)
        config["final_logit_softcapping"] = file.number("final_logit_softcapping", 30.0)

    def write(self, model: PlannedModel, file: Written) -> None:
        scores, logits = model.attention[0].cap, final_cap(model)
        if not scores or not logits:
            raise model.refuse("scores or logits without a soft cap")
        file.keys.update(attn_logit_softcapping=float(scores), final_logit_softcapping=float(logits))


def _mend_gemma3(file: Metadata) -> None:
    """Complete a file of Ollama's, which leaves several of Gemma 3's values to its own code."""
    own_keys = ("mm.tokens_per_image", "rope.local.freq_base", "rope.global.freq_base", "vision.block_count")
    if not any(map(file.has, own_keys)) and file.has("attention.layer_norm_rms_epsilon"):
        return
    file.rename("rope.global.freq_base", "rope.freq_base")
    file.rename("rope.local.freq_base", "rope.freq_base_swa")
    usual = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "tokenizer.chat_template": _TEMPLATE}
    if file.integer("block_count") in (34, 48, 62):  # These are the models of 4B, 12B and 27B.
        usual |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    if file.integer("block_count") == 26:  # The converter once gave the 1B model Gemma 2's soft cap.
        file.values.pop("final_logit_softcapping", None)
    file.values = usual | file.values


def _scaled_queries(model: PlannedModel, gain: np.ndarray) -> np.ndarray:
    return np.asarray(gain * _GEMMA3_SCALAR.ratio(model))


GELU = Activation("gelu_pytorch_tanh", "hidden_activation")
FINAL_CAP = Key("final_logit_softcapping", "final_logit_softcapping", float, optional=True, of=final_cap)
NAMES = DECODER | POST_NORMS | in_layers({"pre_feedforward_layernorm": "ffn_norm"})
_GEMMA3_SCALAR = QueryScalar(62, is_in_norm=True)
FAMILIES = [
    Family(
        "gemma2",
        {"gemma2": "Gemma2ForCausalLM"},
        [*decoder(), GELU, Caps(), Windows(2, default=4096), QueryScalar(46), Rotation()],
        NAMES,
    ),
    Family(
        "gemma3",
        {"gemma3_text": "Gemma3ForCausalLM"},
        [
            *decoder(),
            GELU,
            ATTENTION_BIAS,
            FINAL_CAP,
            Windows(6),
            _GEMMA3_SCALAR,
            Rotation(has_factor=False, window_base=1e4),
        ],
        NAMES | in_layers({"self_attn.q_norm": Tensor("attn_q_norm", to_file=_scaled_queries)}),
        mend=_mend_gemma3,
    ),
]
