"""Run the recurrent steps in plain PyTorch, token by token, on one whole sequence. These are the kernels' twins."""

import torch
from torch import Tensor
from torch.nn import functional

from taut.graph.recurrent import Convolve, DeltaRule, Recurrent, Scan, StateSpace
from taut.graph.steps import UnknownStepError
from taut.graph.weights import Weights


def recur(step: Recurrent, inputs: list[Tensor], weights: Weights) -> Tensor:
    """Return the step's output for a sequence that starts at position 0."""
    held = {name: torch.tensor(array, dtype=inputs[0].dtype) for name, array in step.record(weights).arrays.items()}
    match step:
        case Convolve():
            return _convolve(step, held, *inputs)
        case DeltaRule():
            return _delta_rule(step, held, *inputs)
        case StateSpace():
            return _state_space(step, held, *inputs)
    raise UnknownStepError(step, "The PyTorch executor")


def _convolve(step: Convolve, held: dict[str, Tensor], x: Tensor) -> Tensor:
    windows = functional.pad(x, (0, 0, step.taps - 1, 0)).unfold(0, step.taps, 1)
    y = (windows * held["weight"].T).sum(dim=2) + held.get("bias", 0)
    return functional.silu(y) if step.silu else y


def _delta_rule(step: DeltaRule, held: dict[str, Tensor], *inputs: Tensor) -> Tensor:
    queries, keys = (_unit(_for_each_head(step, x)) for x in inputs[:2])
    values = inputs[2].unflatten(1, (step.heads, -1))
    decays = torch.exp(-held["rates"] * functional.softplus(inputs[3] + held["step_bias"]))
    strengths = step.strength * torch.sigmoid(inputs[4])
    state, outputs = values.new_zeros(step.heads, step.key_size, step.value_size), []
    for query, key, value, decay, strength in zip(queries, keys, values, decays, strengths, strict=True):
        state = state * decay[:, None, None]
        state = state + _outer(key, strength[:, None] * (value - _read(state, key)))
        outputs.append(_read(state, query) * step.key_size**-0.5)
    return torch.stack(outputs).flatten(1)


def _state_space(step: StateSpace, held: dict[str, Tensor], *inputs: Tensor) -> Tensor:
    values = inputs[0].unflatten(1, (step.heads, -1))
    keys, queries = (_for_each_head(step, x) for x in inputs[1:3])
    time_steps = functional.softplus(inputs[3] + held["step_bias"]).clamp(*step.limits)
    state, outputs = values.new_zeros(step.heads, step.key_size, step.value_size), []
    for query, key, value, time_step in zip(queries, keys, values, time_steps, strict=True):
        state = state * torch.exp(-held["rates"] * time_step)[:, None, None] + _outer(key, time_step[:, None] * value)
        outputs.append(_read(state, query) + held["skip"][:, None] * value)
    return torch.stack(outputs).flatten(1)


def _for_each_head(step: Scan, x: Tensor) -> Tensor:
    """Return the groups' queries or keys as [token][head][dimension]."""
    return x.reshape(len(x), step.groups, -1).repeat_interleave(step.heads // step.groups, dim=1)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)


def _outer(keys: Tensor, values: Tensor) -> Tensor:
    return keys[:, :, None] * values[:, None, :]


def _read(state: Tensor, queries: Tensor) -> Tensor:
    return (queries[:, None, :] @ state)[:, 0]
