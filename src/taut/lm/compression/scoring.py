"""Compare a compressed model with its original, a few layers at a time, so that neither has to fit in memory."""

from collections.abc import Iterator
from itertools import starmap

import numpy as np

from taut.graph.executor import Executor
from taut.graph.steps import Project
from taut.kernels.device import Device
from taut.lm.compression.activations import Activations
from taut.lm.measure.evaluation import Quality, log_softmax, quality_of, scored_count
from taut.lm.models.source import Source
from taut.report.progress import Advance


def compare(
    model: Source, original: Source, chunks: list[list[int]], device: Device, advance: Advance
) -> tuple[Quality, float]:
    """Return what `taut eval` would measure on these chunks, and the logits' mean cosine. Each model is read once."""
    found = _logits(model, chunks, device, lambda share: advance(0.3 * share))
    expected = _logits(original, chunks, device, lambda share: advance(0.3 + 0.6 * share))
    cosines: list[float] = []

    def log_probabilities(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):  # The next step refuses logits that are not finite.
            lengths = float(np.linalg.norm(ours)) * float(np.linalg.norm(theirs))
            cosines.append(min(1.0, float(np.vdot(ours, theirs)) / lengths) if lengths else 1.0)
        return log_softmax(ours, model), log_softmax(theirs, original)

    quality = quality_of(starmap(log_probabilities, zip(found, expected, strict=True)), chunks)
    for source in (model, original):
        source.weights.release()
    advance(1.0)
    return quality, float(np.mean(cosines))


def _logits(source: Source, chunks: list[list[int]], device: Device, advance: Advance) -> Iterator[np.ndarray]:
    plan, weights = source.plan, source.weights
    head = max(index for index, step in enumerate(plan.steps) if isinstance(step, Project))
    activations = Activations(plan, [chunk[:-1] for chunk in chunks], device)
    activations.advance(head, weights, advance)
    weights.release()
    executor = Executor.of_steps(plan.steps[head:], weights, device, [*activations.values, plan.result])
    for number, chunk in enumerate(chunks):
        logits = np.empty((scored_count(chunk), plan.vocabulary), np.float32)
        executor.map([rows[len(rows) - len(logits) :] for rows in activations.of_text(number).values()], [logits])
        yield logits
