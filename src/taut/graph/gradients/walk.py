"""Walk back through the steps of a plan, and pass the gradients from their outputs to their inputs."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from taut.formats.decoding import decoded_slabs
from taut.graph.attention import Angles, Attend, ProjectHeads
from taut.graph.executor import map_steps
from taut.graph.gradients.attention import through_attention, through_heads
from taut.graph.gradients.recurrent import through_recurrence
from taut.graph.gradients.rows import (
    through_activation,
    through_clamped_swiglu,
    through_gate,
    through_gather,
    through_norm,
)
from taut.graph.plan import Experts, Plan
from taut.graph.recurrent import Recurrent
from taut.graph.routing import TINY_SUM, route, router_scores
from taut.graph.steps import (
    Activate,
    Add,
    ClampedSwiglu,
    Embed,
    Gate,
    Gather,
    Normalize,
    PlainProject,
    Project,
    Scale,
    Step,
    UnknownStepError,
)
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.interrupts import interruptible
from taut.kernels.device import Device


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
    yield from walk_back_steps(plan.steps, weights, buffers, gradients, device)
    return gradients


def walk_back_steps(
    steps: Sequence[Step],
    weights: Weights,
    buffers: dict[int, np.ndarray],
    gradients: dict[int, np.ndarray],
    device: Device,
) -> Generator[Visit, None, None]:
    """Visit some steps of a plan, and replace the `gradients` of the buffers after them by those before them."""
    for step in reversed(steps):
        if isinstance(step, Angles):
            continue
        given, inputs = [gradients.pop(y.buffer) for y in step.outputs], [columns_of(buffers, x) for x in step.inputs]
        yield Visit(step, given, buffers)
        if isinstance(step, Experts):
            passed = yield from _through_experts(step, weights, inputs, given[0], device)
        else:
            passed = _pass_back(step, weights, inputs, given)
        for value, gradient in zip(step.inputs, passed, strict=False):  # The angles get no gradient.
            if value.buffer not in gradients:
                gradients[value.buffer] = np.zeros_like(buffers[value.buffer])
            columns_of(gradients, value)[:] += gradient


def _through_experts(
    step: Experts, weights: Weights, inputs: list[np.ndarray], given: np.ndarray, device: Device
) -> Generator[Visit, None, list[np.ndarray]]:
    x, routing = inputs[0], route(step, weights, inputs[-1])
    total, log_gradients = np.zeros_like(x), np.zeros_like(routing.shares)  # The latter are of the shares' logarithms.
    for number, expert in enumerate(step.experts):
        if len(rows := np.flatnonzero(routing.chosen[:, number])):
            fed, factors = routing.feed(step, number, rows, x)
            buffers = {0: fed} | map_steps(expert.steps, weights, {expert.buffers[0]: fed}, device)
            gradient = given[rows] * factors
            passed = (yield from walk_back(expert, weights, buffers, gradient, device))[0]
            scaled = (passed, fed) if step.rule.scales_input else (gradient, buffers[expert.result.buffer])
            log_gradients[rows, number] = np.einsum("to,to->t", *scaled)
            total[rows] += passed * routing.shares[rows, number, None] if step.rule.scales_input else passed
    scores = router_scores(step, weights, inputs[-1])
    summed = log_gradients.sum(axis=1, keepdims=True)
    if step.rule.normalized:
        log_gradients -= (
            scores / ((scores * routing.chosen).sum(axis=1, keepdims=True) + TINY_SUM) * routing.chosen * summed
        )
    if step.rule.scores == "sigmoid":
        log_gradients *= 1 - scores
    elif not step.rule.normalized:
        log_gradients -= scores * summed
    routed = log_gradients @ weights.matrix(step.router).decode()
    return [total, routed] if len(inputs) > 1 else [total + routed]


@interruptible
def _pass_back(step: Step, weights: Weights, inputs: list[np.ndarray], given: list[np.ndarray]) -> list[np.ndarray]:
    match step:
        case Project() | PlainProject():
            total = np.zeros_like(inputs[0])
            for linear, gradient in zip(step.linears, given, strict=True):
                for rows, slab in decoded_slabs(weights.matrix(linear)):
                    total += gradient[:, rows] @ slab
            return [total]
        case Normalize():
            return [through_norm(step, inputs[0], given[0], step.gain(weights))]
        case Activate():
            return through_activation(step, inputs, given[0])
        case ClampedSwiglu():
            return through_clamped_swiglu(step, inputs[0], inputs[1], given[0])
        case Gate():
            return through_gate(inputs[0], inputs[1], given[0])
        case Scale():
            return [given[0] * step.factors(weights)]
        case Gather():
            return [through_gather(step, inputs[0], given[0])]
        case Add():
            return [given[0], given[0] * np.float32(step.factor)]
        case ProjectHeads():
            return [through_heads(step, weights, inputs[0], given[0])]
        case Attend():
            return through_attention(step, weights, inputs, given[0])
        case Recurrent():
            return through_recurrence(step, weights, inputs, given[0])
        case Embed():
            return []
    raise UnknownStepError(step, "The backward pass")
