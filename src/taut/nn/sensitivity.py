"""Measure how much each layer's quantization error changes a module's output, for all layers in one backward pass.

The loss is the KL divergence if the module predicts classes or tokens, and otherwise the output's squared error. Both
are the expected square of (a random vector . the change of the output). Autograd passes that vector back to each
layer, where it meets the layer's error. Each row of weights has an independent error, so its share is squared alone.
"""

import contextlib
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from taut.errors import InputError, ModelError
from taut.formats.matrix import Matrix
from taut.nn.calibration import MODULE_ERRORS, arguments_of, evaluating
from taut.nn.fitting import ModuleFitter
from taut.nn.kernel import Kernel
from taut.nn.layers import is_pretrained
from taut.nn.targets import Target, restoring
from taut.nn.widths import MODULE_WIDTHS
from taut.report.progress import Advance, Progress

_PROBE_SAMPLES = 24
GRADIENT_SAMPLES = 12
_TOKEN_PREDICTORS = ("CausalLM", "MaskedLM", "LMHeadModel", "ConditionalGeneration", "ForCTC")


@dataclass(frozen=True)
class _Call:
    """One call of a layer in the original module."""

    target: Target
    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: torch.Tensor
    tap: torch.Tensor  # These zeros are added to the output, and so get its gradient even if it is changed in place.


def predicts_distribution(module: Any) -> bool:
    """Tell whether the module's first output holds the logits of a softmax. Only a transformers class says so."""
    if not is_pretrained(module):
        return False
    if type(module).__name__.endswith("Classification"):
        return module.config.num_labels > 1 and module.config.problem_type in (None, "single_label_classification")
    return type(module).__name__.endswith(_TOKEN_PREDICTORS)


def probe_losses(
    fitter: ModuleFitter,
    samples: Sequence[Any],
    *,
    calibrated: bool = True,
    folder: Path | None = None,
    progress: Progress = lambda stage, share: None,
) -> dict[str, float]:
    """Fit a probe, and measure its errors on other samples than it was fitted to, as the final error will be."""
    fitted_on, others = (_some(samples[::2], _PROBE_SAMPLES), samples[1::2] or samples) if calibrated else ([], samples)
    with evaluating(fitter.module):
        _gradients(fitter, others[0], torch.Generator())  # If backpropagation fails, it does so before the long fit.
    methods = {target.name: MODULE_WIDTHS.probe for target in fitter.targets}
    probe = fitter.fit(methods, fitted_on, folder, partial(progress, "Probing"))
    return measure_losses(fitter, probe, _some(others, GRADIENT_SAMPLES), partial(progress, "Measuring sensitivity"))


def _some(samples: Sequence[Any], most: int) -> Sequence[Any]:
    return samples[:: math.ceil(len(samples) / most)]


def measure_losses(
    fitter: ModuleFitter, matrices: Mapping[str, Matrix], samples: Sequence[Any], advance: Advance
) -> dict[str, float]:
    """Return the loss, for each row of the output, that each matrix would cause if it alone replaced the original."""
    kernels, random = {name: Kernel(matrix) for name, matrix in matrices.items()}, torch.Generator().manual_seed(0)
    sums: dict[str, float] = {}
    rows = 0
    advance(0.0)
    with evaluating(fitter.module):
        for number, sample in enumerate(samples, 1):
            reached, count = _gradients(fitter, sample, random)
            rows += count
            with restoring(fitter.targets):
                for target in fitter.targets:
                    target.pack(kernels[target.name])
                for made, gradient in reached:
                    error = made.layer.forward(*made.args, **made.kwargs).float() - made.output.float()
                    shares = torch.atleast_2d(gradient.float() * error).flatten(0, -2).sum(0).double()
                    sums[made.target.name] = sums.get(made.target.name, 0.0) + float(shares.square().sum())
            del reached
            advance(number / len(samples))
    sums = {name: total for name, total in sums.items() if total != 0}
    if not sums:
        raise _no_gradient(fitter, "no gradient reaches its layers from the first float tensor that it returns")
    if not math.isfinite(sum(sums.values())):
        raise ModelError(f"{fitter.name} gives values that are not finite. Check its weights and the calibration data.")
    # Other inputs or outputs may depend on a layer that no gradient reached, so it counts as a typical one.
    typical = statistics.median(sums.values())
    return {target.name: sums.get(target.name, typical) / (2 * max(1, rows)) for target in fitter.targets}


def _gradients(
    fitter: ModuleFitter, sample: Any, random: torch.Generator
) -> tuple[list[tuple[_Call, torch.Tensor]], int]:
    """Return each layer's calls with the gradient at their outputs, and the number of rows in the module's output."""
    calls: list[_Call] = []

    def record(target: Target, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not isinstance(output, torch.Tensor):
            return None
        args, kwargs = _pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs))
        tap = output.new_zeros(()).expand(output.shape).requires_grad_()
        calls.append(_Call(target, layer, args, kwargs, output.detach(), tap))
        return output + tap

    with contextlib.ExitStack() as hooks, torch.inference_mode(False), torch.enable_grad():
        for target in fitter.targets:
            for layer in target.layers:
                hook = partial(record, target)
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True, prepend=True))
        try:
            output = _first_output(_differentiable_call(fitter.module, sample))
            if output is None or not output.requires_grad or not calls:
                return [], 0
            forward = [*calls]  # Gradient checkpointing calls the layers again during the backward pass.
            draw = _draw(output.detach(), random, as_logits=predicts_distribution(fitter.module))
            gradients = torch.autograd.grad(output, [made.tap for made in forward], draw, allow_unused=True)
        except MODULE_ERRORS as problem:
            raise _no_gradient(fitter, f"{type(problem).__name__}: {problem!s:.300}") from problem
    reached = [(made, gradient) for made, gradient in zip(forward, gradients, strict=True) if gradient is not None]
    return reached, math.prod(output.shape[:-1])


def _differentiable_call(module: nn.Module, sample: Any) -> Any:
    """Call the module with copies of any tensors that were made in inference mode, since autograd refuses those."""
    args, kwargs = _pytree.tree_map_only(torch.Tensor, torch.clone, arguments_of(sample))
    state = (*module.named_parameters(), *module.named_buffers())
    copies = {name: tensor.clone() for name, tensor in state if tensor.is_inference()}
    return torch.func.functional_call(module, copies, args, kwargs) if copies else module(*args, **kwargs)


def _tensors_in(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors_in(part)
    elif is_dataclass(result):
        yield from _tensors_in([getattr(result, field.name) for field in fields(result)])


def _first_output(result: Any) -> torch.Tensor | None:
    """Return the first floating-point tensor. Skip a scalar if there is another, since labels put the loss first."""
    floats = [x for x in _tensors_in(result) if x.is_floating_point()]
    return min(floats, key=lambda x: x.ndim == 0, default=None)


def _draw(output: torch.Tensor, random: torch.Generator, *, as_logits: bool) -> torch.Tensor:
    """Draw a vector whose covariance is the Hessian of the loss with respect to the output."""
    draw = (2.0 * torch.randint(2, output.shape, generator=random, device="cpu") - 1).to(output.device)
    if as_logits:
        chances = output.float().softmax(-1)
        draw *= chances.sqrt()
        draw -= chances * draw.sum(-1, keepdim=True)
    return draw.to(output.dtype)


def _no_gradient(fitter: ModuleFitter, reason: str) -> InputError:
    return InputError(
        f"A budget measures each layer's effect by backpropagation, which fails for this "
        f"{type(fitter.module).__name__} ({reason}). Check the calibration data, or give a recipe instead."
    )
