"""Plan what follows the projections of a gated DeltaNet layer, which Qwen3.5, Qwen3-Next and OLMo Hybrid share."""

from collections.abc import Sequence
from dataclasses import dataclass

from taut.graph.plan import Plan
from taut.graph.recurrent import DeltaRule
from taut.graph.values import Value
from taut.lm.models.architectures.hybrid_parts import MAX_STATE_SIZE, ShortConvolution, read_heads_and_groups
from taut.lm.models.config import Config


@dataclass(frozen=True)
class DeltaNet:
    """These are the settings of a gated DeltaNet layer."""

    heads: int
    groups: int  # Each has one query and one key.
    key_size: int
    value_size: int
    convolution: ShortConvolution
    epsilon: float
    strength: float

    @classmethod
    def read(cls, config: Config, epsilon: float, strength: float = 1.0) -> "DeltaNet":
        heads, groups = read_heads_and_groups(config, "linear_num_value_heads", "linear_num_key_heads")
        keys, values = (config.integer(f"linear_{part}_head_dim", most=MAX_STATE_SIZE) for part in ("key", "value"))
        convolution = ShortConvolution.read(config, "linear_conv_kernel_dim", bias=False)
        return cls(heads, groups, keys, values, convolution, epsilon, strength)

    @property
    def widths(self) -> tuple[int, int, int]:
        """Return the widths of the queries, the keys and the values."""
        return self.groups * self.key_size, self.groups * self.key_size, self.heads * self.value_size

    def recall(self, plan: Plan, inputs: Sequence[Value], gate: Value, name: str, norm: str) -> Value:
        """Run the delta rule on q, k, v, a and b. Return its output, normalized in each head and then gated."""
        sizes = (self.heads, self.groups, self.key_size, self.value_size)
        y = plan.apply(DeltaRule, inputs, gate.width, name, *sizes, self.strength)
        return plan.activate("silu", gate, plan.rms_norm(y, f"{name}.{norm}", self.epsilon, size=self.value_size))
