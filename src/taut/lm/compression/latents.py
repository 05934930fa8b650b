"""Calibrate Palu (Chang et al., 2024): find a low-rank basis for each group of heads, with ranks by Fisher score.

The whitened SVD of W keeps the leading eigenvectors U of W X X^T W^T, and gives U U^T W. So the bases come from the
keys and values themselves, and serve whatever format the projections have.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import softmax

from taut.graph.gradients.walk import columns_of, walk_back
from taut.graph.steps import Project
from taut.kernels.device import Device
from taut.lm.compression.activations import run_steps
from taut.lm.documents.reading import spread
from taut.lm.measure.spectra import Moment, attention_steps, head_columns, keys_and_values
from taut.lm.models.source import Source
from taut.lm.state.layout import SIDES, round_up

RATIO = 0.7
_GROUP_HEADS = 4
_RANK_STEP = 32
_TEXTS = 16
_GRADIENT_TEXTS, _GRADIENT_TOKENS = 4, 256


def fisher_scores(source: Source, texts: Sequence[list[int]], device: Device) -> np.ndarray:
    """Return the RMS gradient of the next-token loss in the key and value weights, as [layer][keys, values]."""
    plan, layers = source.plan, attention_steps(source.plan)
    makers = {value.buffer: step for step in plan.steps for value in step.outputs}
    readers: dict[int, list[tuple[int, int, np.ndarray]]] = {}
    for number, side in np.ndindex(len(layers), 2):
        buffer, columns = layers[number].inputs[1 + side].buffer, head_columns(layers[number], side)
        while not isinstance(makers[buffer], Project):  # A norm of each head may come between.
            earlier = makers[buffer].inputs[0]
            buffer, columns = earlier.buffer, columns + earlier.offset
        readers.setdefault(buffer, []).append((number, side, columns))
    squares = np.zeros((len(layers), 2))
    for text in texts:
        buffers = run_steps(plan.steps, source.weights, text, {}, device)
        logit_grads = softmax(buffers[plan.steps[-1].outputs[0].buffer], axis=1)
        logit_grads[np.arange(len(text) - 1), text[1:]] -= 1
        logit_grads[-1] = 0
        for step, gradients, own in walk_back(plan, source.weights, buffers, logit_grads, device):
            if own is not buffers:
                continue
            for value, gradient in zip(step.outputs, gradients, strict=True):
                for number, side, columns in readers.get(value.buffer, []):
                    of_weights = gradient[:, columns].T @ columns_of(buffers, step.inputs[0])
                    squares[number, side] += np.square(of_weights, dtype=np.float64).mean()
    return np.sqrt(squares / len(texts))


def share_ranks(scores: np.ndarray, width: int, ratio: float) -> np.ndarray:
    """Share out ranks in proportion to the scores. Whatever exceeds the width goes to the others."""
    step = _RANK_STEP if width >= 4 * _RANK_STEP else 16
    scores = np.maximum(scores, 1e-9 * scores.max() + 1e-300)
    ranks, is_full = np.zeros(scores.shape), np.zeros(scores.shape, bool)
    while not is_full.all():
        left = width * (ratio * scores.size - is_full.sum())
        ranks = np.where(is_full, width, scores * left / scores[~is_full].sum())
        if not (ranks > width).any():
            break
        is_full |= ranks > width
    return np.asarray(
        np.where(ranks >= width, round_up(width, 16), np.clip(np.rint(ranks / step) * step, step, round_up(width, 16))),
        int,
    )


def fit_latents(
    source: Source, chunks: list[list[int]], device: Device, advance: Callable[[float], None], ratio: float = RATIO
) -> dict[str, np.ndarray]:
    layers = attention_steps(source.plan)
    members = [max(count for count in range(1, _GROUP_HEADS + 1) if step.heads.kv % count == 0) for step in layers]
    widths = np.array([count * step.heads.size for count, step in zip(members, layers, strict=True)])
    groups = [step.heads.kv // count for count, step in zip(members, layers, strict=True)]
    moments = {
        (number, side): [Moment(widths[number]) for _ in range(groups[number])]
        for number, side in np.ndindex(len(layers), 2)
    }
    for found in keys_and_values(source, spread(chunks, _TEXTS), device, lambda share: advance(0.6 * share)):
        for (number, side), own in moments.items():
            for moment, rows in zip(own, np.hsplit(found[number][side], len(own)), strict=True):
                moment.add(rows)
    texts = [chunk[:_GRADIENT_TOKENS] for chunk in spread(chunks, _GRADIENT_TEXTS)]
    scores, ranks, tensors = fisher_scores(source, texts, device), np.zeros((len(layers), 2), int), {}
    for width in np.unique(widths).tolist():  # Only layers whose groups are equally wide trade ranks.
        ranks[widths == width] = share_ranks(scores[widths == width], width, ratio)
    for (number, side), rank in np.ndenumerate(ranks):
        bases = np.zeros((groups[number], widths[number], rank), np.float16)
        for basis, moment in zip(bases, moments[number, side], strict=True):
            basis[:, : widths[number]] = np.linalg.eigh(moment.gram)[1][:, ::-1][:, :rank]
        tensors[f"{number}.{SIDES[side]}"] = bases
    advance(1.0)
    return tensors
