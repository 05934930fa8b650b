"""Define the steps with recurrent state: a short convolution, the gated delta rule, and Mamba-2's state space.

Their docstrings give the recurrences, token by token. Each starts from zeros at position 0. The kernels compute the
same in chunks, and taut.lm.state.recurrent keeps their state.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from taut.graph.steps import Properties, Step
from taut.graph.weights import Weights
from taut.kernels.program import Record, floats
from taut.store.dtypes import widen

PANEL = 16  # A matrix is stored in panels of this many columns. It must equal kPanel of csrc/recurrent/contract.h.


@dataclass(frozen=True)
class Recurrent(Step):
    """A recurrent step remembers a fixed number of floats for each sequence."""

    name: str

    properties = Properties("own", has_state=True)

    @property
    @abstractmethod
    def carried_floats(self) -> int:
        """Return the size of what the step carries from one chunk to the next."""

    @property
    @abstractmethod
    def token_floats(self) -> int:
        """Return how much the step keeps of each token of the open chunk."""


@dataclass(frozen=True)
class Convolve(Recurrent):
    """This step is a depthwise causal convolution, with the weight [channel][1][tap].

    y[t, c] = bias[c] + sum over j of weight[c, 0, j] * x[t - (taps - 1) + j, c], followed by SiLU if `silu` is set.
    """

    taps: int
    bias: bool
    silu: bool

    properties = Recurrent.properties

    @property
    def channels(self) -> int:
        return self.inputs[0].width

    def record(self, weights: Weights) -> Record:
        weight = widen(weights.tensor(f"{self.name}.weight", self.channels, 1, self.taps))
        arrays = {"weight": floats(weight[:, 0].T)}  # The kernel reads [tap][channel].
        if self.bias:
            arrays["bias"] = weights.vector(f"{self.name}.bias", self.channels)
        return Record("convolve", {"taps": self.taps, "silu": int(self.silu)}, arrays)

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        bias = {f"{self.name}.bias": (self.channels,)} if self.bias else {}
        return {f"{self.name}.weight": (self.channels, 1, self.taps), **bias}

    @property
    def carried_floats(self) -> int:
        return (self.taps - 1) * self.channels

    @property
    def token_floats(self) -> int:
        return self.channels


@dataclass(frozen=True)
class Scan(Recurrent):
    """A scan keeps a decaying matrix S of [key_size][value_size] for each head.

    Consecutive heads form a group, which shares its queries and keys. Every input lies head after head.
    """

    heads: int
    groups: int
    key_size: int
    value_size: int

    properties = Recurrent.properties

    def _record(self, kind: str, weights: Weights) -> Record:
        numbers = {"heads": self.heads, "groups": self.groups, "key_size": self.key_size, "value_size": self.value_size}
        rates = np.exp(weights.vector(f"{self.name}.A_log", self.heads))
        arrays = {"rates": rates, "step_bias": weights.vector(f"{self.name}.dt_bias", self.heads)}
        return Record(kind, {**numbers}, arrays)

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        return {f"{self.name}.{part}": (self.heads,) for part in ("A_log", "dt_bias")}

    @property
    def padded_size(self) -> int:
        """Return the size of a value in the state, which holds whole panels."""
        return -(-self.value_size // PANEL) * PANEL

    @property
    def carried_floats(self) -> int:
        return self.heads * self.key_size * self.padded_size

    @property
    def token_floats(self) -> int:
        return self.groups * self.key_size + self.heads * (self.padded_size + 1)


@dataclass(frozen=True)
class DeltaRule(Scan):
    """This step is gated DeltaNet (Yang et al., 2024). Its inputs are q, k, v, and the gates a and b of each head.

    With unit(x) = x / sqrt(sum(x * x) + 1e-6), each token does this in each head:

        q, k = unit(q) / sqrt(key_size), unit(k)
        S = S * exp(-exp(A_log) * softplus(a + dt_bias))
        S = S + outer(k, strength * sigmoid(b) * (v - k @ S))
        y = q @ S
    """

    strength: float = 1.0

    properties = Recurrent.properties

    def record(self, weights: Weights) -> Record:
        record = self._record("delta_rule", weights)
        record.numbers["strength"] = self.strength
        return record


@dataclass(frozen=True)
class StateSpace(Scan):
    """This step is Mamba-2 (Dao and Gu, 2024). Its inputs are x, B, C, and the time step dt of each head.

    `key_size` is the size of the state, and `value_size` that of a head. Each token does this in each head:

        dt = clip(softplus(dt + dt_bias), *limits)
        S = S * exp(-exp(A_log) * dt) + outer(B, dt * x)
        y = C @ S + D * x
    """

    limits: tuple[float, float] = (0.0, math.inf)

    properties = Recurrent.properties

    def record(self, weights: Weights) -> Record:
        record = self._record("state_space", weights)
        least, most = (min(limit, float(np.finfo(np.float32).max)) for limit in self.limits)
        record.numbers |= {"least_step": least, "most_step": most}
        record.arrays["skip"] = weights.vector(f"{self.name}.D", self.heads)
        return record

    @property
    def plain_tensors(self) -> Mapping[str, tuple[int, ...]]:
        return {**super().plain_tensors, f"{self.name}.D": (self.heads,)}
