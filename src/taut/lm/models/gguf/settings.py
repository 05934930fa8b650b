"""Provide the settings that several families share."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from taut.errors import TautWarning
from taut.graph.steps import Activate
from taut.kernels.device import MAX_HEAD_SIZE
from taut.lm.models.gguf.family import PlannedModel, Setting, Written
from taut.lm.models.gguf.metadata import Metadata

KV_HEADS = "attention.head_count_kv"


@dataclass(frozen=True)
class Key(Setting):
    """This setting covers a key of the file that is one key of the config.

    An export writes what `of` returns, or the config's value.
    """

    name: str
    own: str
    kind: type = int
    default: Any = None  # This is what a file means without the key, or with a zero there.
    optional: bool = False  # Both the file and the config may lack it.
    of: Callable[[PlannedModel], Any] | None = None

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        if self.kind is bool:
            config[self.own] = file.flag(self.name, self.default)
        elif file.get(self.name, 0) != 0 or (self.default is None and not self.optional):
            config[self.own] = file.integer(self.name) if self.kind is int else file.number(self.name)
        elif self.default is not None:
            config[self.own] = self.default

    def write(self, model: PlannedModel, file: Written) -> None:
        value = self.of(model) if self.of else model.config.values.get(self.own)
        if (value := self.default if value is None else value) is not None:
            file.keys[self.name] = self.kind(value)
        elif not self.optional:
            raise model.config.refuse(self.own, "a value, which a GGUF file needs")


@dataclass(frozen=True)
class Fixed(Setting):
    """This setting covers values of the config that llama.cpp's code implies.

    Other settings refuse the export of a model that differs.
    """

    values: Mapping[str, Any]

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config.update(self.values)

    def write(self, model: PlannedModel, file: Written) -> None:
        pass


@dataclass(frozen=True)
class HasTensor(Setting):
    """This setting covers a flag of the config that is true if the file has any of these tensors."""

    own: str
    names: tuple[str, ...]

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config[self.own] = any(map(file.has_tensor, self.names))

    def write(self, model: PlannedModel, file: Written) -> None:
        pass


@dataclass(frozen=True)
class Unsupported(Setting):
    """This setting refuses to export a model with a feature that llama.cpp lacks for the architecture."""

    feature: str
    is_in: Callable[[PlannedModel], object]

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        pass

    def write(self, model: PlannedModel, file: Written) -> None:
        if self.is_in(model):
            raise model.refuse(self.feature)


@dataclass(frozen=True)
class Only(Setting):
    """This setting covers a key of the config that llama.cpp has a single value for.

    The first of `values` names it, and is the default.
    """

    own: str
    values: tuple[Any, ...]

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config[self.own] = self.values[0]

    def write(self, model: PlannedModel, file: Written) -> None:
        if model.config.has(self.own) and model.config.values[self.own] not in self.values:
            raise model.refuse(f"{self.own} set to {model.config.values[self.own]!r}")


@dataclass(frozen=True)
class Unused(Setting):
    """This setting covers keys that converters write, and that mean nothing in this architecture."""

    names: tuple[str, ...]

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        for name in self.names:
            file.has(name)

    def write(self, model: PlannedModel, file: Written) -> None:
        pass


def first_inner_size(model: PlannedModel) -> int:
    return next(linear.inputs for linear in model.plan.linears().values() if linear.role == "down")


class Sizes(Setting):
    """This setting covers the layers, the context, the vocabulary and the hidden size."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        file.has("vocab_size")  # The embedding's rows count, since some converters drop those that only pad it.
        config.update(
            num_hidden_layers=file.layer_count(),
            max_position_embeddings=file.integer("context_length"),
            vocab_size=file.vocabulary_size(),
            hidden_size=file.integer("embedding_length"),
            tie_word_embeddings="output.weight" not in file.tensors,
        )

    def write(self, model: PlannedModel, file: Written) -> None:
        file.keys.update(
            block_count=model.layer_count,
            context_length=model.plan.context,
            vocab_size=model.plan.vocabulary,
            embedding_length=model.embed.table.inputs,
        )


class AttentionHeads(Setting):
    """This setting covers heads that are the same in every attention layer.

    A file may list them by layer, with 0 for other layers.
    """

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        queries = file.shared_by_layers("attention.head_count")
        size = file.integer("attention.key_length", config["hidden_size"] // queries, most=MAX_HEAD_SIZE)
        if file.integer("attention.value_length", size) != size:
            raise file.refuse("attention.value_length", f"the keys' length of {size}")
        kv = file.shared_by_layers(KV_HEADS, queries)
        config.update(num_attention_heads=queries, num_key_value_heads=kv, head_dim=size)

    def write(self, model: PlannedModel, file: Written) -> None:
        heads = model.heads
        values = {"head_count": heads.queries, "head_count_kv": heads.kv}
        values |= {"key_length": heads.size, "value_length": heads.size}
        file.keys.update({f"attention.{key}": value for key, value in values.items()})


@dataclass(frozen=True)
class Activation(Setting):
    """This setting covers the MLP's activation. llama.cpp uses the tanh form of GELU for the exact one too."""

    value: str = "silu"
    own: str = "hidden_act"

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        config[self.own] = self.value

    def write(self, model: PlannedModel, file: Written) -> None:
        for step in model.plan.all_steps():
            if isinstance(step, Activate) and step.function != "tanh" and step.function[:4] != self.value[:4]:
                raise model.refuse(f"the activation {step.function}")


def final_cap(model: PlannedModel) -> float | None:
    last = model.plan.steps[-1]
    return last.limit if isinstance(last, Activate) else None


class UsualScale(Setting):
    """Attention scores are divided by the root of the head size."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        pass

    def write(self, model: PlannedModel, file: Written) -> None:
        if not all(math.isclose(step.scale, step.heads.size**-0.5) for step in model.attention):
            raise model.refuse("its own scale for attention scores")


@dataclass(frozen=True)
class Windows(Setting):
    """This setting covers sliding windows in all layers but the last of each period, unless the file has a pattern."""

    period: int
    default: int = 0

    def _pattern(self, layers: int, period: int) -> list[bool]:
        return [not period or (number + 1) % period > 0 for number in range(layers)]

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        window, key = (
            file.integer("attention.sliding_window", self.default, least=0),
            "attention.sliding_window_pattern",
        )
        if isinstance(file.get(key), list):
            slides = [*map(bool, file.per_layer(key))]
        else:
            slides = self._pattern(config["num_hidden_layers"], file.integer(key, self.period, least=0))
        config["layer_types"] = ["sliding_attention" if window and each else "full_attention" for each in slides]
        config.update({"sliding_window": window} if window else {})

    def write(self, model: PlannedModel, file: Written) -> None:
        slides = [bool(step.window) for step in model.attention]
        if window := max(step.window or 0 for step in model.attention) or self.default:
            file.keys["attention.sliding_window"] = window
            if slides != self._pattern(len(slides), self.period):
                file.keys["attention.sliding_window_pattern"] = slides


@dataclass(frozen=True)
class IgnoredWindow(Setting):
    """This setting covers a sliding window that llama.cpp does not apply.

    With `is_read`, taut applies one that a file records.
    """

    is_read: bool = False

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        if self.is_read:
            config["sliding_window"] = file.integer("attention.sliding_window", 0, least=0) or None

    def write(self, model: PlannedModel, file: Written) -> None:
        if 0 < (window := max(step.window or 0 for step in model.attention)) < model.plan.context:
            problem = f"{model.name} attends to the last {window:,} tokens, and llama.cpp attends to them all."
            warnings.warn(f"{problem} Keep its context within that window.", TautWarning, stacklevel=3)


def _epsilon(model: PlannedModel) -> float:
    return model.norms[0].epsilon


def rms_epsilon(own: str) -> Key:
    return Key("attention.layer_norm_rms_epsilon", own, float, of=_epsilon)


def decoder(epsilon: str = "rms_norm_eps", inner: str = "intermediate_size") -> list[Setting]:
    """Return the settings that a file starts with. `epsilon` and `inner` name keys of the config."""
    norms = (
        rms_epsilon(epsilon) if "rms" in epsilon else Key("attention.layer_norm_epsilon", epsilon, float, of=_epsilon)
    )
    return [Sizes(), Key("feed_forward_length", inner, of=first_inner_size), AttentionHeads(), norms]


SILU = Only("hidden_act", ("silu", "swish"))
ATTENTION_BIAS = HasTensor(
    "attention_bias", tuple(f"blk.{{layer}}.attn_{name}.bias" for name in ("q", "k", "v", "qkv", "output"))
)
MLP_BIAS = HasTensor("mlp_bias", tuple(f"blk.{{layer}}.ffn_{name}.bias" for name in ("gate", "up", "down")))
