"""Measure for `taut analyze` how compressible each layer's keys and values are, after KV-CoRE."""

import html
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import entropy
from threadpoolctl import threadpool_limits

from taut.errors import InputError, check_integer
from taut.graph.plan import Plan
from taut.graph.steps import Step
from taut.kernels.device import Device
from taut.lm.calibration.chunks import CHUNK_TOKENS, chunks_of
from taut.lm.calibration.sampled_text import OWN_TEXT, openings, sample_chunks
from taut.lm.documents.reading import name_of, read_documents, spread
from taut.lm.generate.engine import Engine
from taut.lm.measure.spectra import Moment, attention_steps, keys_and_values
from taut.lm.models.source import Source
from taut.lm.state.layout import SIDES
from taut.lm.text.prompts import Prompts
from taut.lm.text.tokenizer import has_tokenizer
from taut.report.page import html_image, html_page, html_table

ENERGY = 0.99


def effective_rank(singular_values: np.ndarray) -> float:
    """Return the effective rank as a share of the width. It is 1 if all directions are used equally."""
    return float(np.exp(entropy(singular_values))) / len(singular_values) if singular_values.any() else 0.0


def rank_for(singular_values: np.ndarray, energy: float) -> int:
    sums = np.square(singular_values).cumsum()
    return int(np.searchsorted(sums, energy * sums[-1])) + 1


@dataclass(frozen=True)
class Analysis:
    model: str
    text: str
    tokens: int
    spectra: list[list[np.ndarray]]  # These are the singular values, as [layer][keys, values][direction].
    layer_numbers: list[int]  # Layers without keys and values of their own, such as recurrent ones, are left out.

    @property
    def layers(self) -> list[dict[str, dict[str, float]]]:
        return [
            {
                side: {"effective_rank": effective_rank(own), "rank_99": rank_for(own, ENERGY)}
                for side, own in zip(SIDES, layer, strict=True)
            }
            for layer in self.spectra
        ]

    @property
    def width(self) -> int:
        """Return the most directions that a layer has for its keys or its values."""
        return max(len(side) for layer in self.spectra for side in layer)


def analyze(
    source: Source, text: Path | None, chunks: int, device: Device, progress: Callable[[str, float], None]
) -> Analysis:
    check_integer("chunks", chunks, 1)
    if not (layers := attention_steps(source.plan)):
        raise InputError(f"{source.name} has no attention layers, and so no KV cache to analyze. Give another model.")
    prompts, size = Prompts(source), min(CHUNK_TOKENS, source.plan.context)
    if text:
        texts = spread(chunks_of(read_documents(text), prompts.tokenizer, size), chunks)
        if not texts:
            raise InputError(f"{text} holds no text. Give some, or leave out --text.")
    else:
        tokenizer = prompts.tokenizer if has_tokenizer(source.folder) else None
        starts = openings(chunks, source.plan.vocabulary, tokenizer, prompts.template)
        engine = Engine(source.plan, source.weights, device)
        texts = sample_chunks(engine, starts, source.end_tokens, size, partial(progress, "Writing text"))
    moments = [[Moment(step.heads.kv * size) for size in step.heads.sizes] for step in layers]
    with threadpool_limits(device.threads):
        for found in keys_and_values(source, texts, device, partial(progress, "Reading")):
            for layer, side in np.ndindex(len(moments), len(SIDES)):
                moments[layer][side].add(found[layer][side])
        spectra = [[moment.singular_values() for moment in layer] for layer in moments]
    numbers = [_layer_number(source.plan, step) for step in layers]
    return Analysis(source.name, name_of(text) if text else OWN_TEXT, sum(map(len, texts)), spectra, numbers)


def _layer_number(plan: Plan, step: Step) -> int:
    earlier = reversed(plan.steps[: plan.steps.index(step)])
    return next(linear.layer for own in earlier for linear in own.matrices if linear.layer is not None)


def analysis_page(found: Analysis) -> str:
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    layers, by_layer, spectra = (
        found.layers,
        Figure((9, 3.4), layout="constrained"),
        Figure((9, 3.6), layout="constrained"),
    )
    axes, colours = by_layer.subplots(), colormaps["viridis"].resampled(len(layers))
    for index, (side, own) in enumerate(zip(SIDES, spectra.subplots(1, 2, sharey=True), strict=True)):
        axes.plot(found.layer_numbers, [layer[side]["effective_rank"] for layer in layers], "o-", label=side)
        for number, values in enumerate(layer[index] for layer in found.spectra):
            own.semilogy(np.maximum(values / max(values[0], 1e-300), 1e-5), color=colours(number), linewidth=1)
        own.set(title=side, xlabel="direction", ylabel="" if index else "singular value over the largest")
    axes.set(xlabel="layer", ylabel="effective rank over width", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    rows = [
        [
            str(number),
            *(f"{layer[side]['effective_rank']:.3f}" for side in SIDES),
            *(f"{layer[side]['rank_99']:,}" for side in SIDES),
        ]
        for number, layer in zip(found.layer_numbers, layers, strict=True)
    ]
    header = [
        "layer",
        *(f"{side}: effective rank" for side in SIDES),
        *(f"{side}: rank for {ENERGY:.0%}" for side in SIDES),
    ]
    body = f"""<p>On {found.tokens:,} tokens of {html.escape(found.text)}. A layer has up to {found.width:,}
directions for its keys, taken before rotation, and for its values.
The fewer it uses, the more a low-rank cache can drop.</p>
{html_image(by_layer, "Effective rank by layer", dpi=130)}
<h2>Spectra</h2>
<p>A line for each layer, from the first in purple to the last in yellow.</p>
{html_image(spectra, "Singular values", dpi=130)}
{html_table(rows, header)}"""
    return html_page(f"The KV cache of {found.model}", body)
