"""Pass gradients back through the steps that work on one row at a time."""

import numpy as np
from scipy.special import expit, ndtr

from taut.graph.steps import Activate, ClampedSwiglu, Gather, Normalize


def through_norm(step: Normalize, inputs: np.ndarray, given: np.ndarray, gain: np.ndarray) -> np.ndarray:
    x, gradient = inputs.reshape(-1, step.size), (given.reshape(-1, len(gain)) * gain).reshape(-1, step.size)
    if step.centered:
        x, gradient = (rows - rows.mean(axis=1, keepdims=True) for rows in (x, gradient))
    inverse = 1 / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + step.epsilon)
    x = x * inverse
    return np.asarray((gradient - x * (gradient * x).mean(axis=1, keepdims=True)) * inverse).reshape(inputs.shape)


def through_activation(step: Activate, inputs: list[np.ndarray], given: np.ndarray) -> list[np.ndarray]:
    value, slope = _value_and_slope(step, inputs[0])
    return [given * slope * inputs[1], given * value] if len(inputs) > 1 else [given * slope]


def through_clamped_swiglu(
    step: ClampedSwiglu, gate: np.ndarray, up: np.ndarray, given: np.ndarray
) -> list[np.ndarray]:
    clamped = np.minimum(gate, step.limit)
    share = expit(step.slope * clamped)
    slope = share * (1 + step.slope * clamped * (1 - share)) * (gate < step.limit)
    factor = np.clip(up, -step.limit, step.limit) + 1
    return [given * slope * factor, given * clamped * share * (np.abs(up) < step.limit)]


def through_gate(x: np.ndarray, score: np.ndarray, given: np.ndarray) -> list[np.ndarray]:
    share = expit(score)
    return [given * share, (given * x).sum(axis=1, keepdims=True) * share * (1 - share)]


def through_gather(step: Gather, x: np.ndarray, given: np.ndarray) -> np.ndarray:
    passed = np.zeros_like(x)
    np.add.at(passed.T, np.array(step.columns), given.T)
    return passed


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
        case "relu2":
            gate, gate_slope = np.maximum(x, 0), x > 0
        case "identity":
            return x, np.ones_like(x)
        case "sigmoid":
            bounded = expit(x)
            return bounded, bounded * (1 - bounded)
        case "tanh":
            bounded = np.tanh(x / step.limit)
            return step.limit * bounded, 1 - bounded * bounded
    return x * gate, gate + x * gate_slope
