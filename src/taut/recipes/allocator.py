"""Choose the bit width of each matrix that gives the least loss within a size, or the least size within a KL."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from taut.errors import InputError
from taut.fit.allocation import Frontier
from taut.fit.gptq import no_feedback
from taut.fit.rotated import Rotated
from taut.fit.rounding import round_columns, scale_factors
from taut.formats.grouped import GroupedMatrix
from taut.formats.matrix import Matrix
from taut.formats.transform import Transform
from taut.graph.values import Linear
from taut.kernels.device import Device
from taut.recipes.assignment import Inventory

Widths = Mapping[Rotated, float]  # Lists the methods from narrow to wide, each with a factor on its predicted loss.

WIDTHS: Widths = {Rotated(bits): 1.0 for bits in range(2, 9)}
PROBE = Rotated(4, scale_tries=2)  # Each matrix's loss is measured with this method.
_KL_ATTEMPTS = 4
_KL_MARGIN = 0.9  # The search aims for this share of the limit.
_KL_CLOSE = 0.7  # The search stops at a model that reaches this share of the limit.


def blank_matrix(linear: Linear, method: Rotated, transform: Transform) -> Matrix:
    """Return a matrix without values, which takes at least as much of a file as the fitted one will."""
    codes, scales = method.grid.shapes(linear.outputs, linear.inputs)
    blanks = np.broadcast_to(np.uint8(0), codes), np.broadcast_to(np.float16(0), scales)
    longest_scale = 2.0**-99
    return GroupedMatrix(linear.outputs, linear.inputs, method.grid, longest_scale, *blanks, transform)


class Allocator:
    """The solver of a budget. It knows the size of the folder for any choice of widths, before anything is fitted.

    An option is an index into the widths, and a choice is an option for each family of matrices.
    """

    def __init__(
        self, inventory: Inventory, widths: Widths, folder_bytes: Callable[[Mapping[str, Matrix]], int]
    ) -> None:
        """Take a function that bounds the size of a folder with given matrices, whose values it must not read."""
        self._linears, self._families, self._folder_bytes = inventory.linears(), inventory.families, folder_bytes
        self._widths, self._options = widths, [*widths]
        self._transforms = {name: self._blank_transform(linear) for name, linear in self._linears.items()}
        for group in inventory.same_input:
            shared = self._blank_transform(group[0])
            self._transforms |= {linear.name: shared for linear in group}
        self._sizes = np.array(
            [
                [len(family) * self._blank(family[0].name, option).nbytes for option in self._options]
                for family in self._families
            ]
        )
        self.least_bytes = self._bytes_with([0] * len(self._families))

    def _blank_transform(self, linear: Linear) -> Transform:
        return Transform(np.ones(linear.inputs, np.float32), self._options[0].block)

    def _blank(self, name: str, option: Rotated) -> Matrix:
        return blank_matrix(self._linears[name], option, self._transforms[name])

    def _bytes_with(self, options: list[int]) -> int:
        return self._folder_bytes({name: self._blank(name, method) for name, method in self.methods(options).items()})

    def check(self, limit: int, model: str, weight_count: int) -> None:
        """Refuse a size that even the narrowest widths exceed."""
        if limit < self.least_bytes:
            megabytes = math.ceil(self.least_bytes / 1e3) / 1e3
            bits = math.ceil(800 * self.least_bytes / weight_count) / 100
            raise InputError(
                f"{model} cannot be made as small as {limit / 1e6:,.3f} MB. At the narrowest width, "
                f"{self._options[0].bits} bits, it takes {megabytes:.3f}MB, or {bits:.2f} bits a weight. "
                "Ask for at least that."
            )

    def frontier(self, losses: Mapping[str, float], device: Device) -> Frontier:
        """Solve the knapsack for every size, given the loss that each matrix causes under PROBE.

        At another width, a matrix's loss is taken to be proportional to that width's squared error.
        """
        errors = np.array([factor * _normal_error(method, device) for method, factor in self._widths.items()])
        errors /= _normal_error(PROBE, device)
        return Frontier(
            self._sizes, np.outer([sum(losses[w.name] for w in family) for family in self._families], errors)
        )

    def within_size(self, frontier: Frontier, limit: int) -> dict[str, Rotated]:
        """Return the best methods within a limit that `check` has accepted."""
        room = limit - self.least_bytes + frontier.least_size
        # The header grows a little with the widths.
        while True:
            options = frontier.within_size(room)
            excess = self._bytes_with(options) - limit
            if excess <= 0:
                return self.methods(options)
            room -= excess

    def methods(self, options: list[int]) -> dict[str, Rotated]:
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


def _normal_error(method: Rotated, device: Device) -> float:
    """Return the mean squared error on normally distributed weights, which a Hadamard transform makes of any."""
    grid = method.grid
    weights = np.random.default_rng(0).normal(0, 30, (512, grid.group)).astype(np.float32)
    codes, scales = round_columns(
        weights, grid, no_feedback(grid.group), scale_factors(grid, method.scale_tries), device
    )
    return float(np.square(grid.levels[codes] * scales - weights).mean())
