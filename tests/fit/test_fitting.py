import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import weights_of

from taut.errors import TautWarning
from taut.fit.allocation import allocate_bits
from taut.fit.feedback import error_feedback
from taut.fit.rounding import round_columns, scale_factors
from taut.fit.statistics import row_factors, second_moment
from taut.formats.grouped import Grid
from taut.kernels.cpu import choose_cpu
from taut.lm.compression.fitting import fit_together
from taut.lm.plan import Linear
from taut.lm.recipes import RECIPES

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_t(4, (48, 200)).astype(np.float32)
MIXING = RANDOM.normal(size=(200, 200)) * 0.97 ** np.arange(200)[:, None] * RANDOM.lognormal(size=200)


def correlated(count, seed):
    return (np.random.default_rng(seed).normal(size=(count, 200)) @ MIXING).astype(np.float32)


def fit(weights, inputs=None, recipe="q4"):
    linear, chosen = Linear("w", "up", *weights.shape), RECIPES[recipe]
    grids = {linear: chosen.grid(chosen.bits)}
    fitted = fit_together(grids, weights_of({"w.weight": weights}), inputs, chosen.damping, chosen, choose_cpu())
    return fitted["w"].decode()


def output_error(fitted, weights=WEIGHTS):
    unseen = correlated(500, 2)
    return np.square(unseen @ (fitted - weights).T).sum() / np.square(unseen @ weights.T).sum()


@pytest.mark.parametrize(
    ("recipe", "bound"), {"q2": 0.1175, "q3": 0.0345, "q4": 0.0095, "q5": 0.0035, "q8": 6e-5}.items()
)
def test_heavy_tails_round_as_well_as_a_normal_distribution(recipe, bound):
    assert np.square(fit(WEIGHTS, recipe=recipe) - WEIGHTS).sum() / np.square(WEIGHTS).sum() < bound


def test_calibration_cuts_the_error_on_unseen_inputs():
    assert output_error(fit(WEIGHTS, correlated(2000, 1))) < 0.25 * output_error(fit(WEIGHTS))


def test_error_feedback_is_gptq():
    """Against the paper's own loop, on the Cholesky factor of the inverse."""
    inputs, grid = correlated(1000, 1)[:, :64].astype(np.float64), Grid(5, 64)
    moment = inputs.T @ inputs
    feedback = error_feedback(moment.astype(np.float32), 64, 0.01, "w")
    codes, scales = round_columns(WEIGHTS[:, :64], grid, feedback, scale_factors(grid, 4), choose_cpu())

    order = np.argsort(-moment.diagonal())
    damped = (moment + 0.01 * moment.diagonal().mean() * np.eye(64))[order][:, order]
    upper, weights = np.linalg.cholesky(np.linalg.inv(damped)).T, WEIGHTS[:, order].astype(np.float64)
    expected = np.zeros_like(codes)
    for j, column in enumerate(order):
        level = np.clip(np.rint(weights[:, j] / scales[:, 0]), -16, 15)
        expected[:, column] = level + 16
        weights[:, j:] -= np.outer((weights[:, j] - level * scales[:, 0]) / upper[j, j], upper[j, j:])
    assert (codes == expected).all(axis=1).mean() > 0.95


@pytest.mark.parametrize(
    "inputs",
    [correlated(3, 1), np.repeat(correlated(1, 1), 500, axis=0), correlated(500, 1) * (np.arange(200) > 0)],
    ids=["few tokens", "one token", "dead channel"],
)
def test_singular_statistics_still_give_a_close_matrix(inputs):
    assert np.square(fit(WEIGHTS, inputs.astype(np.float32)) - WEIGHTS).sum() / np.square(WEIGHTS).sum() < 0.2


@pytest.mark.parametrize("value", [0, np.nan])
def test_useless_statistics_fall_back_to_rounding_and_name_the_layer(value):
    with pytest.warns(TautWarning, match="of w gave no usable statistics"):
        fitted = fit(WEIGHTS, np.full((10, 200), value, np.float32))
    assert np.square(fitted - WEIGHTS).sum() / np.square(WEIGHTS).sum() < 0.0095


def test_damping_rises_until_the_factor_exists():
    moment = np.diag([1.0] * 31 + [-0.05]).astype(np.float32)
    with pytest.warns(TautWarning, match=r"layer\.7.*raised 10-fold"):
        assert error_feedback(moment, 32, 0.01, "layer.7").weights is not None
    moment[-1, -1] = -20
    with pytest.warns(TautWarning, match=r"layer\.7.*without error feedback"):
        assert error_feedback(moment, 32, 0.01, "layer.7").weights is None


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("inputs", [None, correlated(500, 1)], ids=["plain", "calibrated"])
def test_zero_constant_and_vanishing_groups(recipe, inputs):
    weights = WEIGHTS.copy()
    weights[0], weights[1], weights[2] = 0, 0.7, weights[2] * 1e-9
    fitted = fit(weights, inputs, recipe)
    assert np.isfinite(fitted).all()
    assert not fitted[0].any()
    assert output_error(fitted[1:2], weights[1:2]) < 0.5
    assert np.abs(fitted[2]).max() < 1e-6
    assert not fit(np.zeros_like(weights), inputs, recipe).any()


@pytest.mark.parametrize("factor", [2.0**-60, 2.0**60])
def test_the_size_of_the_weights_does_not_matter(factor):
    assert np.array_equal(fit(WEIGHTS * factor), fit(WEIGHTS) * factor)


def test_a_massive_token_does_not_drown_the_others():
    inputs = correlated(300, 1)
    loud = inputs.copy()
    loud[0] *= 1e4
    usual, found = (second_moment(x, row_factors(x, 3.0), choose_cpu()) for x in (inputs, loud))
    assert np.linalg.norm(found - usual) < 0.2 * np.linalg.norm(usual)


def test_spare_bits_go_where_they_remove_the_most_loss():
    sizes, losses = {"small": 10, "large": 100, "idle": 10}, {"small": 5.0, "large": 10.0, "idle": 0.1}
    assert allocate_bits(sizes, losses, 4, 4.1) == {"small": 5, "large": 4, "idle": 4}
    assert allocate_bits(sizes, losses, 4, 5) == {"small": 6, "large": 5, "idle": 4}


@given(st.lists(st.tuples(st.integers(1, 999), st.floats(0, 9)), min_size=1), st.integers(2, 8), st.floats(0, 3))
def test_allocation_fills_its_budget_and_never_passes_it(matrices, least, spare):
    sizes, losses = ({str(name): matrix[column] for name, matrix in enumerate(matrices)} for column in (0, 1))
    bits = allocate_bits(sizes, losses, least, least + spare)
    left = (least + spare) * sum(sizes.values()) - sum(bits[name] * size for name, size in sizes.items())
    assert left > -1e-6
    assert all(least <= bits[name] <= 8 and (bits[name] == 8 or size > left - 1e-6) for name, size in sizes.items())
