"""A size or a KL to stay within, and the widths that do the best with it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from taut.errors import InputError, check_number
from taut.fit.allocation import Frontier
from taut.fit.feedback import no_feedback
from taut.fit.rotated import Rotated
from taut.fit.rounding import round_columns, scale_factors
from taut.formats.grouped import GroupedMatrix
from taut.formats.matrix import Matrix
from taut.formats.transform import Transform
from taut.graph.steps import Project
from taut.graph.values import Linear
from taut.kernels.device import Device
from taut.lm.compression.packaging import carried_bytes, weights_bytes
from taut.lm.compression.sensitivity import PROBE
from taut.lm.models.source import Source
from taut.sizes import parse_size

OPTIONS = tuple(Rotated(bits) for bits in range(2, 9))
_KL_ATTEMPTS = 4
_KL_MARGIN = 0.9  # Of the limit, to aim for.
_KL_CLOSE = 0.7  # Of the limit; a model that is above this is not worth making again.


@dataclass(frozen=True)
class Budget:
    """One of the three is set."""

    size: int | None = None
    bits: float | None = None
    max_kl: float | None = None

    @property
    def name(self) -> str:
        if self.size is not None:
            return f"size {self.size / 1e6:.10g}MB"
        return f"bits {self.bits:g}" if self.bits is not None else f"max-kl {self.max_kl:g}"

    def limit_bytes(self, source: Source) -> int | None:
        return self.size if self.bits is None else math.floor(Fraction(self.bits) * source.plan.weight_count() / 8)


def read_budget(size: object, bits: float | None, max_kl: float | None) -> Budget | None:
    if size is not None:
        return Budget(size=parse_size(size))
    if bits is not None:
        check_number("bits", bits, 0, 64, "for each weight")
        return Budget(bits=float(bits))
    if max_kl is not None:
        check_number("max_kl", max_kl, 0, 100, "nats")
        return Budget(max_kl=float(max_kl))
    return None


class Allocator:
    """Knows the bytes of any choice of widths before anything is fitted."""

    def __init__(self, source: Source, label_bytes: int) -> None:
        self._source, self._label_bytes = source, label_bytes
        self._linears, self._families = source.plan.linears(), source.plan.families()
        self._transforms = {name: _blank_transform(linear) for name, linear in self._linears.items()}
        for step in source.plan.all_steps():
            if isinstance(step, Project):
                shared = _blank_transform(step.linears[0])
                self._transforms |= {linear.name: shared for linear in step.linears}
        self._sizes = np.array(
            [
                [len(family) * self._blank(family[0].name, option).nbytes for option in OPTIONS]
                for family in self._families
            ]
        )

    def _blank(self, name: str, option: Rotated) -> Matrix:
        linear = self._linears[name]
        codes, scales = option.grid.shapes(linear.outputs, linear.inputs)
        blanks = np.broadcast_to(np.uint8(0), codes), np.broadcast_to(np.float16(0), scales)
        longest_scale = 2.0**-99
        return GroupedMatrix(linear.outputs, linear.inputs, option.grid, longest_scale, *blanks, self._transforms[name])

    def _bytes_with(self, options: list[int]) -> int:
        blanks = {name: self._blank(name, method) for name, method in self.methods(options).items()}
        return self.folder_bytes(blanks, whole=False)

    def folder_bytes(self, matrices: Mapping[str, Matrix], *, whole: bool) -> int:
        return weights_bytes(self._source, matrices, whole=whole) + carried_bytes(self._source) + self._label_bytes

    def check(self, budget: Budget) -> None:
        limit, least = budget.limit_bytes(self._source), self._bytes_with([0] * len(self._families))
        if limit is not None and limit < least:
            bits = math.ceil(800 * least / self._source.plan.weight_count()) / 100
            raise InputError(
                f"{self._source.name} cannot be made as small as {limit / 1e6:,.3f} MB. With every matrix at "
                f"{OPTIONS[0].bits} bits it takes {math.ceil(least / 1e3) / 1e3:.3f}MB, or {bits:.2f} bits a weight. "
                "Ask for at least that."
            )

    def frontier(self, losses: Mapping[str, float], device: Device) -> Frontier:
        """`losses` are those of PROBE. A matrix's loss follows its squared error from one width to another."""
        errors = np.array([_normal_error(option, device) for option in OPTIONS]) / _normal_error(PROBE, device)
        return Frontier(
            self._sizes, np.outer([sum(losses[w.name] for w in family) for family in self._families], errors)
        )

    def within_size(self, frontier: Frontier, limit: int) -> dict[str, Rotated]:
        room = limit - self._bytes_with([0] * len(self._families)) + frontier.least_size
        # The header grows a little with the widths.
        while (excess := self._bytes_with(options := frontier.within_size(room)) - limit) > 0:
            room -= excess
        return self.methods(options)

    def methods(self, options: list[int]) -> dict[str, Rotated]:
        return {w.name: OPTIONS[option] for family, option in zip(self._families, options, strict=True) for w in family}


def search_kl(frontier: Frontier, most: float, measure: Callable[[int, list[int]], float]) -> list[int] | None:
    """The smallest choice tried whose real KL, which measure(attempt, options) gives, is within `most`.

    The predicted KL is only near the real one, so each try corrects the aim of the next.
    """
    aim, passed, too_fine, too_coarse = most, None, 0.0, math.inf
    for attempt in range(1, _KL_ATTEMPTS + 1):
        options = frontier.within_loss(aim if passed or attempt < _KL_ATTEMPTS else 0)
        predicted = frontier.loss_of(options)
        if attempt > 1 and not too_fine < predicted < too_coarse:
            break  # Nothing lies between what passed and what failed.
        if (kl := measure(attempt, options)) > most:
            too_coarse = predicted
        elif kl > _KL_CLOSE * most:
            return options
        else:
            passed, too_fine = options, predicted
        aim = predicted * _KL_MARGIN * most / max(kl, 0.01 * most)
        if not too_fine < aim < too_coarse:
            aim = math.sqrt(too_fine * too_coarse)
    return passed


def _blank_transform(linear: Linear) -> Transform:
    return Transform(np.ones(linear.inputs, np.float32), OPTIONS[0].block)


def _normal_error(method: Rotated, device: Device) -> float:
    """The mean squared error on normal weights, which is what a Hadamard transform makes of any."""
    grid = method.grid
    weights = np.random.default_rng(0).normal(0, 30, (512, grid.group)).astype(np.float32)
    codes, scales = round_columns(
        weights, grid, no_feedback(grid.group), scale_factors(grid, method.scale_tries), device
    )
    return float(np.square(grid.levels[codes] * scales - weights).mean())
