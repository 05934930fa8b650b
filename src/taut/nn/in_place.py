"""Implement `taut.nn.compress`, which packs the layers of a module in memory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import nn

from taut.errors import InputError
from taut.formats.matrix import Matrix
from taut.nn.calibration import evaluating, list_samples, run_samples
from taut.nn.files import most_folder_bytes, write_small_files
from taut.nn.fitting import DEFAULT_RECIPE, ModuleFitter, check_recipe
from taut.nn.kernel import Kernel, torch_cpu
from taut.nn.layers import Packed, guard_saving, untie
from taut.nn.sensitivity import probe_losses
from taut.nn.stacks import stacked_experts, unstacking, warn_of_other_experts
from taut.nn.targets import by_layer, inventory_of
from taut.nn.widths import MODULE_WIDTHS
from taut.recipes.allocator import Allocator
from taut.recipes.assignment import Assignment
from taut.recipes.catalogue import RECIPES
from taut.recipes.choice import Budget, read_choice
from taut.recipes.recipe import Recipe, warn_of_fallbacks

_Module = TypeVar("_Module", bound=nn.Module)


def compress(
    module: _Module,
    *,
    recipe: str | os.PathLike[str] | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    calibration: Iterable[Any] | None = None,
) -> _Module:
    """Pack the module's linear layers, experts and large embeddings in place, and return it. An error changes nothing.

    Give at most one of: `recipe`, a name or a TOML file, "q8" by default; `size`, in bytes or like "30MB"; and `bits`
    per weight. The last two limit the whole folder that `save` would now write, and they need `calibration`.

    `calibration` holds inputs of the module: each a tensor, a tuple of arguments, or a mapping of keyword arguments.
    Without it, every layer is fitted to its weights alone.
    """
    choice = read_choice(recipe, size, bits) or RECIPES[DEFAULT_RECIPE]
    if isinstance(choice, Recipe):
        check_recipe(choice)
    with unstacking(stacked_experts(module).values() if isinstance(module, nn.Module) else ()):
        fitter, samples = ModuleFitter(module), list_samples(calibration)
        warn_of_other_experts(module)
        assignment = _within(choice, fitter, samples) if isinstance(choice, Budget) else _assign(choice, fitter)
        matrices = fitter.fit(assignment.methods, samples)
        fitter.warn_of_lost_zeros(assignment.name, matrices)
        kernels = {target: Kernel(matrices[target.name]) for target in fitter.targets}
    for target, kernel in kernels.items():
        target.pack(kernel)
    untie(module, [layer for target in fitter.targets for layer in target.layers])
    guard_saving(module)
    return module


def _assign(recipe: Recipe, fitter: ModuleFitter) -> Assignment:
    inventory = inventory_of(fitter.targets)
    assignment = recipe.assign(inventory)
    warn_of_fallbacks(assignment.methods, inventory.linears())
    return assignment


def _within(budget: Budget, fitter: ModuleFitter, samples: Sequence[Any]) -> Assignment:
    if not samples:
        raise InputError(
            "size and bits measure each layer's effect on the output, and no calibration is given. "
            "Give a list of the module's inputs, or a recipe instead."
        )
    module = fitter.module

    def folder_bytes(matrices: Mapping[str, Matrix]) -> int:
        return most_folder_bytes(module, by_layer(fitter.targets, matrices), partial(write_small_files, module))

    weight_count = _weight_count(module)
    allocator = Allocator(inventory_of(fitter.targets), MODULE_WIDTHS, folder_bytes)
    limit = budget.max_bytes(weight_count) or 0
    allocator.check(limit, fitter.name, weight_count)
    with evaluating(module):
        run_samples(module, samples)  # The probe skips some samples, and so would misnumber a bad one.
    frontier = allocator.frontier(probe_losses(fitter, samples), {}, torch_cpu())
    return Assignment(budget.name, allocator.within_size(frontier, limit))


def _weight_count(module: nn.Module) -> int:
    """Count the parameters, and the weights of any layers that are packed already."""
    kernels = {layer.kernel for layer in module.modules() if isinstance(layer, Packed)}
    return sum(weight.numel() for weight in module.parameters()) + sum(k.outputs * k.inputs for k in kernels)
