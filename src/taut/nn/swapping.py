"""taut.nn.compress: finds a module's layers, fits each to the inputs that it gets, and packs them."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

from taut.errors import InputError, ModelError
from taut.fit.method import Method, Site
from taut.graph.values import Linear, Role
from taut.kernels.device import Device
from taut.nn.kernel import Kernel, gpu_of, torch_cpu
from taut.nn.layers import Packed, can_pack, guard_saving, is_transposed, pack, shape_of, untie
from taut.nn.tensors import as_array
from taut.recipes.file import find_recipe
from taut.recipes.recipe import Recipe, warn_of_stand_ins
from taut.recipes.zeros import count_zeros, is_pruned, spread_sample, warn_of_lost_zeros

DEFAULT_RECIPE = "q8"
_LEAST_TABLE_ROWS = 4096  # Smaller embeddings are mostly positions, which models often slice instead of calling.
_HELD_BYTES = 1 << 30  # Of inputs, in one pass over the calibration data.
_REGISTRIES = ("_parameters", "_buffers", "_non_persistent_buffers_set")  # Of a layer; packing changes them.
_Module = TypeVar("_Module", bound=nn.Module)


@dataclass(eq=False)
class _Target:
    """One weight, and every layer that has it."""

    linear: Linear
    layers: list[nn.Module]
    rows: int = 0  # That the calibration data gives it.

    @property
    def is_looked_up(self) -> bool:
        return any(isinstance(layer, nn.Embedding) for layer in self.layers)

    @property
    def kept_rows(self) -> int:
        return min(self.rows, max(8192, 4 * self.linear.inputs))

    def weights(self) -> np.ndarray:
        """[output][input], until the layer is packed."""
        weights = as_array(self.layers[0].get_parameter("weight"))
        return weights.T if is_transposed(self.layers[0]) else weights


def compress(
    module: _Module, *, recipe: str | os.PathLike[str] = DEFAULT_RECIPE, calibration: Iterable[Any] | None = None
) -> _Module:
    """Packs the module's linear layers and large embeddings in place, and returns it. On an error it stays as it was.

    `recipe` is a name or a TOML file. `calibration` holds inputs of the module: each a tensor, a tuple of arguments, or
    a mapping of keyword arguments. Without it, every layer is fitted to its weights alone.
    """
    pack_module(module, find_recipe(recipe), calibration, lambda _: None)
    return module


def check_recipe(recipe: Recipe) -> None:
    if recipe.rewrite and not recipe.rewrite.is_optional:
        raise InputError(
            f"{recipe.name} changes a whole language model, not one layer at a time. Choose another recipe."
        )


def pack_module(
    module: nn.Module,
    recipe: Recipe,
    calibration: Iterable[Any] | None,
    advance: Callable[[float], None],
    gpu: Device | None = None,
) -> None:
    """Without a `gpu`, each layer is fitted where its weights are."""
    check_recipe(recipe)
    targets, samples = _find_targets(module), _read_samples(calibration)
    linears = {target.linear.name: target.linear for target in targets}
    methods = recipe.assign_families(
        [[w] for w in linears.values()], [t.linear.name for t in targets if t.is_looked_up]
    )
    warn_of_stand_ins(methods, linears)
    total, done = sum(w.outputs * w.inputs for w in linears.values()), 0
    pruned = spread_sample([t for t in targets if t.linear.role == "other" and is_pruned(t.weights())])
    originals = {target: target.weights().copy() for target in pruned}
    with _restored_on_failure(targets), evaluating(module), threadpool_limits(torch.get_num_threads(), "blas"):
        calibrated = [target for target in targets if samples and methods[target.linear.name].needs_inputs]
        for batch in _batches(_in_order_of_use(module, calibrated, samples), targets):
            inputs = _collect(module, [target for target in batch if target.rows], samples)
            for target in batch:
                _fit(target, methods[target.linear.name], inputs.pop(target, None), gpu)
                advance((done := done + target.linear.outputs * target.linear.inputs) / total)
    untie(module, [layer for target in targets for layer in target.layers])
    guard_saving(module)
    packed = {target: layer.kernel.matrix for target in pruned if isinstance(layer := target.layers[0], Packed)}
    counts = (count_zeros(originals[target], matrix) for target, matrix in packed.items())
    warn_of_lost_zeros(f"This {type(module).__name__}", recipe.name, counts)


def _find_targets(module: nn.Module) -> list[_Target]:
    if not isinstance(module, nn.Module):
        raise InputError(
            f"The module is a {type(module).__name__}; give a torch.nn.Module. taut.compress takes a folder."
        )
    holders = Counter(id(weight) for layer in module.modules() for weight in layer._parameters.values())
    sharing: dict[int, list[tuple[str, nn.Module]]] = {}
    for name, layer in module.named_modules():
        if can_pack(layer):
            sharing.setdefault(id(layer.weight), []).append((name, layer))
    head, targets = getattr(module, "get_output_embeddings", lambda: None)(), []
    for key, named in sharing.items():
        (name, first), layers = named[0], [layer for _, layer in named]
        tables = sum(isinstance(layer, nn.Embedding) for layer in layers)
        if holders[key] > len(layers) or len({*map(is_transposed, layers)}) > 1:
            continue
        if tables == len(layers) and shape_of(first)[0] < _LEAST_TABLE_ROWS:
            continue
        weight = first.get_parameter("weight")
        if not (weight.is_cpu or weight.is_cuda):
            raise InputError(
                f"{name or 'The layer'} is on {weight.device}; expected its weights on the CPU or a GPU. Move it."
            )
        if not weight.isfinite().all():
            raise ModelError(
                f"{name or 'The layer'} holds NaN or infinity, and only finite weights can be rounded. Check it."
            )
        role: Role = "embedding" if tables == len(layers) else "head" if tables or head in layers else "other"
        targets.append(_Target(Linear(name, role, *shape_of(first)), layers))
    if not targets:
        raise InputError(
            f"This {type(module).__name__} has no linear layer left to pack: it has none, or it is compressed already. "
            "Give a module with torch.nn.Linear layers."
        )
    return targets


def _read_samples(calibration: Iterable[Any] | None) -> list[Any]:
    if calibration is None:
        return []
    if isinstance(calibration, torch.Tensor | Mapping):
        return [calibration]
    if (
        isinstance(calibration, str | os.PathLike)
        or not isinstance(calibration, Iterable)
        or not (samples := [*calibration])
    ):
        raise InputError(f"calibration is {calibration!r:.60}; give a list of the module's inputs, or leave it out.")
    return samples


def call(module: nn.Module, sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return module(**sample)
    return module(*sample) if isinstance(sample, tuple | list) else module(sample)


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """So that calibration moves no running statistics, and torch's encoders give their layers ordinary tensors."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    modes = {layer: layer.training for layer in module.modules()}
    try:
        module.eval()
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for layer, training in modes.items():
            layer.training = training


@contextlib.contextmanager
def _restored_on_failure(targets: Sequence[_Target]) -> Iterator[None]:
    states = [
        (
            layer,
            type(layer),
            {key: value.copy() if key in _REGISTRIES else value for key, value in vars(layer).items()},
        )
        for target in targets
        for layer in target.layers
    ]
    try:
        yield
    except BaseException:
        for layer, kind, state in states:
            layer.__class__, layer.__dict__ = kind, state
        raise


def _watch(
    module: nn.Module, targets: Sequence[_Target], samples: list[Any], see: Callable[[_Target, torch.Tensor], None]
) -> None:
    def hook_for(target: _Target) -> Callable[..., None]:
        return lambda _, args, kwargs: see(target, [*args, *kwargs.values()][0].reshape(-1, target.linear.inputs))

    with contextlib.ExitStack() as hooks:
        for target in targets:
            for layer in (layer for layer in target.layers if not isinstance(layer, nn.Embedding)):
                hooks.enter_context(layer.register_forward_pre_hook(hook_for(target), with_kwargs=True))
        for number, sample in enumerate(samples if targets else []):
            try:
                call(module, sample)
            except (TypeError, ValueError, RuntimeError, IndexError, AttributeError) as problem:
                raise InputError(
                    f"The module fails on calibration input {number} ({type(problem).__name__}: {problem!s:.300}). "
                    "Give each as a tensor, a tuple of arguments or a mapping of keyword arguments, without labels."
                ) from problem


def _in_order_of_use(module: nn.Module, targets: Sequence[_Target], samples: list[Any]) -> list[_Target]:
    used: dict[_Target, None] = {}

    def count(target: _Target, rows: torch.Tensor) -> None:
        used[target] = None
        target.rows += len(rows)

    _watch(module, targets, samples, count)
    return [*used]


def _batches(used: list[_Target], targets: Sequence[_Target]) -> Iterator[list[_Target]]:
    """Those without inputs go first. Each later batch is fitted to what the layers packed so far give it."""
    yield [target for target in targets if target not in used]
    batch, room = list[_Target](), _HELD_BYTES
    for target in used:
        if batch and room < 4 * target.kept_rows * target.linear.inputs:
            yield batch
            batch, room = [], _HELD_BYTES
        batch.append(target)
        room -= 4 * target.kept_rows * target.linear.inputs
    yield batch


def _collect(module: nn.Module, targets: Sequence[_Target], samples: list[Any]) -> dict[_Target, list[np.ndarray]]:
    found: dict[_Target, list[np.ndarray]] = {target: [] for target in targets}
    random = np.random.default_rng(0)

    def keep(target: _Target, rows: torch.Tensor) -> None:
        chosen = torch.from_numpy(random.random(len(rows)) < target.kept_rows / target.rows)
        found[target].append(rows[chosen].float().cpu().numpy())

    _watch(module, targets, samples, keep)
    return found


def _fit(target: _Target, method: Method, parts: list[np.ndarray] | None, gpu: Device | None) -> None:
    device = gpu or gpu_of(target.layers[0].get_parameter("weight")) or torch_cpu()
    # An exact format may keep this array, which must not follow later changes to the original's.
    weights = np.array(target.weights(), order="C")
    inputs = np.concatenate(parts) if parts and any(map(len, parts)) else None
    kernel = Kernel(method.fit(weights, Site(target.linear.name, [weights], inputs, device, target.is_looked_up)))
    for layer in target.layers:
        pack(layer, kernel)
