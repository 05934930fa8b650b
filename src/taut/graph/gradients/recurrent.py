"""Pass gradients back through the recurrent steps.

A scan is differentiated in its attention form, one head at a time, so no state is stored: its outputs are
(queries @ keys.T * decays) @ writes, where decays[t, s] is what is left at token t of the write of token s.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import expit

from taut.graph.recurrent import Convolve, DeltaRule, Recurrent, Scan, StateSpace
from taut.graph.steps import UnknownStepError
from taut.graph.weights import Weights

_LEAST_LOG_DECAY = -40.0  # Smaller decays count as zero, since subnormal floats would slow the products.


def through_recurrence(
    step: Recurrent, weights: Weights, inputs: list[np.ndarray], given: np.ndarray
) -> list[np.ndarray]:
    """Return the gradient of each input, given that of the output."""
    held = step.record(weights).arrays
    match step:
        case Convolve():
            return [_through_convolution(step, held, inputs[0], given)]
        case DeltaRule():
            return _through_delta_rule(step, held, inputs, given)
        case StateSpace():
            return _through_state_space(step, held, inputs, given)
    raise UnknownStepError(step, "The backward pass")


def _through_convolution(step: Convolve, held: dict[str, np.ndarray], x: np.ndarray, given: np.ndarray) -> np.ndarray:
    tokens = len(x)
    if step.silu:
        padded = np.pad(x, ((step.taps - 1, 0), (0, 0)))
        y = sum(weight * padded[tap : tap + tokens] for tap, weight in enumerate(held["weight"])) + held.get("bias", 0)
        gate = expit(y)
        given = given * gate * (1 + y * (1 - gate))
    padded = np.pad(given, ((0, step.taps - 1), (0, 0)))
    return np.asarray(sum(weight * padded[age : age + tokens] for age, weight in enumerate(held["weight"][::-1])))


def _through_delta_rule(
    step: DeltaRule, held: dict[str, np.ndarray], inputs: list[np.ndarray], given: np.ndarray
) -> list[np.ndarray]:
    (queries, query_norms), (keys, key_norms) = (_unit(_by_head(x, step.groups)) for x in inputs[:2])
    values, given = _by_head(inputs[2], step.heads), _by_head(given * np.float32(step.key_size**-0.5), step.heads)
    decay_gates, write_gates = (inputs[3] + held["step_bias"]).T, expit(inputs[4].T)
    log_decays, strengths = -held["rates"][:, None] * np.logaddexp(0, decay_gates), step.strength * write_gates
    to_queries, to_keys, to_values, to_log_decays, to_strengths = map(
        np.zeros_like, (queries, keys, values, log_decays, strengths)
    )
    for group, heads in enumerate(_groups(step)):
        scores, overlaps = queries[group] @ keys[group].T, np.tril(keys[group] @ keys[group].T, -1)
        to_scores, to_overlaps = np.zeros_like(scores), np.zeros_like(scores)
        for head in heads:
            # A token writes strength * (value - recall @ writes), and recalls only earlier ones: a triangular system.
            decays, strength = _decays(log_decays[head]), strengths[head][:, None]
            recall = overlaps * decays
            system = strength * recall
            writes = _solve(system, strength * values[head], "N")
            read = _through_read(scores, decays, writes, given[head])
            to_targets = _solve(system, read.to_writes, "T")
            to_values[head] = strength * to_targets
            to_strengths[head] = (to_targets * (values[head] - recall @ writes)).sum(axis=1)
            to_recall = -to_values[head] @ writes.T
            to_scores += read.to_scores
            to_overlaps += to_recall * decays
            to_log_decays[head] = _through_decays(read.to_scores * scores + to_recall * recall)
        to_overlaps = np.tril(to_overlaps, -1)
        to_queries[group] = to_scores @ keys[group]
        to_keys[group] = to_scores.T @ queries[group] + (to_overlaps + to_overlaps.T) @ keys[group]
    return [
        _by_token(_through_unit(queries, query_norms, to_queries)),
        _by_token(_through_unit(keys, key_norms, to_keys)),
        _by_token(to_values),
        (to_log_decays * -held["rates"][:, None] * expit(decay_gates)).T,
        (to_strengths * strengths * (1 - write_gates)).T,
    ]


def _through_state_space(
    step: StateSpace, held: dict[str, np.ndarray], inputs: list[np.ndarray], given: np.ndarray
) -> list[np.ndarray]:
    values, given = _by_head(inputs[0], step.heads), _by_head(given, step.heads)
    keys, queries = (_by_head(x, step.groups) for x in inputs[1:3])
    gates = (inputs[3] + held["step_bias"]).T
    unclipped = np.logaddexp(0, gates)
    time_steps = np.clip(unclipped, *step.limits)
    to_queries, to_keys, to_values, to_time_steps = map(np.zeros_like, (queries, keys, values, time_steps))
    for group, heads in enumerate(_groups(step)):
        scores = queries[group] @ keys[group].T
        to_scores = np.zeros_like(scores)
        for head in heads:
            rate, time_step = held["rates"][head], time_steps[head][:, None]
            read = _through_read(scores, _decays(-rate * time_steps[head]), time_step * values[head], given[head])
            to_scores += read.to_scores
            to_values[head] = time_step * read.to_writes + held["skip"][head] * given[head]
            to_time_steps[head] = (read.to_writes * values[head]).sum(axis=1)
            to_time_steps[head] -= rate * _through_decays(read.to_scores * scores)
        to_queries[group], to_keys[group] = to_scores @ keys[group], to_scores.T @ queries[group]
    to_gates = to_time_steps * (time_steps == unclipped) * expit(gates)
    return [_by_token(to_values), _by_token(to_keys), _by_token(to_queries), to_gates.T]


class _ReadGradients(NamedTuple):
    to_scores: np.ndarray
    to_writes: np.ndarray


def _through_read(scores: np.ndarray, decays: np.ndarray, writes: np.ndarray, given: np.ndarray) -> _ReadGradients:
    return _ReadGradients(given @ writes.T * decays, (scores * decays).T @ given)


def _decays(log_decays: np.ndarray) -> np.ndarray:
    """Return what is left at each token (a row) of what each token wrote (a column)."""
    totals = np.cumsum(log_decays, dtype=np.float64)
    logs = (totals[:, None] - totals).astype(np.float32)
    is_left = np.tri(len(totals), dtype=bool) & (logs > _LEAST_LOG_DECAY)
    return np.asarray(np.exp(np.clip(logs, _LEAST_LOG_DECAY, 0)) * is_left)


def _through_decays(to_logs: np.ndarray) -> np.ndarray:
    """Return the gradient of each token's log decay, given that of the logarithm of each entry of `_decays`."""
    to_totals = to_logs.sum(axis=1, dtype=np.float64) - to_logs.sum(axis=0, dtype=np.float64)
    return np.cumsum(to_totals[::-1])[::-1]


def _solve(below_diagonal: np.ndarray, right: np.ndarray, transpose: str) -> np.ndarray:
    found = solve_triangular(below_diagonal, right, transpose, lower=True, unit_diagonal=True, check_finite=False)
    return np.asarray(found)


def _unit(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norms = np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + 1e-6)
    return x / norms, norms


def _through_unit(units: np.ndarray, norms: np.ndarray, given: np.ndarray) -> np.ndarray:
    return np.asarray((given - units * (given * units).sum(axis=-1, keepdims=True)) / norms)


def _groups(step: Scan) -> np.ndarray:
    return np.arange(step.heads).reshape(step.groups, -1)


def _by_head(rows: np.ndarray, heads: int) -> np.ndarray:
    return np.ascontiguousarray(rows.reshape(len(rows), heads, -1).swapaxes(0, 1))


def _by_token(heads: np.ndarray) -> np.ndarray:
    return heads.swapaxes(0, 1).reshape(heads.shape[1], -1)
