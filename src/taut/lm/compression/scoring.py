"""Compare a compressed model with its original, a few layers at a time, so that neither has to fit in memory."""

from collections.abc import Iterator, Mapping
from itertools import islice, starmap
from typing import NamedTuple

import numpy as np

from taut.graph.executor import Executor
from taut.graph.steps import Project
from taut.kernels.device import Device
from taut.lm.compression.activations import Activations
from taut.lm.measure.evaluation import Quality, kl_divergences, log_softmax, quality_of, scored_count
from taut.lm.models.source import Source
from taut.report.progress import Advance

_UNSCORED_PART = 8  # The first eighth of a passage has too little context to say much.


class Scores(NamedTuple):
    quality: Quality  # This is what `taut eval` would measure on the chunks.
    cosine: float  # This is the mean cosine of their logits.
    kl_by_kind: dict[str, float]


def compare(
    model: Source,
    original: Source,
    chunks: list[list[int]],
    passages: Mapping[str, list[int]],
    device: Device,
    advance: Advance,
) -> Scores:
    """Score the chunks, and a passage for each kind of text. Each model is read once."""
    texts = [(chunk, scored_count(chunk)) for chunk in chunks]
    texts += [(passage, (len(passage) - 1) - (len(passage) - 1) // _UNSCORED_PART) for passage in passages.values()]
    found = _logits(model, texts, device, lambda share: advance(0.3 * share))
    expected = _logits(original, texts, device, lambda share: advance(0.3 + 0.6 * share))
    cosines: list[float] = []

    def log_probabilities(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):  # The next step refuses logits that are not finite.
            lengths = float(np.linalg.norm(ours)) * float(np.linalg.norm(theirs))
            cosines.append(min(1.0, float(np.vdot(ours, theirs)) / lengths) if lengths else 1.0)
        return log_softmax(ours, model), log_softmax(theirs, original)

    pairs = starmap(log_probabilities, zip(found, expected, strict=True))
    quality, cosine = quality_of(islice(pairs, len(chunks)), chunks), float(np.mean(cosines))
    by_kind = {kind: float(kl_divergences(*pair).mean()) for kind, pair in zip(passages, pairs, strict=True)}
    for source in (model, original):
        source.weights.release()
    advance(1.0)
    return Scores(quality, cosine, by_kind)


def _logits(
    source: Source, texts: list[tuple[list[int], int]], device: Device, advance: Advance
) -> Iterator[np.ndarray]:
    """Yield the logits that predict the last tokens of each text, which comes with their number."""
    plan, weights = source.plan, source.weights
    head = max(index for index, step in enumerate(plan.steps) if isinstance(step, Project))
    activations = Activations(plan, [text[:-1] for text, _ in texts], device)
    activations.advance(head, weights, advance)
    weights.release()
    executor = Executor.of_steps(plan.steps[head:], weights, device, [*activations.values, plan.result])
    for number, (_, wanted) in enumerate(texts):
        logits = np.empty((wanted, plan.vocabulary), np.float32)
        executor.map([rows[len(rows) - len(logits) :] for rows in activations.of_text(number).values()], [logits])
        yield logits
