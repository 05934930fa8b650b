"""Run a module on calibration data, and collect the inputs that its layers get."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from taut.errors import InputError
from taut.nn.targets import Target

_HELD_BYTES = 1 << 30  # One pass over the calibration data keeps at most this many bytes of inputs.
MODULE_ERRORS = (TypeError, ValueError, RuntimeError, IndexError, AttributeError)


def list_samples(calibration: Iterable[Any] | None) -> list[Any]:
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


def arguments_of(sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and the keyword arguments that a sample stands for."""
    if isinstance(sample, Mapping):
        return (), {**sample}
    return (*sample,) if isinstance(sample, tuple | list) else (sample,), {}


def run_samples(module: nn.Module, samples: Sequence[Any]) -> None:
    """Run the module on each sample, and explain a failure."""
    for number, sample in enumerate(samples):
        args, kwargs = arguments_of(sample)
        try:
            module(*args, **kwargs)
        except MODULE_ERRORS as problem:
            raise InputError(
                f"The module fails on calibration input {number} ({type(problem).__name__}: {problem!s:.300}). "
                "Give each as a tensor, a tuple of arguments or a mapping of keyword arguments, without labels."
            ) from problem


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch to eval mode, so that no running statistics move and torch's encoders pass ordinary tensors."""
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


class LayerInputs:
    """The collector of the rows that some layers get from the calibration data. It keeps a random share of them."""

    def __init__(self, module: nn.Module, targets: Sequence[Target], samples: Sequence[Any]) -> None:
        self._module, self._samples = module, samples
        self.row_counts: dict[Target, int] = {}  # Lists the targets that the data reaches, in order of first use.

        def count(target: Target, rows: torch.Tensor) -> None:
            self.row_counts[target] = self.row_counts.get(target, 0) + len(rows)

        self._watch(targets, count)

    def batches(self) -> Iterator[list[Target]]:
        """Split the targets into runs whose inputs fit in memory together."""
        batch, room = list[Target](), _HELD_BYTES
        for target in self.row_counts:
            needed = 4 * self._kept_rows(target) * target.linear.inputs
            if batch and room < needed:
                yield batch
                batch, room = [], _HELD_BYTES
            batch.append(target)
            room -= needed
        yield batch

    def collect(self, batch: Sequence[Target]) -> dict[Target, list[np.ndarray]]:
        """Run the module as it is now, and return each target's rows from each call."""
        found: dict[Target, list[np.ndarray]] = {target: [] for target in batch if self.row_counts.get(target)}
        random = np.random.default_rng(0)

        def keep(target: Target, rows: torch.Tensor) -> None:
            chosen = torch.from_numpy(random.random(len(rows)) < self._kept_rows(target) / self.row_counts[target])
            found[target].append(rows[chosen].float().cpu().numpy())

        self._watch([*found], keep)
        return found

    def _kept_rows(self, target: Target) -> int:
        return min(self.row_counts[target], max(8192, 4 * target.linear.inputs))

    def _watch(self, targets: Sequence[Target], see: Callable[[Target, torch.Tensor], None]) -> None:
        def hook_for(target: Target) -> Callable[..., None]:
            return lambda _, args, kwargs: see(target, [*args, *kwargs.values()][0].reshape(-1, target.linear.inputs))

        with contextlib.ExitStack() as hooks:
            for target in targets:
                for layer in (layer for layer in target.layers if not isinstance(layer, nn.Embedding)):
                    hooks.enter_context(layer.register_forward_pre_hook(hook_for(target), with_kwargs=True))
            run_samples(self._module, self._samples if targets else [])
