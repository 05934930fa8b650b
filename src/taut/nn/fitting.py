"""Fit each layer of a module to the inputs that it gets. Hooks find them, since a module has no plan to walk."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

from taut.errors import InputError
from taut.fit.method import Method, Site
from taut.formats.matrix import Matrix
from taut.kernels.device import Device
from taut.nn.calibration import LayerInputs, evaluating
from taut.nn.kernel import Kernel, gpu_of, torch_cpu
from taut.nn.targets import Target, find_targets, restoring
from taut.recipes.recipe import Recipe
from taut.recipes.saved_matrices import find_matrices, save_matrices
from taut.recipes.zeros import count_zeros, is_pruned, spread_sample, warn_of_lost_zeros
from taut.report.progress import Advance

DEFAULT_RECIPE = "q8"


def check_recipe(recipe: Recipe) -> None:
    if recipe.rewrite and not recipe.rewrite.is_optional:
        raise InputError(
            f"{recipe.name} changes a whole language model, not one layer at a time. Choose another recipe."
        )


class ModuleFitter:
    """The fitter of a module's layers. It always leaves the module as it was, so it can fit it in several ways."""

    def __init__(self, module: nn.Module, gpu: Device | None = None) -> None:
        """Find the layers. Without a `gpu`, each one will be fitted where its weights are."""
        self.module, self.targets, self._gpu = module, find_targets(module), gpu
        self.name = f"This {type(module).__name__}"

    def fit(
        self,
        methods: Mapping[str, Method],
        samples: Sequence[Any],
        folder: Path | None = None,
        advance: Advance = lambda share: None,
    ) -> dict[str, Matrix]:
        """Return each target's matrix. With a `folder`, save each one there, and fit none that is there already."""
        paths = {}
        if folder:
            folder.mkdir(exist_ok=True)
            paths = {target: folder / f"{number}.safetensors" for number, target in enumerate(self.targets)}
        # A mapped file stays open, and a module may have more layers than a process may have files.
        saved = (find_matrices(path, private=True) for path in paths.values())
        matrices = {name: matrix for _, found in filter(None, saved) for name, matrix in found.items()}
        total = sum(target.size for target in self.targets)
        done = sum(target.size for target in self.targets if target.name in matrices)
        advance(done / total)
        if done == total:
            return matrices
        with restoring(self.targets), evaluating(self.module), threadpool_limits(torch.get_num_threads(), "blas"):
            calibrated = [target for target in self.targets if samples and methods[target.name].needs_inputs]
            inputs = LayerInputs(self.module, calibrated, samples)
            # Each batch is fitted to what it gets from the layers of earlier batches, which are packed by then.
            for batch in [[target for target in self.targets if target not in inputs.row_counts], *inputs.batches()]:
                for target, matrix in self._pack_batch(batch, inputs, methods, matrices):
                    matrices[target.name] = matrix
                    if paths:
                        save_matrices(paths[target], {target.name: matrix})
                    done += target.size
                    advance(done / total)
        return matrices

    def _pack_batch(
        self, batch: Sequence[Target], inputs: LayerInputs, methods: Mapping[str, Method], saved: Mapping[str, Matrix]
    ) -> Iterator[tuple[Target, Matrix]]:
        """Pack each target, and yield those that had to be fitted. No inputs outlive the batch."""
        rows = inputs.collect(batch) if any(target.name not in saved for target in batch) else {}
        site = None
        for target in batch:
            if target.name in saved:
                target.pack(Kernel(saved[target.name]))
                continue
            site = self._site(target, rows.pop(target, []), site)
            kernel = Kernel(methods[target.name].fit(site.readers[0], site))
            target.pack(kernel)
            yield target, kernel.matrix

    def _site(self, target: Target, parts: list[np.ndarray], previous: Site | None) -> Site:
        device = self._gpu or gpu_of(target.layers[0].get_parameter("weight")) or torch_cpu()
        # A lossless format may keep this array, which must not follow later changes to the original's.
        weights = np.array(target.weights(), order="C")
        inputs = np.concatenate(parts) if any(map(len, parts)) else None
        site = Site(target.name, [weights], inputs, device, target.is_looked_up)
        if previous and inputs is not None and previous.inputs is not None and np.array_equal(previous.inputs, inputs):
            site.moment = previous.moment  # Queries, keys and values have the same Hessian.
        return site

    def warn_of_lost_zeros(self, recipe: str, matrices: Mapping[str, Matrix]) -> None:
        pruned = [target for target in self.targets if target.linear.role == "other" and is_pruned(target.weights())]
        counts = (count_zeros(target.weights(), matrices[target.name]) for target in spread_sample(pruned))
        warn_of_lost_zeros(self.name, recipe, counts)
