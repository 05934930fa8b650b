import itertools

import numpy as np
import pytest
from fitting import WEIGHTS, correlated, fitted, output_error
from hypothesis import given
from hypothesis import strategies as st

from taut.errors import TautWarning
from taut.fit.allocation import Frontier, allocate_bits
from taut.fit.gptq import error_feedback
from taut.fit.rounding import round_columns, scale_factors
from taut.fit.statistics import row_factors, second_moment
from taut.formats.grouped import Grid
from taut.kernels.cpu import choose_cpu
from taut.recipes.catalogue import RECIPES


def fit(weights, inputs=None, recipe="q4"):
    return fitted(RECIPES[recipe].method, weights, inputs).decode()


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


@pytest.mark.parametrize("value", [0, np.nan])
def test_useless_statistics_fall_back_to_rounding_and_name_the_layer(value):
    with pytest.warns(TautWarning, match="of w gave no usable statistics"):
        found = fit(WEIGHTS, np.full((10, 200), value, np.float32))
    assert np.square(found - WEIGHTS).sum() / np.square(WEIGHTS).sum() < 0.0095


def test_damping_rises_until_the_factor_exists():
    moment = np.diag([1.0] * 31 + [-0.05]).astype(np.float32)
    with pytest.warns(TautWarning, match=r"layer\.7.*raised 10-fold"):
        assert error_feedback(moment, 32, 0.01, "layer.7").weights is not None
    moment[-1, -1] = -20
    with pytest.warns(TautWarning, match=r"layer\.7.*without error feedback"):
        assert error_feedback(moment, 32, 0.01, "layer.7").weights is None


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


@given(st.integers(0, 999), st.integers(1, 5), st.sampled_from([1, 64, 10**7]))
def test_the_frontier_finds_what_trying_every_mix_finds(seed, items, unit):
    random = np.random.default_rng(seed)
    sizes, losses = random.integers(1, 30, (items, 4)) * unit, random.random((items, 4))
    frontier, each = Frontier(sizes, losses), np.arange(items)
    mixes = np.array([(sizes[each, m].sum(), losses[each, m].sum()) for m in itertools.product(range(4), repeat=items)])
    for size, loss in mixes[random.integers(len(mixes), size=5)]:
        chosen = frontier.within_size(int(size))
        assert sizes[each, chosen].sum() <= size
        assert losses[each, chosen].sum() == pytest.approx(mixes[mixes[:, 0] <= size, 1].min())
        assert sizes[each, frontier.within_loss(loss + 1e-9)].sum() == mixes[mixes[:, 1] <= loss + 1e-9, 0].min()


def test_sizes_too_fine_to_count_exactly_still_stay_within_the_budget():
    random = np.random.default_rng(0)
    sizes = np.sort(random.integers(10**6, 10**9, (50, 7)))
    frontier, each = Frontier(sizes, 1 / sizes), np.arange(50)
    for budget in np.linspace(sizes[:, 0].sum(), sizes[:, -1].sum(), 20).astype(int)[:-2]:
        assert 0.98 * budget < sizes[each, frontier.within_size(budget)].sum() <= budget
