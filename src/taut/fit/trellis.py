"""Implement the default method: scale the channels, rotate them, and find trellis codes inside GPTQ's feedback."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from taut.fit.gptq import Feedback, feedback_in_order, no_feedback
from taut.fit.method import TOKEN_CAP, Quantizer, Site
from taut.fit.rotated import DAMPING, LOOKED_UP_DAMPING
from taut.fit.rounding import LONGEST_SCALE, matrix_scale
from taut.fit.row_widths import PANEL_ROWS, RowRanking, tile_bits
from taut.fit.statistics import row_factors, second_moment
from taut.fit.transforms import balancing_transform, transform_moment, transform_rows
from taut.fit.trellis_tables import GRIDS, SPREADS
from taut.formats.dense import DenseMatrix
from taut.formats.grouped import MAX_GROUP
from taut.formats.matrix import MAX_EXTENT
from taut.formats.tiles import TILE_OUTPUTS, tile_counts
from taut.formats.transform import Transform, block_bounds, padded
from taut.formats.trellis import WIDTHS, TrellisGrid, TrellisMatrix, marked_scales, scale_values, stored_order
from taut.kernels.device import Device
from taut.kernels.program import Record, floats
from taut.store.dtypes import to_bf16, widen
from taut.store.slabs import slab_rows, slabs
from taut.system.memory import page_out_array

RING_INPUTS = 16
_MOST_WINDOWS, _MOST_PLAIN_LEVELS = 1024, 4
_LOUDEST_BLOCK_SHARE = 0.64  # A row's scale follows its loudest block once that has 1.25 times its RMS.


@dataclass(frozen=True)
class Trellis(Quantizer):
    """Trellis-coded quantization after a Hadamard transform, inside block GPTQ, as in QTIP (Tseng et al., 2024).

    Unlike the paper, a level is the sum of two small tables, the window has 8 or 10 bits in place of 16, only the
    inputs are rotated, and each row has its own width.
    """

    bits: float  # This is the mean over the rows.
    calibrated: bool = True
    span: int = 0  # If it is given, errors are fed back only within runs of this many columns, which is quicker.

    def __post_init__(self) -> None:
        self.require_between("bits", WIDTHS[0], WIDTHS[-1])
        self.require("span", range(0, MAX_EXTENT, MAX_GROUP))

    @property
    def block(self) -> int:
        return MAX_GROUP

    @property
    def needs_importance(self) -> bool:
        return self.calibrated

    def fit(self, weights: np.ndarray, site: Site) -> TrellisMatrix:
        transform, feedbacks = site.share((Trellis, self.calibrated, self.span), lambda: self._prepare(site))
        mean = _mean_row(weights, site)
        sizes, is_zero = _row_sizes(weights, mean, transform)
        importance = site.importance_of(weights) if self.calibrated else None
        widths = RowRanking(sizes**2 if importance is None else sizes**2 * importance).widths(self.bits)
        steps = sizes / np.array([SPREADS.get(bits, 0) for bits in range(WIDTHS[-1] + 1)])[widths]
        scale = matrix_scale(float(steps.max()) / 1024)
        least = np.finfo(np.float16).smallest_normal if mean.any() else 0  # A row at the mean must not count as zero.
        row_scales = marked_scales(np.where(is_zero, 0, np.maximum(steps / scale, least)), widths)
        divisors = scale_values(row_scales)
        divisors[divisors == 0] = np.inf
        inverse = Transform(1 / (transform.channel_scales * np.float32(scale)), transform.block)
        order, codes = stored_order(widths), []
        for part in slab_rows(*weights.shape):
            rows = order[part]
            slab = transform_rows(widen(weights[rows]) - mean, inverse, site.device)
            page_out_array(weights)
            slab /= divisors[rows, None]
            panels = widths[rows][::PANEL_ROWS]
            found = np.hstack([search_trellis(slab[:, run], panels, own, site.device.host) for run, own in feedbacks])
            for bits in np.unique(widths[rows])[::-1]:
                own = np.flatnonzero(widths[rows] == bits)
                tiles = found[own[0] :][: len(own) + -len(own) % TILE_OUTPUTS]  # A ring's padding has codes too.
                codes.append(GRIDS[bits].pack(tiles).reshape(-1, 64))
        stored_mean = DenseMatrix.of(mean[None]) if has_mean(*weights.shape) else None
        outputs, inputs = weights.shape
        return TrellisMatrix(
            outputs, inputs, (*GRIDS.values(),), scale, np.concatenate(codes), row_scales, transform, stored_mean
        )

    def _prepare(self, site: Site) -> tuple[Transform, list[tuple[slice, Feedback]]]:
        """Return the transform, and the feedback within each run of columns."""
        energy = site.weight_energy - sum(len(w) * _mean_row(w, site).astype(np.float64) ** 2 for w in site.readers)
        energy, columns = np.maximum(energy, 0), padded(len(energy))
        if site.inputs is None or not self.calibrated:
            return _even_transform(energy, None), [(slice(None), no_feedback(columns, ring_order(np.ones(columns))))]
        runs = [slice(start, start + (self.span or columns)) for start in range(0, columns, self.span or columns)]
        if len(runs) > 1:
            factors = row_factors(site.inputs, TOKEN_CAP)
            moments = [second_moment(site.inputs[:, run], factors, site.device) for run in runs]
        else:
            moments = [site.moment]
        transform, feedbacks = _even_transform(energy, np.concatenate([own.diagonal() for own in moments])), []
        for run, own in zip(runs, moments, strict=True):
            moment = transform_moment(own, Transform(transform.channel_scales[run], transform.block), site.device)
            damping = site.damping(LOOKED_UP_DAMPING if site.looked_up else DAMPING, len(moment))
            feedbacks.append((run, feedback_in_order(moment, ring_order(moment.diagonal()), damping, site.name)))
        return transform, feedbacks

    def blank(self, outputs: int, inputs: int, transform: Transform) -> TrellisMatrix:
        """Return a matrix without values, which takes at least as much of a file as the fitted one will."""
        lines = tile_bits(outputs, self.bits) * tile_counts(outputs, inputs)[1]
        codes, scales = np.broadcast_to(np.uint8(0), (lines, 64)), np.broadcast_to(np.float16(0), outputs)
        mean = DenseMatrix.of(np.zeros((1, inputs), np.float32)) if has_mean(outputs, inputs) else None
        return TrellisMatrix(outputs, inputs, (*GRIDS.values(),), LONGEST_SCALE, codes, scales, transform, mean)


def has_mean(outputs: int, inputs: int) -> bool:
    """Say whether a matrix is tall enough to be an embedding. The mean row of those holds up to half their energy."""
    return outputs >= 7 * inputs and outputs >= 1024


def _mean_row(weights: np.ndarray, site: Site) -> np.ndarray:
    def find() -> np.ndarray:
        return floats(np.sum([slab.sum(axis=0, dtype=np.float64) for _, slab in slabs(weights)], axis=0) / len(weights))

    return (
        site.share((_mean_row, id(weights)), find)
        if has_mean(*weights.shape)
        else np.zeros(weights.shape[1], np.float32)
    )


def _even_transform(weight_energy: np.ndarray, input_energy: np.ndarray | None) -> Transform:
    """Balance the channels, and then give the weights of each block the same energy, since a row has only one scale."""
    scales = balancing_transform(weight_energy, input_energy, MAX_GROUP).channel_scales
    bounds = np.array(block_bounds(padded(len(scales)), MAX_GROUP))
    energy = np.add.reduceat(weight_energy / scales.astype(np.float64) ** 2, bounds[:-1]) / np.diff(bounds)
    factors = np.sqrt(energy / (energy.mean() or 1) + 1e-4).repeat(np.diff(bounds))[: len(scales)]
    return Transform(widen(to_bf16(scales * factors.astype(np.float32))), MAX_GROUP)


def _row_sizes(weights: np.ndarray, mean: np.ndarray, transform: Transform) -> tuple[np.ndarray, np.ndarray]:
    """Return the RMS for which each transformed row is scaled, and which rows are zero.

    The rows need not be transformed for that, since a Hadamard transform keeps the energy of its block.
    """
    sizes, is_zero = np.empty(len(weights)), np.empty(len(weights), bool)
    bounds = np.array(block_bounds(padded(len(mean)), transform.block))
    for rows, slab in slabs(weights):
        is_zero[rows] = ~slab.any(axis=1)
        slab -= mean
        slab /= transform.channel_scales
        peak = max(slab.max(), -slab.min(), np.float32(1e-30))
        slab /= peak
        energy = np.add.reduceat(np.square(slab, out=slab), bounds[:-1], axis=1)
        loudest = (energy / np.diff(bounds)).max(axis=1)
        sizes[rows] = np.sqrt(np.maximum(energy.sum(axis=1) / bounds[-1], _LOUDEST_BLOCK_SHARE * loudest)) * float(peak)
    return np.where(is_zero, 0, sizes), is_zero


def ring_order(energy: np.ndarray) -> np.ndarray:
    """Return GPTQ's activation order. A ring covers the even or the odd inputs of a unit, so those stay together."""
    rings = np.arange(len(energy), dtype=np.int32).reshape(-1, RING_INPUTS, 2).swapaxes(1, 2).reshape(-1, RING_INPUTS)
    return rings[np.argsort(-energy[rings].sum(axis=1), kind="stable")].ravel()


def search_trellis(
    weights: np.ndarray,
    widths: np.ndarray,
    feedback: Feedback,
    device: Device,
    grids: Mapping[int, TrellisGrid] = GRIDS,
) -> np.ndarray:
    """Return the codes of weights that are in units of levels, with rows added to fill the last panel.

    `widths` has the bits of each panel. Twin: taut.fit.reference.search_trellis.
    """
    levels, plain = np.zeros((5, _MOST_WINDOWS), np.int8), np.zeros((5, _MOST_PLAIN_LEVELS), np.int8)
    for grid in (grids[bits] for bits in set(widths.tolist()) if bits < 8):
        table = grid.window_levels.astype(np.int16)
        levels[grid.bits - 2, : table.shape[1]] = table[0] - (extras := grid.table[32:] or (0,))[0]
        plain[grid.bits - 2, : len(extras)] = extras
    if extra := -len(weights) % PANEL_ROWS:
        weights = np.pad(weights, ((0, extra), (0, 0)))
    arrays = {"weights": floats(weights), "levels": levels, "plain": plain, "order": feedback.order}
    arrays["widths"] = np.ascontiguousarray(widths, np.uint8)
    if feedback.weights is not None:
        arrays["feedback"] = floats(feedback.weights)
    codes = np.empty(weights.shape, np.uint8)
    device.run_job(Record("trellis", {"inputs": weights.shape[1]}, arrays, {"codes": codes}))
    return codes
