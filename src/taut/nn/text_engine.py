"""Run a transformers model behind the engine's interface, so that the generation loop and the server can use it."""

import copy
import inspect
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from taut.errors import ModelError
from taut.graph.lowering import StateFields
from taut.graph.plan import Plan
from taut.kernels.device import Device
from taut.lm.generate.engine import Engine, Feed
from taut.lm.state.sequence import UNLIMITED, Cache, Sequence, State
from taut.nn.pretrained import explaining, quietly, using_threads

_CACHE_ARGUMENTS = ("cache", "state")  # A model takes and returns its cache under one of these names.
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len")
_OPEN_CONTEXT = 131_072  # A model that has no positions, such as Mamba, gets this.


def _tensors_in(value: object, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part, depth - 1)
    elif hasattr(value, "__dict__") and ("Cache" in type(value).__name__ or "Layer" in type(value).__name__):
        yield from _tensors_in(vars(value), depth + 1)


def _bytes_in(cache: object) -> int:
    return sum(tensor.nbytes for tensor in _tensors_in(cache))


class TransformersState(State):
    """This holds the cache that a transformers model made for one sequence."""

    def __init__(self, owner: "TransformersCache") -> None:
        self._owner, self._nbytes = owner, 0
        self.rewind_reach = 0 if owner.resumes and not owner.crops else UNLIMITED
        self.held: Any = None
        self.length = 0  # The cache has this many tokens. The sequence may have more, which have yet to run.
        owner.states.add(self)

    def hold(self, cache: Any, length: int) -> None:
        self.held, self.length, self._nbytes = cache, 0 if cache is None else length, _bytes_in(cache)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def is_shareable(self) -> bool:
        return self._owner.resumes

    def fork(self) -> Self:
        other = type(self)(self._owner)
        with torch.inference_mode():
            other.hold(copy.deepcopy(self.held), self.length)
        return other

    def rewind_point(self, length: int) -> int:
        return length if self._owner.crops or length >= self.length else 0

    def rewind(self, length: int) -> None:
        if not length:
            self.hold(None, 0)
        elif length < self.length:
            self.held.crop(length - self.length)
            self.hold(self.held, length)

    def growth_bytes(self, count: int) -> int:
        return count * self._owner.token_bytes + (0 if self.length else self._owner.fixed_bytes)

    def draft_limit(self, sequence: Sequence) -> int:
        return 0  # In PyTorch, the logits of a token depend slightly on how many tokens run with it.


class TransformersCache(Cache):
    """This knows what kind of cache a model makes, and counts the memory of those that exist."""

    def __init__(self) -> None:
        self.states: weakref.WeakSet[TransformersState] = weakref.WeakSet()
        self.resumes = False  # Several tokens at once may follow those in a cache.
        self.crops = False  # A cache can drop its last tokens.
        self.fixed_bytes = self.token_bytes = 0

    @property
    def fields(self) -> StateFields:
        return {}

    def new_states(self) -> list[State]:
        return [TransformersState(self)]

    @property
    def used_bytes(self) -> int:
        return sum(state.nbytes for reference in self.states.data.copy() if (state := reference()))  # type: ignore[attr-defined]

    def bytes_for(self, length: int) -> int:
        return self.fixed_bytes + length * self.token_bytes


class _Outline(Plan):
    """This plan has no steps. It only tells the generation loop the model's limits."""

    def __init__(self, context: int, vocabulary: int) -> None:
        super().__init__(context)
        self._vocabulary = vocabulary

    @property
    def vocabulary(self) -> int:
        return self._vocabulary


class TransformersEngine(Engine):
    """This engine runs one sequence after another, each as transformers' `generate` would."""

    def __init__(self, model: Any, device: Device) -> None:
        self.device, self._model, self._cache = device, model, TransformersCache()
        self._caches = [self._cache]
        self._arguments = inspect.signature(model.forward).parameters.keys()
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), None)
        config = model.config.get_text_config(decoder=True)
        limits = [limit for key in _CONTEXT_KEYS if type(limit := getattr(config, key, None)) is int and limit > 0]
        self.plan = _Outline(next(iter(limits), _OPEN_CONTEXT), self._probe())

    @property
    def can_slice(self) -> bool:
        return False

    def _probe(self) -> int:
        """Run a few tokens to see what kind of cache the model makes, and return the size of its vocabulary."""
        cache, state = self._cache, TransformersState(self._cache)
        vocabulary, before = len(self._run(state, [0, 1], 1)[0]), state.nbytes
        twin = state.fork()
        first, second = (self._run(own, [0, 1, 2], 1) for own in (state, twin))
        if not np.allclose(first, second, atol=1e-4, equal_nan=True):
            # Its layers keep state of their own, which sequences would share. So every token runs the whole text.
            self._cache_argument = None
            return vocabulary
        cache.token_bytes = max(0, state.nbytes - before)
        cache.fixed_bytes = max(0, before - 2 * cache.token_bytes)
        if type(state.held) is DynamicCache:
            kinds = {type(layer) for layer in state.held.layers}
            # With these, the frequencies depend on the length of the whole prompt.
            ropes = "".join(str(getattr(module, "rope_type", "")) for module in self._model.modules())
            cache.resumes = "dynamic" not in ropes and "longrope" not in ropes
            cache.resumes &= kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
            try:
                self._run(state, [0, 1, 2, 1, 0], 1)
            except ModelError:
                cache.resumes = False
            cache.crops = cache.resumes and kinds == {DynamicLayer}
        return vocabulary

    def forward(self, *feeds: Feed) -> np.ndarray:
        logits = [np.empty((0, self.plan.vocabulary), np.float32)]
        for feed in feeds:
            sequence = feed.sequence
            # A model that cannot resume a prompt gets all of it at once, when its logits are wanted.
            if feed.tokens and (feed.wanted or self._cache.resumes):
                found = self._run(sequence[TransformersState], sequence.tokens + feed.tokens, max(1, feed.wanted))
                logits.append(found[: feed.wanted])
            sequence.extend(feed.tokens)
        return np.concatenate(logits)

    def _run(self, state: TransformersState, tokens: list[int], wanted: int) -> np.ndarray:
        """Bring the state up to these tokens, and return the logits of the last `wanted` ones."""
        model, name = self._model, self._cache_argument
        if len(tokens) - state.length > 1 and not self._cache.resumes:
            state.rewind(0)
        problem = f"transformers fails to run {type(model).__name__} on text alone"
        with (
            explaining(problem, "Use another model."),
            using_threads(self.device.threads),
            quietly(),
            torch.inference_mode(),
        ):
            ids = torch.tensor([tokens], device=model.device)
            given: dict[str, Any] = {"use_cache": True, name: state.held} if name else {"use_cache": False}
            if name == "cache" and state.held is None and model._supports_default_dynamic_cache():
                given[name] = DynamicCache(config=model.config.get_text_config(decoder=True))
            optional = {"attention_mask": torch.ones_like(ids), "logits_to_keep": wanted}
            optional["position_ids"] = torch.arange(len(tokens), device=model.device)[None]
            given |= {key: value for key, value in optional.items() if key in self._arguments}
            inputs = model.prepare_inputs_for_generation(
                ids,
                next_sequence_length=len(tokens) - state.length if state.length else None,
                is_first_iteration=not state.length,
                **given,
            )
            if (read := inputs["input_ids"][0].tolist()) != tokens[-len(read) :]:
                raise ValueError("it fills in a mask, instead of predicting each token from those before it")
            if "logits_to_keep" in inputs:  # Nemotron-H has put its config's number there.
                inputs["logits_to_keep"] = wanted
            outputs = model(**inputs, return_dict=True)
            state.hold(outputs.get(name, given.get(name)) if name else None, len(tokens))
            logits: np.ndarray = outputs.logits[0, -wanted:].float().cpu().numpy()
            if logits.shape[:-1] != (wanted,):
                raise ValueError(f"it gives logits of the shape {tuple(outputs.logits.shape)} for {wanted} tokens")
        return logits
