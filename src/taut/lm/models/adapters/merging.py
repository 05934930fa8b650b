"""Compute the tensors that an adapter changes, each only when it is asked for."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from taut.errors import ModelError
from taut.lm.models.adapters.reading import Adapter
from taut.store.dtypes import FLOATS, dtype_name, narrow, widen
from taut.store.slabs import slabs
from taut.store.tensor_file import Deferred


@dataclass(frozen=True)
class BaseModel:
    """The facts about a model that merging needs. Tied tensors are listed under each of their names."""

    tensors: Mapping[str, np.ndarray]
    transposed: Collection[str]  # Names the weights that are stored as [input][output], as GPT-2's are.
    tied: Collection[Collection[str]]
    resizable: Collection[str] = ()  # Names the tensors with a row for each token, to which an adapter may add rows.


@dataclass(frozen=True)
class _LowRank:
    down: np.ndarray  # [rank][input]
    up: np.ndarray  # [output][rank]
    scale: float
    magnitudes: np.ndarray | None  # DoRA sets the length of each output's row.
    transposed: bool


@dataclass(frozen=True)
class _Change:
    start: np.ndarray  # Holds the base's tensor, or the adapter's replacement for it.
    low_rank: _LowRank | None = None
    tokens: tuple[list[int], np.ndarray] | None = None  # These rows overwrite those at the indices.
    shift: np.ndarray | None = None  # This is added to a bias.


class _Changes:
    def __init__(self, adapter: Adapter, base: BaseModel) -> None:
        self._adapter, self._settings, self._base = adapter, adapter.settings, base
        self.by_name: dict[str, _Change] = {}
        # An adapter that was trained on the model without its head lacks the first part of each name, or the reverse.
        self._shortened = {name.partition(".")[2]: name for name in base.tensors}
        # A copy is trained apart from the tensors that were tied to it, so copies come last and change only themselves.
        for name in sorted(adapter.replacements, key=self._is_copy):
            self._replace(name, adapter.replacements[name])
        for module, parts in adapter.parts.items():
            if "trainable_tokens_delta" in parts:
                self._set_tokens(module, parts["trainable_tokens_delta"])
            if parts.keys() - {"trainable_tokens_delta"}:
                self._add_low_rank(module, parts)

    def _is_copy(self, name: str) -> bool:
        return self._settings.saves_copy_of(name.rpartition(".")[0])

    def _find(self, name: str) -> str:
        for candidate in (name, self._shortened.get(name, name), name.partition(".")[2]):
            if candidate in self._base.tensors:
                return candidate
        raise self._adapter.refuse(f"it changes {name:.200}, which the model does not have")

    def _with_tied(self, name: str) -> Collection[str]:
        return next((group for group in self._base.tied if name in group), [name])

    def _so_far(self, name: str) -> _Change:
        return self.by_name.get(name) or _Change(self._base.tensors[name])

    def _mismatch(self, name: str, found: object, expected: object) -> ModelError:
        return ModelError(
            f"The adapter in {self._adapter.checkpoint.entry} does not fit the model: it has {name} as {found}, where "
            f"{expected} is expected. Use the base model and the {self._settings.path.name} that it was trained with."
        )

    def _replace(self, stored: str, tensor: np.ndarray) -> None:
        name = self._find(stored)
        original = self._base.tensors[name]
        fixed = slice(name in self._base.resizable, None)
        if tensor.shape[fixed] != original.shape[fixed] or tensor.ndim != original.ndim:
            raise self._mismatch(stored, tensor.shape, original.shape)
        if (tensor.dtype in FLOATS) != (original.dtype in FLOATS):
            raise self._mismatch(stored, dtype_name(tensor.dtype), dtype_name(original.dtype))
        self.by_name |= dict.fromkeys([name] if self._is_copy(stored) else self._with_tied(name), _Change(tensor))

    def _set_tokens(self, module: str, rows: np.ndarray) -> None:
        indices = self._settings.token_indices(module)
        own = self._find(f"{module}.weight")
        for name in self._with_tied(own):
            change = self._so_far(name)
            if change.start.ndim != 2 or rows.shape != (len(indices), change.start.shape[1]):
                raise self._mismatch(f"the tokens of {module}", rows.shape, (len(indices), *change.start.shape[1:]))
            if outside := [index for index in indices if not 0 <= index < len(change.start)]:
                raise self._mismatch(f"a token of {module}", outside[0], f"one below {len(change.start)}")
            if name == own or not change.tokens:
                self.by_name[name] = replace(change, tokens=(indices, rows))

    def _add_low_rank(self, module: str, parts: dict[str, np.ndarray]) -> None:
        is_embedding = "lora_embedding_A" in parts or "lora_embedding_B" in parts
        needed = [f"lora_embedding_{side}" if is_embedding else f"lora_{side}" for side in "AB"]
        needed += ["lora_magnitude_vector"] * self._settings.uses_dora
        if missing := [part for part in needed if part not in parts]:
            raise self._adapter.refuse(f"it lacks {module}.{missing[0]}")
        if extra := parts.keys() - {*needed, "lora_B.bias", "trainable_tokens_delta"}:
            raise self._adapter.refuse(f"it has {module}.{min(extra)}, which its settings do not call for")
        name = self._find(f"{module}.weight")
        change = self._so_far(name)
        if change.start.ndim < 2 or change.start.dtype not in FLOATS:
            raise self._adapter.refuse(f"it adapts {name}, which is not a matrix of floats")
        transposed = is_embedding or name in self._base.transposed
        # A convolution's inputs have more than one axis.
        (outputs, *inputs), rank = change.start.shape[:: -1 if transposed else 1], self._settings.rank(module)
        shapes = [(rank, *inputs), (outputs, rank, *[1] * (len(inputs) - 1))]
        for part, shape in zip(needed, shapes, strict=False):
            if parts[part].shape != shape:
                raise self._mismatch(f"{module}.{part}", parts[part].shape, shape)
        for part in {"lora_magnitude_vector", "lora_B.bias"} & parts.keys():
            if parts[part].size != outputs:
                raise self._mismatch(f"{module}.{part}", parts[part].shape, (outputs,))
        down, up = parts[needed[0]].reshape(rank, -1), parts[needed[1]].reshape(outputs, rank)
        low_rank = _LowRank(down, up, self._settings.scale(module), parts.get("lora_magnitude_vector"), transposed)
        self.by_name[name] = replace(change, low_rank=low_rank)
        if "lora_B.bias" in parts:
            bias = self._find(f"{module}.bias")
            shift = np.float32(low_rank.scale) * widen(parts["lora_B.bias"]).ravel()
            self.by_name[bias] = replace(self._so_far(bias), shift=shift)


def merged_tensors(adapter: Adapter, base: BaseModel) -> dict[str, Deferred]:
    """Check the whole adapter against the model, and return the changed tensors. As in PEFT, each keeps its type."""
    merged = {}
    for name, change in _Changes(adapter, base).by_name.items():
        dtype = base.tensors[name].dtype
        merged[name] = Deferred(dtype, change.start.shape, partial(_apply, adapter, name, change, dtype))
    return merged


def _apply(adapter: Adapter, name: str, change: _Change, dtype: np.dtype[np.generic]) -> np.ndarray:
    if dtype not in FLOATS or not change.start.size:
        return change.start.astype(dtype)

    def rounded(values: np.ndarray) -> np.ndarray:
        result = narrow(values, dtype)
        if not np.isfinite(values).all() or (dtype == np.float16 and not np.isfinite(result).all()):
            raise ModelError(
                f"Merging the adapter in {adapter.checkpoint.entry} gives NaN or infinity in {name}. "
                "Use an undamaged adapter and base model."
            )
        return result

    low_rank, shape = change.low_rank, change.start.shape
    result, rows = np.empty(shape, dtype), math.prod(shape[:1]) if len(shape) > 1 else 1
    start, target = change.start.reshape(rows, -1), result.reshape(rows, -1)
    if low_rank and low_rank.transposed:
        start, target = start.T, target.T
    down = widen(low_rank.down) if low_rank else None
    with np.errstate(all="ignore"):
        for own, slab in slabs(start):  # A large table is thus never held in fp32.
            if low_rank and down is not None:
                slab = slab + np.float32(low_rank.scale) * widen(low_rank.up[own]) @ down
                if low_rank.magnitudes is not None:
                    slab *= (widen(low_rank.magnitudes).ravel()[own] / np.linalg.norm(slab, axis=1))[:, None]
            target[own] = rounded(slab if change.shift is None else slab + change.shift)
        if change.tokens:
            result[change.tokens[0]] = rounded(widen(change.tokens[1]))
    return result
