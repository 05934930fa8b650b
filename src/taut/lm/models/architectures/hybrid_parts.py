"""Provide the pieces that the architectures with recurrent layers share."""

from collections.abc import Mapping
from dataclasses import dataclass

from taut.graph.plan import Plan
from taut.graph.recurrent import Convolve
from taut.graph.steps import Function
from taut.graph.values import Value
from taut.kernels.device import CHUNK
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config

MAX_TAPS = CHUNK + 1  # These are the limits of csrc/recurrent/contract.h.
MAX_STATE_SIZE = 1024
# transformers has renamed two kinds of layer, and published configs have either name.
RECURRENT_OR_ATTENTION = {
    "linear_attention": "recurrent",
    "mamba": "recurrent",
    "full_attention": "attention",
    "attention": "attention",
}


def read_layer_kinds(config: Config, key: str, kinds: Mapping[str, str], default: list[str]) -> list[str]:
    """Return the kind of each layer. `kinds` translates the names that the list under `key` may have."""
    if not config.has(key):
        return default
    names = config.values[key]
    is_listed = isinstance(names, list) and len(names) == len(default)
    if not is_listed or not all(isinstance(name, str) and name in kinds for name in names):
        raise config.refuse(key, f"one of {', '.join(kinds)} for each of the {len(default)} layers")
    return [kinds[name] for name in names]


def read_heads_and_groups(config: Config, heads_key: str, groups_key: str) -> tuple[int, int]:
    """Return the number of a recurrent layer's heads, and of the groups in which they share queries and keys."""
    heads, groups = (config.integer(key, most=parts.MAX_HEADS) for key in (heads_key, groups_key))
    if heads % groups:
        raise config.refuse(groups_key, f"a divisor of the {heads} heads of {heads_key}")
    return heads, groups


@dataclass(frozen=True)
class ShortConvolution:
    """These are the settings of the convolution, and of the activation after it, that come before a scan."""

    taps: int
    bias: bool
    function: Function

    @classmethod
    def read(cls, config: Config, taps_key: str, function_key: str = "hidden_act", *, bias: bool) -> "ShortConvolution":
        return cls(config.integer(taps_key, 4, most=MAX_TAPS), bias, parts.read_function(config, function_key, "silu"))

    def apply(self, plan: Plan, x: Value, name: str) -> Value:
        is_fused = self.function == "silu"
        y = plan.apply(Convolve, [x], x.width, name, self.taps, self.bias, is_fused)
        return y if is_fused else plan.activate(self.function, y)
