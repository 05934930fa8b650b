"""Run a plan in plain PyTorch, on one whole sequence. This is the slow twin of the native executor."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from taut.graph.plan import Experts
from taut.graph.steps import Angles, Attend, Embed, Project, Step, UnknownStepError
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.kernels.torch_steps import row_function


def run_steps(
    steps: Sequence[Step], weights: Weights, tokens: Sequence[int], given: Mapping[Value, np.ndarray] | None = None
) -> dict[int, torch.Tensor]:
    """Return every buffer by its number. Like the kernels, it rounds the inputs of packed matrices and the KV cache."""
    buffers = {value.buffer: torch.tensor(array) for value, array in (given or {}).items()}
    for step in steps:
        inputs = [buffers[value.buffer][:, value.offset : value.offset + value.width] for value in step.inputs]
        if isinstance(step, Project):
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
            return _mix(step, inputs[0], weights)
        case Attend():
            return _attend(step, inputs, positions)
    if step.properties.phase != "row":
        raise UnknownStepError(step, "The PyTorch executor")
    return row_function(step.record(weights))(*inputs)


def _multiply(x: torch.Tensor, linear: Linear, weights: Weights) -> torch.Tensor:
    matrix, bias = weights.matrix(linear), weights.bias(linear)
    product = torch.tensor(matrix.multiply(x.numpy()))
    return product if bias is None else product + torch.tensor(bias)


def _mix(step: Experts, x: torch.Tensor, weights: Weights) -> torch.Tensor:
    shares, chosen = _multiply(x, step.router, weights).softmax(dim=1).topk(step.chosen)
    shares = shares / shares.sum(dim=1, keepdim=True) if step.normalized else shares
    mixed = torch.zeros_like(x)
    for number, expert in enumerate(step.experts):
        rows, ranks = torch.where(chosen == number)
        if len(rows):
            buffers = run_steps(expert.steps, weights, [0] * len(rows), {expert.buffers[0]: x[rows].numpy()})
            mixed[rows] += shares[rows, ranks, None] * buffers[expert.result.buffer]
    return mixed


def _attend(step: Attend, inputs: list[torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
    queries, keys, values = (x.unfold(1, step.heads.size, step.head_stride).transpose(0, 1) for x in inputs[:3])
    if len(inputs) > 3:
        queries, keys = _rotate(queries, inputs[3]), _rotate(keys, inputs[3])
    age = positions[:, None] - positions
    visible = (age >= 0) & (age < (step.window or len(positions)))
    mixed = functional.scaled_dot_product_attention(
        queries, _as_cached_keys(keys), _as_cached_values(values), visible, scale=step.scale, enable_gqa=True
    )
    return mixed.transpose(0, 1).flatten(1)


def _rotate(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    cosine, sine = angles.chunk(2, dim=1)
    half = cosine.shape[1]
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], dim=-1)


def _as_cached_keys(heads: torch.Tensor) -> torch.Tensor:
    largest, top_code = heads.abs().amax(dim=-1, keepdim=True).clamp(min=2**-40), torch.tensor(32767.0)
    return torch.round(heads * (top_code / largest)) * (largest / top_code)


def _as_cached_values(heads: torch.Tensor) -> torch.Tensor:
    exponent = torch.frexp(heads.abs().amax(dim=-1, keepdim=True)).exponent - 1
    scale = torch.exp2(exponent.clamp(-24, 126).float())
    return (heads / scale).half().float() * scale
