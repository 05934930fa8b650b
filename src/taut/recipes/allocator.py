"""Choose the bit width of each matrix that gives the least loss within a size, or the least size within a KL."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from taut.errors import InputError
from taut.fit.allocation import Frontier
from taut.fit.gptq import no_feedback
from taut.fit.rotated import Rotated
from taut.fit.rounding import round_columns, scale_factors
from taut.fit.row_widths import RowRanking
from taut.fit.trellis import Trellis
from taut.formats.matrix import Matrix
from taut.formats.transform import Transform
from taut.graph.values import Linear
from taut.kernels.device import Device
from taut.recipes.assignment import Inventory

Option = Rotated | Trellis


@dataclass(frozen=True)
class Widths:
    """The methods that a budget chooses among."""

    options: Mapping[Option, float]  # The narrowest is first. Each has a factor on its predicted loss.
    probe: Option  # Each matrix's loss is measured with this method, before its rows' importances are known.


SCALAR_OPTIONS = [Rotated(bits) for bits in range(2, 9)]
WIDTHS = Widths(
    dict.fromkeys([*SCALAR_OPTIONS, *(Trellis(quarters / 4) for quarters in range(8, 29))], 1.0), Trellis(4.0)
)
_KL_ATTEMPTS = 4
_KL_MARGIN = 0.9  # The search aims for this share of the limit.
_KL_CLOSE = 0.7  # The search stops at a model that reaches this share of the limit.


class Allocator:
    """The solver of a budget. It knows the size of the folder for any choice of widths, before anything is fitted.

    An option is an index into the widths, and a choice is an option for each family of matrices.
    """

    def __init__(
        self, inventory: Inventory, widths: Widths, folder_bytes: Callable[[Mapping[str, Matrix]], int]
    ) -> None:
        """Take a function that bounds the size of a folder with given matrices, whose values it must not read."""
        self._linears, self._families, self._folder_bytes = inventory.linears(), inventory.families, folder_bytes
        self._widths, self._options = widths, [*widths.options]
        self._sites = {linear.name: group[0].name for group in inventory.same_input for linear in group}
        self._transforms: dict[tuple[str, int], Transform] = {}
        self._sizes = np.array(
            [
                [len(family) * self._blank(family[0].name, option).nbytes for option in self._options]
                for family in self._families
            ]
        )
        # In a tiny model, the longer header of trellis codes can outweigh their smaller arrays.
        self._smallest = min(self._sizes.argmin(axis=1).tolist(), [0] * len(self._families), key=self._bytes_with)
        self.least_bytes = self._bytes_with(self._smallest)

    def _blank(self, name: str, option: Option) -> Matrix:
        linear, site = self._linears[name], (self._sites.get(name, name), option.block)
        if site not in self._transforms:
            self._transforms[site] = Transform(np.ones(linear.inputs, np.float32), option.block)
        return option.blank(linear.outputs, linear.inputs, self._transforms[site])

    def _bytes_with(self, options: list[int]) -> int:
        return self._folder_bytes({name: self._blank(name, method) for name, method in self.methods(options).items()})

    def check(self, limit: int, model: str, weight_count: int) -> None:
        """Refuse a size that even the narrowest widths exceed."""
        if limit < self.least_bytes:
            megabytes = math.ceil(self.least_bytes / 1e3) / 1e3
            bits = math.ceil(800 * self.least_bytes / weight_count) / 100
            raise InputError(
                f"{model} cannot be made as small as {limit / 1e6:,.3f} MB. At the narrowest width, "
                f"{self._options[0].bits:g} bits, it takes {megabytes:.3f}MB, or {bits:.2f} bits a weight. "
                "Ask for at least that."
            )

    def frontier(self, losses: Mapping[str, float], importances: Mapping[str, np.ndarray], device: Device) -> Frontier:
        """Solve the knapsack for every size, given the loss that each matrix causes under the probe's method.

        With another method, a matrix's loss is taken to be proportional to that method's squared error.
        """
        plain = {option: _normal_error(option, device) for option in self._options if isinstance(option, Rotated)}

        def errors(linear: Linear) -> np.ndarray:
            ranking = RowRanking(importances.get(linear.name, np.ones(linear.outputs)))
            return np.array(
                [ranking.error(own.bits) if isinstance(own, Trellis) else plain[own] for own in self._options]
            )

        factors = np.array([*self._widths.options.values()]) / _normal_error(self._widths.probe, device)
        by_family = [sum(losses[w.name] * errors(w) for w in family) for family in self._families]
        return Frontier(self._sizes, np.array(by_family) * factors)

    def within_size(self, frontier: Frontier, limit: int) -> dict[str, Option]:
        """Return the best methods within a limit that `check` has accepted."""
        room = limit - self.least_bytes + int(self._sizes[np.arange(len(self._sizes)), self._smallest].sum())
        # The header grows a little with the widths.
        while room >= frontier.least_size:
            options = frontier.within_size(room)
            excess = self._bytes_with(options) - limit
            if excess <= 0:
                return self.methods(options)
            room -= excess
        return self.methods(self._smallest)

    def methods(self, options: list[int]) -> dict[str, Option]:
        return {
            w.name: self._options[option]
            for family, option in zip(self._families, options, strict=True)
            for w in family
        }


def search_kl(frontier: Frontier, most: float, measure: Callable[[int, list[int]], float]) -> list[int] | None:
    """Return the smallest choice tried whose real KL is within `most`, or None if there is none.

    `measure(attempt, options)` gives the real KL. The predicted KL is only close to it, so each try corrects the aim of
    the next.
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


def _normal_error(method: Option, device: Device) -> float:
    """Return the mean squared error on normally distributed weights, which a Hadamard transform makes of any."""
    if isinstance(method, Trellis):
        return RowRanking(np.ones(1)).error(method.bits)
    grid = method.grid
    weights = np.random.default_rng(0).normal(0, 30, (512, grid.group)).astype(np.float32)
    codes, scales = round_columns(
        weights, grid, no_feedback(grid.group), scale_factors(grid, method.scale_tries), device
    )
    return float(np.square(grid.levels[codes] * scales - weights).mean() / weights.var())
