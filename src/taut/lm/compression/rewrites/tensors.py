"""Replace some of a model's tensors in memory."""

from dataclasses import replace

import numpy as np

from taut.graph.weights import Weights
from taut.lm.models.source import Source


def with_tensors(source: Source, changed: dict[str, np.ndarray]) -> Source:
    checkpoint = source.weights.checkpoint
    return replace(source, weights=Weights(replace(checkpoint, tensors=checkpoint.tensors | changed)))
