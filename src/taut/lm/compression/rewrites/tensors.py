"""Replace some of a model's tensors in memory."""

from dataclasses import replace
from functools import partial

import numpy as np

from taut.formats.matrix import Matrix
from taut.graph.lazy_matrices import LazyMatrices
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.lm.models.source import Source


def with_tensors(source: Source, changed: dict[str, np.ndarray]) -> Source:
    weights = source.weights
    tensors = weights.checkpoint.tensors | {weights.published_name(name): tensor for name, tensor in changed.items()}
    unchanged = [w for name, w in source.plan.linears().items() if name in weights.packed and w.tensor not in changed]
    packed = LazyMatrices({linear.name: partial(_take, weights, linear) for linear in unchanged})
    return replace(source, weights=Weights(replace(weights.checkpoint, tensors=tensors), packed))


def _take(weights: Weights, linear: Linear) -> Matrix:
    matrix = weights.matrix(linear)
    weights.release()
    return matrix
