"""What must hold for the method of every recipe."""

import numpy as np
import pytest
from fitting import WEIGHTS, correlated, fitted, normal

from taut.lm.recipes.catalogue import RECIPES
from taut.store.dtypes import to_bf16, widen

METHODS = {
    m: name
    for name, r in RECIPES.items()
    for m in [r.method, *(r.by_role.get(role, r.method) for role in ("up", "down"))]
}
pytestmark = pytest.mark.parametrize("method", METHODS, ids=METHODS.values())
INPUTS = correlated(500, 1)


def relative_error(method, weights, inputs):
    return np.linalg.norm(fitted(method, weights, inputs).decode().astype(np.float64) - weights) / np.linalg.norm(
        weights.astype(np.float64)
    )


def test_zero_constant_and_vanishing_groups(method):
    weights = WEIGHTS.copy()
    weights[0], weights[1], weights[2], weights[3, :64] = 0, 0.7, weights[2] * 1e-9, 0
    decoded = fitted(method, to_bf16(weights), INPUTS).decode()
    assert np.isfinite(decoded).all()
    assert not decoded[0].any()
    assert np.abs(decoded[2]).max() < 1e-6
    assert np.abs(decoded[1]).max() < 20
    assert not fitted(method, np.zeros_like(weights), INPUTS).decode().any()


@pytest.mark.parametrize(
    "inputs",
    [
        correlated(3, 1),
        np.repeat(correlated(1, 1), 500, axis=0),
        INPUTS * (np.arange(200) > 0),
        INPUTS * (np.arange(500) > 9)[:, None],
    ],
    ids=["few tokens", "one token", "dead channel", "zero rows"],
)
def test_singular_statistics_are_not_much_worse_than_good_ones(method, inputs):
    assert relative_error(method, WEIGHTS, inputs.astype(np.float32)) <= 2 * relative_error(method, WEIGHTS, INPUTS)


@pytest.mark.filterwarnings("ignore::taut.TautWarning")
@pytest.mark.parametrize("value", [0, np.nan])
def test_useless_statistics_leave_a_fit_to_the_weights_alone(method, value):
    assert relative_error(method, WEIGHTS, np.full((10, 200), value, np.float32)) <= 1.2 * relative_error(
        method, WEIGHTS, None
    )


@pytest.mark.parametrize("factor", [2.0**-60, 2.0**60])
def test_the_size_of_the_weights_does_not_matter(method, factor):
    weights = widen(to_bf16(WEIGHTS))
    assert relative_error(method, weights * factor, INPUTS) == pytest.approx(
        relative_error(method, weights, INPUTS), rel=1e-3
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (70, 3), (530, 33)])
def test_any_shape(method, shape):
    weights, inputs = normal(*shape), normal(300, shape[1], seed=1)
    assert relative_error(method, weights, inputs) < 0.95
    assert fitted(method, np.asfortranarray(weights).astype(np.float16), inputs).decode().shape == shape
