"""Pass gradients back through attention."""

import numpy as np
from scipy.special import softmax

from taut.graph.attention import Attend, ProjectHeads
from taut.graph.weights import Weights


def through_heads(step: ProjectHeads, weights: Weights, x: np.ndarray, given: np.ndarray) -> np.ndarray:
    passed = np.zeros_like(x)
    for linear, read, written in step.heads():
        passed[:, read] = given[:, written] @ weights.matrix(linear).decode()
    return passed


def through_attention(step: Attend, weights: Weights, inputs: list[np.ndarray], given: np.ndarray) -> list[np.ndarray]:
    tokens, heads = len(given), step.heads
    shapes = [(heads.queries, heads.size), (heads.kv, heads.size), (heads.kv, heads.value_size)]
    places = [np.arange(count)[:, None] * step.head_stride + np.arange(size) for count, size in shapes]
    if heads.latent:
        places.append(np.arange(heads.queries * heads.latent).reshape(heads.queries, -1))

    def by_head(rows: np.ndarray) -> np.ndarray:
        """Turn [token][head][dimension] into [KV head][its query head][token][dimension]."""
        return np.ascontiguousarray(rows.reshape(tokens, heads.kv, -1, rows.shape[2]).transpose(1, 2, 0, 3))

    def rotate(x: np.ndarray, direction: int) -> np.ndarray:
        if not step.angles:
            return x
        cosine, sine = np.split(inputs[-1], 2, axis=1)
        a, b, rest = np.split(x, [cosine.shape[1], 2 * cosine.shape[1]], axis=-1)
        return np.concatenate([a * cosine - direction * b * sine, b * cosine + direction * a * sine, rest], axis=-1)

    queries, keys, values, *latent = (by_head(x[:, place]) for x, place in zip(inputs, places, strict=False))
    queries, keys, given = rotate(queries, 1), rotate(keys, 1), by_head(given.reshape(tokens, heads.queries, -1))
    if latent:
        queries, keys = np.concatenate([queries, *latent], axis=-1), np.concatenate([keys, values], axis=-1)
    shares, slope = _shares(step, weights, queries @ keys.mT)
    scores = given @ values.mT
    scores = (scores - (scores * shares).sum(axis=-1, keepdims=True)) * shares * slope
    of_queries, of_latent_queries = np.split(rotate(scores @ keys, -1), [heads.size], axis=-1)
    of_keys, of_latents = np.split(rotate((scores.mT @ queries).sum(axis=1, keepdims=True), -1), [heads.size], axis=-1)
    of_values = (shares.mT @ given).sum(axis=1, keepdims=True) + (of_latents if latent else 0)
    passed = [np.zeros_like(x) for x in inputs[: len(places)]]
    for rows, place, gradient in zip(passed, places, [of_queries, of_keys, of_values, of_latent_queries], strict=False):
        rows[:, place] = gradient.transpose(2, 0, 1, 3).reshape(tokens, *place.shape)
    return passed


def _shares(step: Attend, weights: Weights, products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the attention weights, and the slope of each score in its product of a query and a key."""
    tokens = products.shape[-1]
    slope = np.full((tokens, 1), step.scale, np.float32)
    if step.query_growth:
        slope *= step.query_growth.factors(np.arange(tokens))[:, None]
    scores = products * slope
    if step.cap:
        bounded = np.tanh(scores / step.cap)
        scores, slope = step.cap * bounded, slope * (1 - bounded * bounded)
    scores = np.where(step.visibility(tokens), scores, -np.inf)
    if step.sinks:
        sinks = weights.vector(step.sinks, step.heads.queries).reshape(step.heads.kv, -1, 1, 1)
        scores = np.concatenate([scores, sinks.repeat(tokens, axis=2)], axis=-1)
    return softmax(scores, axis=-1)[..., :tokens], slope
