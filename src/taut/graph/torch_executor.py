"""Run a plan in plain PyTorch, on one whole sequence. This is the slow twin of the native executor."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from taut.graph.attention import Angles, Attend, ProjectHeads
from taut.graph.plan import Experts
from taut.graph.recurrent import Recurrent
from taut.graph.steps import Embed, PlainProject, Project, Step, UnknownStepError
from taut.graph.torch_attention import attend
from taut.graph.torch_recurrence import recur
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.kernels.torch_steps import mixing_function, row_function


def run_steps(
    steps: Sequence[Step], weights: Weights, tokens: Sequence[int], given: Mapping[Value, np.ndarray] | None = None
) -> dict[int, torch.Tensor]:
    """Return every buffer by its number. Like the kernels, it rounds the inputs of packed matrices and the KV cache."""
    buffers = {value.buffer: torch.tensor(array) for value, array in (given or {}).items()}
    for step in steps:
        inputs = [buffers[value.buffer][:, value.offset : value.offset + value.width] for value in step.inputs]
        if isinstance(step, Project | PlainProject):
            results = [_multiply(inputs[0], linear, weights) for linear in step.linears]
        else:
            results = [_run_step(step, inputs, weights, torch.tensor(tokens))]
        buffers |= {value.buffer: result for value, result in zip(step.outputs, results, strict=True)}
    return buffers


def _run_step(step: Step, inputs: list[torch.Tensor], weights: Weights, tokens: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(len(tokens))
    match step:
        case Embed(table=table):
            rows = torch.tensor(weights.matrix(table).decode())
            return rows[positions if table.role == "position" else tokens] * step.factor
        case Angles(rope=rope):
            long = rope.long_after is not None and len(tokens) > rope.long_after
            frequencies = torch.tensor(rope.long_frequencies if long else rope.frequencies, dtype=torch.float32)
            angles = positions[:, None] * frequencies
            return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.factor
        case Experts():
            return _mix(step, inputs, weights)
        case ProjectHeads():
            return torch.cat(
                [_multiply(inputs[0][:, read], linear, weights) for linear, read, _ in step.heads()], dim=1
            )
        case Attend():
            return attend(step, inputs, weights)
        case Recurrent():
            return recur(step, inputs, weights)
    if step.properties.phase != "row":
        raise UnknownStepError(step, "The PyTorch executor")
    return row_function(step.record(weights))(*inputs)


def _multiply(x: torch.Tensor, linear: Linear, weights: Weights) -> torch.Tensor:
    matrix, bias = weights.matrix(linear), weights.bias(linear)
    product = torch.tensor(matrix.multiply(x.numpy()))
    return product if bias is None else product + torch.tensor(bias)


def _mix(step: Experts, inputs: list[torch.Tensor], weights: Weights) -> torch.Tensor:
    def run_expert(number: int, x: torch.Tensor) -> torch.Tensor:
        expert = step.experts[number]
        return run_steps(expert.steps, weights, [0] * len(x), {expert.buffers[0]: x.numpy()})[expert.result.buffer]

    return mixing_function(step.record(weights), run_expert)(inputs[0], _multiply(inputs[-1], step.router, weights))
