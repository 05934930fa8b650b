"""Measure how much KL each matrix's quantization error causes, for all matrices from the same few backward passes.

To second order, a change d of the logits costs d^T F d / 2, with F the covariance of the predicted distribution. Draw
a vector with that covariance and pass it back, and the cost of a change e of a matrix's outputs is the expectation of
(gradient . e)^2 / 2. Rounding errors of different rows are independent, so each row's share is squared on its own,
which takes most of the noise out of the estimate.
"""

import math
import shutil
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from taut.errors import ModelError
from taut.graph.attention import ProjectHeads
from taut.graph.gradients.walk import Visit, columns_of, walk_back_steps
from taut.graph.plan import Experts
from taut.graph.steps import Embed, Project
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.compression.activations import Activations, run_steps
from taut.lm.compression.effort import Effort
from taut.lm.compression.fitting import fit_model
from taut.lm.compression.importance import ImportanceMeter, Importances
from taut.lm.compression.memory import stretches
from taut.lm.documents.reading import spread
from taut.lm.models.source import Source
from taut.recipes.allocator import WIDTHS
from taut.report.progress import Progress
from taut.store.tensor_file import temporary_tensor_file

_GRADIENT_TOKENS = 256  # Every activation of a text in one stretch is held at once.
_TEXTS_AT_ONCE = 8  # The values between stretches wait on the disk for this many.
_Measured = Project | ProjectHeads | Embed


class Sensitivity(NamedTuple):
    losses: dict[str, float]  # Has the KL, in nats per token, that each quantized matrix would cause on its own.
    importances: Importances


def gradient_texts(chunks: list[list[int]], effort: Effort) -> list[list[int]]:
    """Return the texts for the backward pass. They come from the chunks that a probe is not fitted to."""
    return [chunk[:_GRADIENT_TOKENS] for chunk in spread(chunks[1::2] or chunks, effort.gradient_texts)]


def probe(
    source: Source,
    kept: Collection[str],
    chunks: list[list[int]],
    effort: Effort,
    folder: Path,
    device: Device,
    progress: Progress,
) -> Sensitivity:
    """Fit a probe, and measure its errors on other chunks than it was fitted to, as the final error will be."""
    methods = effort.applied_to({name: WIDTHS.probe for name in source.plan.linears() if name not in kept})
    fitted = spread(chunks[::2], effort.probe_chunks)
    quantized = fit_model(source, methods, fitted, folder, device, partial(progress, "Probing"))
    texts, advance = gradient_texts(chunks, effort), partial(progress, "Measuring sensitivity")
    found = measure_sensitivity(source, quantized, texts, device, advance, kept)
    if not math.isfinite(sum(found.losses.values())):
        raise ModelError(f"{source.name} gives values that are not finite. Check its weights.")
    del quantized  # Windows does not remove a file that is mapped.
    shutil.rmtree(folder, ignore_errors=True)
    return found


def output_errors(
    step: _Measured | Experts,
    quantized: Weights,
    text: list[int],
    buffers: dict[int, np.ndarray],
    device: Device,
) -> dict[str, np.ndarray]:
    """Return the output error of each matrix, or of a step's experts or heads together, on the original's inputs."""
    given = {Value(value.buffer, buffers[value.buffer].shape[1]): buffers[value.buffer] for value in step.inputs}
    found = run_steps([step], quantized, text[: len(buffers[step.outputs[0].buffer])], given, device)
    named = step.linears if isinstance(step, Project) else [step.table if isinstance(step, Embed) else step]
    return {
        part.name: found[value.buffer] - columns_of(buffers, value)
        for part, value in zip(named, step.outputs, strict=True)
    }


def measure_sensitivity(
    source: Source,
    quantized: Weights | None,
    texts: list[list[int]],
    device: Device,
    advance: Callable[[float], None],
    kept: Collection[str] = (),
) -> Sensitivity:
    """Measure the rows' importances, and the losses of the `quantized` matrices if there are any."""
    losses, meter = dict.fromkeys(source.plan.linears(), 0.0), ImportanceMeter(source.plan)
    others, random = [quantized] if quantized else [], np.random.default_rng(0)
    advance(0.0)
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        some = texts[first : first + _TEXTS_AT_ONCE]
        for text, (step, gradients, buffers), done in _walk_back(source, others, some, random, device):
            if isinstance(step, Project):
                meter.add(step, columns_of(buffers, step.inputs[0]), gradients)
            if quantized and isinstance(step, _Measured) and any(linear.name not in kept for linear in step.matrices):
                _add_losses(losses, step, output_errors(step, quantized, text, buffers, device), gradients)
            advance((first + done * len(some)) / len(texts))
            del gradients, buffers
    advance(1.0)
    tokens = sum(map(len, texts))
    return Sensitivity({name: loss / (2 * tokens) for name, loss in losses.items()}, meter.importances())


def _walk_back(
    source: Source, others: list[Weights], texts: list[list[int]], random: np.random.Generator, device: Device
) -> Iterator[tuple[list[int], Visit, float]]:
    """Visit each step of the original with each text, and say what share is done. The caller also reads `others`.

    A large model is cut into stretches. A first pass saves the values between them, and the second runs each stretch
    again, from the last to the first, with all texts. So the original is read twice for all of `texts`.
    """
    plan, original = source.plan, source.weights
    parts = stretches(plan.steps, range(len(plan.steps)), [original, *others], max(map(len, texts)))
    activations, starts = Activations(plan, texts, device), []
    for part in parts:
        activations.advance(part.start, original)
        original.release()
        starts.append(_on_disk(activations.values))
    gradients: list[dict[int, np.ndarray]] = [{} for _ in texts]
    for done, part in enumerate(reversed(parts)):
        steps, start = plan.steps[part.start : part.stop], starts.pop()
        for number, text in enumerate(texts):
            given = activations.of_text(number, start)
            buffers = {value.buffer: rows for value, rows in given.items()}
            buffers |= run_steps(steps, original, text, given, device)
            if not done:
                gradients[number][plan.result.buffer] = _draw(buffers[plan.result.buffer], random)
            for visit in walk_back_steps(steps, original, buffers, gradients[number], device):
                yield text, visit, (done + number / len(texts)) / len(parts)
                if visit.step.matrices and visit.buffers is buffers and len(parts) == 1:
                    for weights in others:
                        weights.release()
            del buffers, visit
        for weights in (original, *others):
            weights.release()


def _add_losses(
    losses: dict[str, float], step: _Measured, errors: dict[str, np.ndarray], gradients: list[np.ndarray]
) -> None:
    for (name, error), gradient in zip(errors.items(), gradients, strict=True):
        by_output = np.square(np.einsum("to,to->o", gradient, error), dtype=np.float64)
        names = [linear.name for linear in step.linears] if isinstance(step, ProjectHeads) else [name]
        for own_name, part in zip(names, np.split(by_output, len(names)), strict=True):
            losses[own_name] += float(part.sum())


def _draw(logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return a random vector for each token, with the covariance of its predicted distribution."""
    chances = softmax(logits, axis=1)
    draw = np.sqrt(chances) * (2 * random.integers(2, size=chances.shape, dtype=np.int8) - 1)
    draw -= chances * draw.sum(axis=1, keepdims=True)
    return np.asarray(draw)


def _on_disk(values: dict[Value, np.ndarray]) -> dict[Value, np.ndarray]:
    if not values:
        return {}
    named = {str(value.buffer): rows for value, rows in values.items()}
    saved = temporary_tensor_file(named, "the activations between layers", lambda: None).tensors
    return {value: saved[str(value.buffer)] for value in values}
