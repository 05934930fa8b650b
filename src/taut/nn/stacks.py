"""Turn the experts that transformers stacks in 3-D tensors into ordinary linear layers, which can then be packed.

Expert `k` of the stack NAME becomes the layer NAME.k. This serves every module that follows transformers' experts
interface, whatever its biases, gate and order of dimensions, and Llama 4's, which does not.
"""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from taut.errors import TautWarning

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


def _takes_every_row(experts: nn.Module) -> bool:
    """Say whether each expert is given all rows, with zeros for those that are routed elsewhere, as in Llama 4."""
    return type(experts).__name__ == "Llama4TextExperts"


def stack_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if _takes_every_row(experts) or experts.has_gate else "up_proj", "down_proj"


def has_transposed_stacks(experts: nn.Module) -> bool:
    return _takes_every_row(experts) or bool(experts.is_transposed)


def _is_stack(weight: object) -> bool:
    return type(weight) is nn.Parameter and weight.ndim == 3 and weight.is_floating_point()


def stacked_experts(module: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules that `unstack` takes, by name."""
    return {
        name: experts
        for name, experts in module.named_modules()
        if (_takes_every_row(experts) or all(hasattr(experts, part) for part in _INTERFACE))
        and all(_is_stack(experts._parameters.get(stack)) for stack in stack_names(experts))
    }


def stored_unstacked(module: nn.Module, stacks: Collection[str]) -> list[nn.Module]:
    """Return the stacked experts that a folder holds one by one, given the names of its stacks."""
    return [own for name, own in stacked_experts(module).items() if f"{name}.down_proj".removeprefix(".") in stacks]


def is_unstacked(experts: nn.Module) -> bool:
    return isinstance(forward := vars(experts).get("forward"), partial) and forward.func in (
        run_experts,
        run_experts_on_every_row,
    )


def unstack(experts: nn.Module) -> None:
    """Give each expert layers of its own. Their weights are views, so nothing is copied."""
    for name in stack_names(experts):
        stack = getattr(experts, name)
        delattr(experts, name)
        matrices = stack.detach().transpose(1, 2) if has_transposed_stacks(experts) else stack.detach()
        setattr(experts, name, nn.ModuleList(_layer_of(matrix, stack.requires_grad) for matrix in matrices))
    experts.forward = partial(run_experts_on_every_row if _takes_every_row(experts) else run_experts, experts)


def _layer_of(matrix: torch.Tensor, requires_grad: bool) -> nn.Linear:
    layer = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(matrix, requires_grad)
    return layer


@contextlib.contextmanager
def unstacking(modules: Collection[nn.Module]) -> Iterator[None]:
    """Unstack these experts for good, unless the block raises."""
    before = [(own, vars(own) | {"_parameters": {**own._parameters}, "_modules": {**own._modules}}) for own in modules]
    try:
        for experts in modules:
            unstack(experts)
        yield
    except BaseException:
        for experts, state in before:
            experts.__dict__ = state
        raise


def warn_of_other_experts(module: nn.Module) -> None:
    """Name the experts that are still held together, because their module does not follow the interface."""
    others = {
        name: sum(weight.numel() for weight in own.parameters(recurse=False) if weight.ndim > 1)
        for name, own in module.named_modules()
        if "Expert" in type(own).__name__ and not is_unstacked(own)
    }
    if count := sum(others.values()):
        warnings.warn(
            f"The experts in {max(others, key=others.__getitem__)} do not follow transformers' experts interface, so "
            f"{count:,} such weights stay unpacked.",
            TautWarning,
            stacklevel=3,
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_experts(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Run each chosen expert once on all of its rows, and mix the results. A pickled module names this function."""
    numbers, order = top_k_index.reshape(-1).sort(stable=True)
    rows, (first, last) = order // top_k_index.shape[-1], stack_names(experts)
    chosen, counts = (found.tolist() for found in numbers.unique_consecutive(return_counts=True))
    if not chosen:
        return torch.zeros_like(hidden_states)

    def project(name: str, x: torch.Tensor) -> torch.Tensor:
        layers = [*getattr(experts, name)]
        y = torch.cat([layers[number](own) for number, own in zip(chosen, x.split(counts), strict=True)])
        return y + getattr(experts, f"{name}_bias")[numbers] if experts.has_bias else y

    inner = project(first, hidden_states[rows])
    outputs = project(last, experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts._apply_post_expert_norm(outputs, numbers)
    by_token = outputs[order.argsort()].view(*top_k_index.shape, -1)
    return (by_token * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_experts_on_every_row(experts: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    """Run each expert on those of its rows that are not zero. A pickled module names this function."""
    inputs = hidden_states.view(len(experts.down_proj), -1, hidden_states.shape[-1])
    outputs = torch.zeros_like(inputs)
    for number, is_routed in enumerate(inputs.ne(0).any(-1)):
        if is_routed.any():
            gate, up = experts.gate_up_proj[number](inputs[number, is_routed]).chunk(2, -1)
            outputs[number, is_routed] = experts.down_proj[number](experts.act_fn(gate) * up)
    return outputs.view_as(hidden_states)
