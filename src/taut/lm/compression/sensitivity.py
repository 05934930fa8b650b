"""Measure how much KL each matrix's quantization error causes, for all matrices from the same few backward passes.

To second order, a change d of the logits costs d^T F d / 2, with F the covariance of the predicted distribution. Draw
a vector with that covariance and pass it back, and the cost of a change e of a matrix's outputs is the expectation of
(gradient . e)^2 / 2. Rounding errors of different rows are independent, so each row's share is squared on its own,
which takes most of the noise out of the estimate.
"""

import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax

from taut.errors import ModelError
from taut.graph.gradients import columns_of, walk_back
from taut.graph.plan import Experts
from taut.graph.steps import Embed, Project
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.compression.activations import run_steps
from taut.lm.compression.fitting import fit_model
from taut.lm.documents.reading import spread
from taut.lm.models.source import Source
from taut.recipes.allocator import PROBE
from taut.report.progress import Progress

_PROBE_CHUNKS = 24
_GRADIENT_TEXTS = 8
_GRADIENT_TOKENS = 256  # Every activation of a text is held at once.


def probe_losses(
    source: Source, chunks: list[list[int]], folder: Path, device: Device, progress: Progress
) -> dict[str, float]:
    """Fit a probe, and measure its errors on other chunks than it was fitted to, as the final error will be."""
    methods, fitted = dict.fromkeys(source.plan.linears(), PROBE), spread(chunks[::2], _PROBE_CHUNKS)
    probe = fit_model(source, methods, fitted, folder, device, partial(progress, "Probing"))
    texts = [chunk[:_GRADIENT_TOKENS] for chunk in spread(chunks[1::2] or chunks, _GRADIENT_TEXTS)]
    losses = measure_losses(source, probe, texts, device, partial(progress, "Measuring sensitivity"))
    if not math.isfinite(sum(losses.values())):
        raise ModelError(f"{source.name} gives values that are not finite. Check its weights.")
    shutil.rmtree(folder, ignore_errors=True)
    return losses


def output_errors(
    step: Project | Embed | Experts, quantized: Weights, text: list[int], buffers: dict[int, np.ndarray], device: Device
) -> dict[str, np.ndarray]:
    """Return the output error of each of the step's matrices, or of its experts together, on the original's inputs."""
    given = {Value(value.buffer, buffers[value.buffer].shape[1]): buffers[value.buffer] for value in step.inputs}
    found = run_steps([step], quantized, text[: len(buffers[step.outputs[0].buffer])], given, device)
    named = step.linears if isinstance(step, Project) else [step.table if isinstance(step, Embed) else step]
    return {
        part.name: found[value.buffer] - columns_of(buffers, value)
        for part, value in zip(named, step.outputs, strict=True)
    }


def measure_losses(
    source: Source, quantized: Weights, texts: list[list[int]], device: Device, advance: Callable[[float], None]
) -> dict[str, float]:
    """Return the KL, in nats per token, that each quantized matrix would cause if it alone replaced the original."""
    plan, random = source.plan, np.random.default_rng(0)
    losses = dict.fromkeys(plan.linears(), 0.0)
    advance(0.0)
    for number, text in enumerate(texts, 1):
        buffers = run_steps(plan.steps, source.weights, text, {}, device)
        chances = softmax(buffers[plan.steps[-1].outputs[0].buffer], axis=1)
        draw = np.sqrt(chances) * (2 * random.integers(2, size=chances.shape, dtype=np.int8) - 1)
        draw -= chances * draw.sum(axis=1, keepdims=True)
        for step, gradients, own in walk_back(plan, source.weights, buffers, draw, device):
            if isinstance(step, Project | Embed):
                errors = output_errors(step, quantized, text, own, device)
                for (name, error), gradient in zip(errors.items(), gradients, strict=True):
                    losses[name] += float(np.square(np.einsum("to,to->o", gradient, error), dtype=np.float64).sum())
                quantized.checkpoint.release()
        del buffers, own
        advance(number / len(texts))
    return {name: loss / (2 * sum(map(len, texts))) for name, loss in losses.items()}
