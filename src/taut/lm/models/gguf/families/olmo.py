"""Describe OLMo 3. A file of OLMo 2 is one without windows."""

import math

from taut.lm.models.gguf.families.names import DECODER, POST_NORMS
from taut.lm.models.gguf.family import Family
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import ATTENTION_BIAS, Activation, UsualScale, Windows, decoder
from taut.lm.models.rope import yarn_gain


def _mend(file: Metadata) -> None:
    """Drop YaRN's own factor from where Ollama writes it. In llama.cpp's files, that key holds a further factor."""
    usual = yarn_gain(file.number("rope.scaling.factor", 1.0, above=-1e-30))
    if math.isclose(file.number("rope.scaling.attn_factor", 1.0), usual, rel_tol=1e-5):
        file.values.pop("rope.scaling.attn_factor", None)


FAMILIES = [
    Family(
        "olmo2",
        {"olmo3": "Olmo3ForCausalLM"},
        [*decoder(), ATTENTION_BIAS, Activation(), Windows(4), UsualScale(), Rotation(window_base=0)],
        DECODER | POST_NORMS,
        ties_head=False,
        other_names=("olmo3",),
        mend=_mend,
        pre_tokenizer="dbrx",
    )
]
