"""Provide the settings and tensors that the families with recurrent layers share."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from taut.graph.recurrent import Convolve, Scan, StateSpace
from taut.lm.models.gguf.families.names import unbiased
from taut.lm.models.gguf.family import Names, PlannedModel, Setting, Tensor, Written
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.settings import KV_HEADS, AttentionHeads


class SomeAttention(AttentionHeads):
    """This setting covers heads in the attention layers. The file lists no KV heads for the other layers."""

    def write(self, model: PlannedModel, file: Written) -> None:
        if not model.attention:
            raise model.refuse("no attention layer")
        super().write(model, file)
        file.keys[KV_HEADS] = [model.heads.kv * attends for attends in model.layers_with("key")]


@dataclass(frozen=True)
class LayerKinds(Setting):
    """This setting covers the config's names for the layers with attention, and for the others."""

    attention: str
    other: str

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config["layer_types"] = [self.attention if heads else self.other for heads in file.per_layer(KV_HEADS, 1)]

    def write(self, model: PlannedModel, file: Written) -> None:
        pass


def scan_of(model: PlannedModel) -> Scan:
    return next(step for step in model.plan.steps if isinstance(step, Scan))


def has_scan(model: PlannedModel) -> bool:
    return any(isinstance(step, Scan) for step in model.plan.steps)


def convolution_of(model: PlannedModel) -> Convolve:
    return next(step for step in model.plan.steps if isinstance(step, Convolve))


@dataclass(frozen=True)
class ScanSizes(Setting):
    """This setting covers the sizes of a scan and of the convolution before it.

    The fields name their keys in the config.
    """

    heads: str
    groups: str
    key_size: str
    value_size: str
    taps: str

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        heads, inner = file.integer("ssm.time_step_rank"), file.integer("ssm.inner_size")
        if inner % heads:
            raise file.refuse("ssm.inner_size", f"a multiple of the {heads} heads of ssm.time_step_rank")
        config.update({self.heads: heads, self.groups: file.integer("ssm.group_count")})
        config.update({self.key_size: file.integer("ssm.state_size"), self.value_size: inner // heads})
        config[self.taps] = file.integer("ssm.conv_kernel")

    def write(self, model: PlannedModel, file: Written) -> None:
        if not has_scan(model):
            raise model.refuse("no recurrent layer")
        scan = scan_of(model)
        if isinstance(scan, StateSpace) and scan.limits != (0, math.inf):
            raise model.refuse("limits on its time steps")
        sizes = {"conv_kernel": convolution_of(model).taps, "state_size": scan.key_size, "group_count": scan.groups}
        sizes |= {"time_step_rank": scan.heads, "inner_size": scan.heads * scan.value_size}
        file.keys.update({f"ssm.{name}": size for name, size in sizes.items()})


@dataclass(frozen=True)
class ConvolutionBias(Setting):
    """This setting covers the bias of Mamba-2's convolution. llama.cpp always adds one, so an export may have zeros."""

    own: str

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config[self.own] = file.has_tensor("blk.{layer}.ssm_conv1d.bias")

    def write(self, model: PlannedModel, file: Written) -> None:
        if not (step := convolution_of(model)).bias:
            for layer in np.flatnonzero(model.layers_with("qkv")):
                file.tensors[f"blk.{layer}.ssm_conv1d.bias"] = np.zeros(step.channels)


@dataclass(frozen=True)
class Expansion(Setting):
    """This setting covers the width of a Mamba-2 layer, which the config gives as a multiple of the hidden size."""

    own: str

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config[self.own], rest = divmod(file.integer("ssm.inner_size"), config["hidden_size"])
        if rest:
            raise file.refuse("ssm.inner_size", f"a multiple of the hidden size of {config['hidden_size']}")

    def write(self, model: PlannedModel, file: Written) -> None:
        pass


def convolution(name: str) -> Tensor:
    """Return a depthwise convolution's tensor, which a file has as [channel][tap]."""
    return Tensor(name, shape=lambda _, shape: (shape[0], *shape[2:]))


def _as_column(_: PlannedModel, shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape, 1


def _by_group(model: PlannedModel, shape: tuple[int, ...]) -> tuple[int, ...]:
    groups = scan_of(model).groups
    return groups, math.prod(shape) // groups


def mamba_layer(module: str) -> Names:
    """Return the names of a Mamba-2 layer's tensors, within a layer of the model."""
    return {
        f"{module}.in_proj": unbiased("ssm_in"),
        f"{module}.conv1d": convolution("ssm_conv1d"),
        f"{module}.dt_bias": "ssm_dt.bias",
        f"{module}.A_log": replace(DECAY_RATES, shape=_as_column),
        f"{module}.D": Tensor("ssm_d", shape=_as_column),
        f"{module}.norm": Tensor("ssm_norm", shape=_by_group),
        f"{module}.out_proj": unbiased("ssm_out"),
    }


DECAY_RATES = Tensor("ssm_a", to_file=lambda _, logs: -np.exp(logs), from_file=lambda _, rates: np.log(-rates))
PREFIXED_MAMBA = [
    ScanSizes("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv"),
    ConvolutionBias("mamba_conv_bias"),
]
