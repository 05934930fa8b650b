"""From an atom's moments to its calibrated, rotation-invariant descriptor, and back, as slot code."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from taut.potential.architecture import Architecture
from taut.potential.harmonics import QUADRUPOLES, coupling, exponents, harmonic_coefficients
from taut.potential.model import Model
from taut.potential.slots import ONE, SlotCode, Term

# These follow csrc/potential/contract.h.
LINE = 16
NORMS, INVERSE_NORMS, MOMENTS = (1, 2), (3, 4), 5


def whole_lines(count: int) -> int:
    return -(-count // LINE) * LINE


class MomentLayout:
    """Where the kernels put each of an atom's moments. The two sums of the envelope come first."""

    def __init__(self, architecture: Architecture) -> None:
        self.narrow = max(8, architecture.channels_of(1))
        self.wide = architecture.channels - self.narrow
        self.wide_columns = whole_lines(self.wide + architecture.modes + 1) if self.wide else 0
        self.angular: dict[int, np.ndarray] = {}  # By degree: [channel][monomial].
        used = 2 + self.narrow
        for degree in architecture.degrees:
            shape = (architecture.channels_of(degree), len(exponents(degree)))
            self.angular[degree] = used + np.arange(math.prod(shape)).reshape(shape)
            used += math.prod(shape)
        self.isotropic = np.append(2 + np.arange(self.narrow), whole_lines(used) + np.arange(self.wide))
        self.size = whole_lines(used) + self.wide_columns


@dataclass(frozen=True)
class Invariants:
    """The slots hold: one, norms, inverse norms, moments, their gradients, the network's inputs, their gradients."""

    layout: MomentLayout
    forward: SlotCode
    backward: SlotCode
    inputs: int  # The first slot of each.
    input_gradients: int


def compile_invariants(model: Model, features: int) -> Invariants:
    """`features` is the number of inputs that follow the invariants."""
    layout, count = MomentLayout(model.architecture), model.architecture.invariants
    inputs = MOMENTS + 2 * layout.size
    gradients = inputs + count + features
    forward = SlotCode(gradients + whole_lines(count))
    entries = zip(_entries(model, layout, forward), model["mean"][:count], model["stddev"][:count], strict=True)
    for index, (terms, mean, deviation) in enumerate(entries):
        forward.add(_scaled([*terms, (-mean, ONE, ONE)], 1 / deviation), inputs + index)

    backward, pulls = forward.reversed({inputs + index: gradients + index for index in range(count)})
    for moment, (norm, inverse) in enumerate(zip(NORMS, INVERSE_NORMS, strict=True)):
        square = backward.add([(1, inverse, inverse)])
        through_norm = backward.add([*pulls[norm], (-1, backward.add(pulls[inverse]), square)])
        pulls[MOMENTS + moment] = [(0.5, through_norm, inverse)]
    for slot in range(MOMENTS, MOMENTS + layout.size):
        backward.add(pulls[slot], slot + layout.size)
    return Invariants(layout, forward, backward, inputs, gradients)


def _scaled(terms: list[Term], by: float) -> list[Term]:
    return [(factor * by, a, b) for factor, a, b in terms]


def _entries(model: Model, layout: MomentLayout, code: SlotCode) -> Iterator[list[Term]]:
    """The terms of each raw entry, in the descriptor's order."""
    architecture = model.architecture

    def multiply(rows: list[list[int]], matrix: np.ndarray, by: int = ONE) -> list[list[int]]:
        columns = matrix.T.tolist()
        return [[code.add(zip(column, row, itertools.repeat(by))) for column in columns] for row in rows]

    def transposed(rows: list[list[int]]) -> list[list[int]]:
        return [list(column) for column in zip(*rows, strict=True)]

    yield from ([(1.0, MOMENTS + moment, INVERSE_NORMS[0])] for moment in layout.isotropic.tolist())
    probes = {}  # By degree: [probe][m].
    for degree, places in layout.angular.items():
        vectors = multiply((MOMENTS + places).tolist(), harmonic_coefficients(degree), INVERSE_NORMS[1])
        if degree <= 2:
            vectors = transposed(multiply(transposed(vectors), np.eye(len(places)) + model[f"mixing.{degree}"]))
        for u, v in itertools.combinations_with_replacement(vectors, 2):
            yield [(1 if u is v else math.sqrt(2), a, b) for a, b in zip(u, v, strict=True)]
        projects = f"probes.{degree}" in model.weights
        probes[degree] = transposed(multiply(transposed(vectors), model[f"probes.{degree}"])) if projects else vectors

    def contract(tensor: np.ndarray, u: list[int], v: list[int]) -> list[int]:
        return [code.add((float(part[i, j]), u[i], v[j]) for i, j in np.argwhere(part)) for part in tensor]

    @functools.cache
    def last_two(degrees: tuple[int, int, int], second: int, third: int) -> list[int]:
        return contract(coupling(degrees), probes[degrees[1]][second], probes[degrees[2]][third])

    for degrees, (first, second, third), weight in architecture.bispectrum():
        yield [(weight, a, b) for a, b in zip(probes[degrees[0]][first], last_two(degrees, second, third), strict=True)]
    # The coupling of degrees 1, 1 and 2 is a multiple of the quadrupole matrix, so its products serve here too.
    ratio = float(np.linalg.norm(QUADRUPOLES)) ** 2
    for third, second in itertools.product(range(len(probes[2])), range(len(probes[1]))):
        yield [(ratio, part, part) for part in last_two((1, 1, 2), second, third)]
    yield from ([(1, norm, ONE)] for norm in NORMS)
