"""Calibrate KVTC: find the principal components of several layers' keys or values, and give each its bits."""

from collections.abc import Callable

import numpy as np

from taut.fit import lapack
from taut.fit.transform_coding import SIDE_BITS, allocate, measure_runs
from taut.interrupts import interruptible
from taut.kernels.device import Device
from taut.lm.documents.reading import spread
from taut.lm.measure.spectra import Moment, Sides, attention_steps, keys_and_values
from taut.lm.models.source import Source
from taut.lm.state.layout import SIDES
from taut.lm.state.offloaded import FIRST_EXACT

BITS = 1.5  # Each number gets this many bits on average, before DEFLATE.
# Restoring a token costs this many multiply-adds for each coded component, and an eigenbasis costs its cube.
_MOST_WIDTH = 4096
_TEXTS = 34
_HELD_OUT = 2  # Errors are measured on other tokens than the basis has seen.
_HELD_OUT_TOKENS = 128  # This many tokens are taken from each of those texts.
_MOMENT_BYTES = 2_000_000_000  # If the moments need more, the text is run again for the remaining layers.


def fit_components(
    source: Source, chunks: list[list[int]], device: Device, advance: Callable[[float], None], bits: float = BITS
) -> dict[str, np.ndarray]:
    layers = attention_steps(source.plan)
    if not layers:
        return {"layers": np.zeros(0, np.int32)}
    widths = np.array([[step.heads.kv * size for size in step.heads.sizes] for step in layers])
    width = int(widths.max())
    blocks = np.array_split(np.arange(len(layers)), -(-len(layers) // max(1, _MOST_WIDTH // width)))
    texts, tensors = spread(chunks, _TEXTS), {"layers": np.array([len(block) for block in blocks], np.int32)}
    places = list(np.ndindex(len(blocks), len(SIDES)))
    at_once = max(1, _MOMENT_BYTES // (4 * (len(blocks[0]) * width) ** 2))

    def rows_of(found: list[Sides], number: int, side: int) -> np.ndarray:
        rows = np.hstack([found[layer][side] for layer in blocks[number]])
        return rows[min(FIRST_EXACT, len(rows) - 1) :]

    for first in range(0, len(places), at_once):
        own = places[first : first + at_once]

        def report(share: float, first: int = first, count: int = len(own)) -> None:
            advance((first + share * count) / len(places))

        moments = {place: Moment(widths[blocks[place[0]], place[1]].sum(), np.float32) for place in own}
        held_out: dict[tuple[int, ...], list[np.ndarray]] = {place: [] for place in own}
        for number, found in enumerate(keys_and_values(source, texts, device, lambda share: report(share / 2))):
            for place, moment in moments.items():
                rows = rows_of(found, *place)
                if number < _HELD_OUT:
                    held_out[place].append(rows[:: -(-len(rows) // _HELD_OUT_TOKENS)].copy())
                if number >= _HELD_OUT or len(texts) <= 2 * _HELD_OUT:
                    moment.add(rows)
        for done, (number, side) in enumerate(own, 1):
            rows = np.vstack(held_out[number, side])
            parts = _fit(moments.pop((number, side)), rows, widths[blocks[number], side], bits)
            tensors |= {f"{number}.{SIDES[side]}.{name}": part for name, part in parts.items()}
            report(0.5 + 0.5 * done / len(own))
    return tensors


def _fit(moment: Moment, held_out: np.ndarray, layer_widths: np.ndarray, bits: float) -> dict[str, np.ndarray]:
    """Fit one basis. Layers are scaled to unit variance, or the late and far larger ones would take all the bits."""
    means, covariance = (moment.sum / moment.count).astype(np.float32), moment.gram / np.float32(moment.count)
    covariance -= np.outer(means, means)
    variances, squares = (
        np.array([own.mean() for own in np.split(numbers, layer_widths.cumsum()[:-1])])
        for numbers in (np.diag(covariance), np.square(means))
    )
    spreads = np.repeat(np.sqrt(np.maximum(variances, 1e-4 * squares + 1e-30)), layer_widths)
    covariance /= np.outer(spreads, spreads)
    basis = interruptible(lapack.eigh)(covariance)[1].T[::-1].copy()
    errors = measure_runs((held_out - means) / spreads @ basis.T)
    runs = allocate(errors, len(means), max(int(bits * len(means)), 2 * SIDE_BITS))
    if not any(run.bits for run in runs):  # The text never varied.
        runs = [run._replace(bits=2 * (number == 0)) for number, run in enumerate(runs)]
    basis = basis[np.repeat([run.bits > 0 for run in runs], [run.size for run in runs])]
    steps = np.abs(basis).max(axis=1) / 127
    codes, coded = (
        np.rint(basis / steps[:, None]).astype(np.int8),
        np.array([run for run in runs if run.bits], np.int32),
    )
    return {"runs": coded, "basis": codes, "steps": steps, "means": means, "spreads": spreads}
