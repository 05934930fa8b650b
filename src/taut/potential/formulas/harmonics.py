"""Define real spherical harmonics B as polynomials.

They are scaled so that the sum over m of B(u) B(v) is the Legendre polynomial P(u.v).
"""

import functools
from math import sqrt

import numpy as np

from taut.potential.architecture import TRIPLE_SIGNS, Triple

# Each harmonic has a factor and its monomials' coefficients. Powers of u.u are multiplied out, so it is homogeneous.
_HARMONICS: dict[int, list[tuple[float, dict[str, int]]]] = {
    1: [(1, {"x": 1}), (1, {"y": 1}), (1, {"z": 1})],
    2: [
        (sqrt(3), {"xy": 1}),
        (sqrt(3), {"yz": 1}),
        (1 / 2, {"zz": 2, "xx": -1, "yy": -1}),
        (sqrt(3), {"xz": 1}),
        (sqrt(3) / 2, {"xx": 1, "yy": -1}),
    ],
    3: [
        (sqrt(5 / 8), {"xxy": 3, "yyy": -1}),
        (sqrt(15), {"xyz": 1}),
        (sqrt(3 / 8), {"yzz": 4, "xxy": -1, "yyy": -1}),
        (1 / 2, {"zzz": 2, "xxz": -3, "yyz": -3}),
        (sqrt(3 / 8), {"xzz": 4, "xxx": -1, "xyy": -1}),
        (sqrt(15) / 2, {"xxz": 1, "yyz": -1}),
        (sqrt(5 / 8), {"xxx": 1, "xyy": -3}),
    ],
    4: [
        (sqrt(35) / 2, {"xxxy": 1, "xyyy": -1}),
        (sqrt(70) / 4, {"xxyz": 3, "yyyz": -1}),
        (sqrt(5) / 2, {"xyzz": 6, "xxxy": -1, "xyyy": -1}),
        (sqrt(10) / 4, {"yzzz": 4, "xxyz": -3, "yyyz": -3}),
        (1 / 8, {"zzzz": 8, "xxzz": -24, "yyzz": -24, "xxxx": 3, "xxyy": 6, "yyyy": 3}),
        (sqrt(10) / 4, {"xzzz": 4, "xxxz": -3, "xyyz": -3}),
        (sqrt(5) / 4, {"xxzz": 6, "yyzz": -6, "xxxx": -1, "yyyy": 1}),
        (sqrt(70) / 4, {"xxxz": 1, "xyyz": -3}),
        (sqrt(35) / 8, {"xxxx": 1, "xxyy": -6, "yyyy": 1}),
    ],
}

# These are the symmetric traceless matrices that a degree-2 vector stands for, as [m][row][column].
QUADRUPOLES = np.array(
    [
        [[0, 1, 0], [1, 0, 0], [0, 0, 0]],
        [[0, 0, 0], [0, 0, 1], [0, 1, 0]],
        np.diag([-1, -1, 2]) / sqrt(3),
        [[0, 0, 1], [0, 0, 0], [1, 0, 0]],
        [[1, 0, 0], [0, -1, 0], [0, 0, 0]],
    ]
) / sqrt(2)


def exponents(degree: int) -> np.ndarray:
    """Return the exponents of x, y and z in each monomial, in the order that the kernels use."""
    return np.array([(degree - rest, rest - z, z) for rest in range(degree + 1) for z in range(rest + 1)])


def monomials(units: np.ndarray, degree: int) -> np.ndarray:
    powers = np.cumprod([np.ones_like(units), *[units] * degree], axis=0)
    x, y, z = exponents(degree).T
    return np.asarray((powers[x, :, 0] * powers[y, :, 1] * powers[z, :, 2]).T)


@functools.cache
def harmonic_coefficients(degree: int) -> np.ndarray:
    """Return the matrix [monomial][m] that converts monomials to harmonics."""
    names = ["x" * x + "y" * y + "z" * z for x, y, z in exponents(degree)]
    return np.array([[factor * terms.get(name, 0) for factor, terms in _HARMONICS[degree]] for name in names], float)


@functools.cache
def coupling(degrees: Triple) -> np.ndarray:
    """Return the coupling tensor [m1][m2][m3]: three harmonics' product, averaged over the sphere and normalized."""
    heights, weights = np.polynomial.legendre.leggauss(7)  # With 13 angles, this quadrature is exact to degree 12.
    height, angle = (grid.ravel() for grid in np.meshgrid(heights, np.arange(13) * 2 * np.pi / 13))
    radius = np.sqrt(1 - height**2)
    units = np.stack([radius * np.cos(angle), radius * np.sin(angle), height], axis=1)
    values = (monomials(units, degree) @ harmonic_coefficients(degree) for degree in degrees)
    average = np.einsum("p,pa,pb,pc->abc", np.tile(weights, 13), *values)
    average *= TRIPLE_SIGNS[degrees] / np.linalg.norm(average)
    return np.where(np.abs(average) < 1e-12, 0, average)
