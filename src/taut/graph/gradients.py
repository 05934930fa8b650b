"""Run the backward pass of a plan on one text, in NumPy and for activations only.

Budgets use it, so that compressing needs no PyTorch. Its twin is autograd through transformers.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr, softmax

from taut.graph.executor import map_steps
from taut.graph.plan import Experts, Plan
from taut.graph.routing import route
from taut.graph.steps import Activate, Add, Angles, Attend, Embed, Normalize, Project, Step, UnknownStepError
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.interrupts import interruptible
from taut.kernels.device import Device
from taut.store.slabs import slabs


def columns_of(buffers: dict[int, np.ndarray], value: Value) -> np.ndarray:
    return buffers[value.buffer][:, value.offset : value.offset + value.width]


class Visit(NamedTuple):
    step: Step
    gradients: list[np.ndarray]  # There is one for each output.
    buffers: dict[int, np.ndarray]  # These come from the forward pass of its plan, which may be an expert's.


def walk_back(
    plan: Plan, weights: Weights, buffers: dict[int, np.ndarray], result_gradients: np.ndarray, device: Device
) -> Generator[Visit, None, dict[int, np.ndarray]]:
    """Visit each step, the last one first. Return the gradients of the buffers that no step writes."""
    gradients = {plan.result.buffer: result_gradients}
    for step in reversed(plan.steps):
        if isinstance(step, Angles):
            continue
        given, inputs = [gradients.pop(y.buffer) for y in step.outputs], [columns_of(buffers, x) for x in step.inputs]
        yield Visit(step, given, buffers)
        if isinstance(step, Experts):
            passed = [(yield from _through_experts(step, weights, inputs[0], given[0], device))]
        else:
            passed = _pass_back(step, weights, inputs, given)
        for value, gradient in zip(step.inputs, passed, strict=False):  # The angles get no gradient.
            if value.buffer not in gradients:
                gradients[value.buffer] = np.zeros_like(buffers[value.buffer])
            columns_of(gradients, value)[:] += gradient
    return gradients


def _through_experts(
    step: Experts, weights: Weights, x: np.ndarray, given: np.ndarray, device: Device
) -> Generator[Visit, None, np.ndarray]:
    routing = route(step, weights, x)
    total, score_gradients = np.zeros_like(x), np.zeros_like(routing.shares)
    for number, expert in enumerate(step.experts):
        if len(rows := np.flatnonzero(routing.chosen[:, number])):
            buffers = {0: x[rows]} | map_steps(expert.steps, weights, {expert.buffers[0]: x[rows]}, device)
            gradient = given[rows] * routing.shares[rows, number, None]
            score_gradients[rows, number] = np.einsum("to,to->t", gradient, buffers[expert.result.buffer])
            total[rows] += (yield from walk_back(expert, weights, buffers, gradient, device))[0]
    in_softmax = routing.shares * routing.chosen if step.normalized else routing.shares
    score_gradients -= in_softmax * score_gradients.sum(axis=1, keepdims=True)
    return np.asarray(total + score_gradients @ weights.matrix(step.router).decode())


@interruptible
def _pass_back(step: Step, weights: Weights, inputs: list[np.ndarray], given: list[np.ndarray]) -> list[np.ndarray]:
    match step:
        case Project():
            total = np.zeros_like(inputs[0])
            for linear, gradient in zip(step.linears, given, strict=True):
                packed = weights.packed.get(linear.name)
                for rows, slab in slabs(packed.decode() if packed else weights.dense(linear)):
                    total += gradient[:, rows] @ slab
            return [total]
        case Normalize():
            return [_through_norm(step, inputs[0], given[0], step.gain(weights))]
        case Activate():
            value, slope = _value_and_slope(step, inputs[0])
            return [given[0] * slope * inputs[1], given[0] * value] if len(inputs) > 1 else [given[0] * slope]
        case Add():
            return [given[0], given[0] * np.float32(step.factor)]
        case Attend():
            return _through_attention(step, inputs, given[0])
        case Embed():
            return []
    raise UnknownStepError(step, "The backward pass")


def _through_norm(step: Normalize, inputs: np.ndarray, given: np.ndarray, gain: np.ndarray) -> np.ndarray:
    x, gradient = inputs.reshape(-1, step.size), given.reshape(-1, step.size) * gain
    if step.centered:
        x, gradient = (rows - rows.mean(axis=1, keepdims=True) for rows in (x, gradient))
    inverse = 1 / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + step.epsilon)
    x = x * inverse
    return np.asarray((gradient - x * (gradient * x).mean(axis=1, keepdims=True)) * inverse).reshape(inputs.shape)


def _value_and_slope(step: Activate, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    match step.function:
        case "silu":
            gate = expit(x)
            gate_slope = gate * (1 - gate)
        case "gelu":
            gate, gate_slope = ndtr(x), np.exp(-0.5 * x * x) * 0.39894228
        case "gelu_tanh":
            gate = expit(x * (1.5957691 + 0.07135482 * x * x))
            gate_slope = gate * (1 - gate) * (1.5957691 + 3 * 0.07135482 * x * x)
        case "relu":
            gate, gate_slope = (x > 0).astype(np.float32), 0
        case "tanh":
            bounded = np.tanh(x / step.limit)
            return step.limit * bounded, 1 - bounded * bounded
    return x * gate, gate + x * gate_slope


def _through_attention(step: Attend, inputs: list[np.ndarray], given: np.ndarray) -> list[np.ndarray]:
    tokens, heads = len(given), step.heads
    places = [
        np.arange(count)[:, None] * step.head_stride + np.arange(heads.size) for count in (heads.queries, heads.kv)
    ]
    places.append(places[1])

    def by_head(rows: np.ndarray) -> np.ndarray:
        """Return the rows as [KV head][its query head][token][dimension]."""
        return np.ascontiguousarray(rows.reshape(tokens, heads.kv, -1, heads.size).transpose(1, 2, 0, 3))

    def rotate(x: np.ndarray, direction: int) -> np.ndarray:
        if len(inputs) < 4:
            return x
        cosine, sine = np.split(inputs[3], 2, axis=1)
        a, b, rest = np.split(x, [cosine.shape[1], 2 * cosine.shape[1]], axis=-1)
        return np.concatenate([a * cosine - direction * b * sine, b * cosine + direction * a * sine, rest], axis=-1)

    queries, keys, values = (by_head(x[:, place]) for x, place in zip(inputs, places, strict=False))
    queries, keys, given = rotate(queries, 1), rotate(keys, 1), by_head(given)
    age = np.arange(tokens)[:, None] - np.arange(tokens)
    visible = (age >= 0) & (age < (step.window or tokens))
    shares = softmax(np.where(visible, queries @ keys.mT * step.scale, -np.inf), axis=-1)
    scores = given @ values.mT
    scores = (scores - (scores * shares).sum(axis=-1, keepdims=True)) * shares * step.scale
    found = [
        scores @ keys,
        (scores.mT @ queries).sum(axis=1, keepdims=True),
        (shares.mT @ given).sum(axis=1, keepdims=True),
    ]
    passed = [np.zeros_like(x) for x in inputs[:3]]
    for rows, place, gradient in zip(
        passed, places, [rotate(found[0], -1), rotate(found[1], -1), found[2]], strict=True
    ):
        rows[:, place] = gradient.transpose(2, 0, 1, 3).reshape(tokens, *place.shape)
    return passed
