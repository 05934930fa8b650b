"""The trellis method: a width for each row, the mean row, and the size that budgets count on."""

import itertools

import numpy as np
import pytest
from fitting import WEIGHTS, correlated, fitted, normal, output_error, squared_error
from hypothesis import given
from hypothesis import strategies as st

from taut.fit.method import Site
from taut.fit.rotated import Rotated
from taut.fit.row_widths import RowRanking
from taut.fit.trellis import Trellis
from taut.fit.trellis_tables import ERRORS
from taut.formats.decoding import decoded_slabs
from taut.formats.trellis import WIDTHS
from taut.graph.packed_operator import PackedOperator
from taut.kernels.cpu import Cpu, choose_cpu
from taut.store import slabs


@pytest.mark.parametrize("bits", range(2, 7))
def test_it_beats_plain_codes_in_fewer_bytes(bits):
    """The inputs' spectrum falls slowly, as a model's does. A ring's 16 columns lose the feedback among themselves."""
    weights = np.random.default_rng(0).standard_t(4, (128, 512)).astype(np.float32)
    mixing = normal(512, 512, seed=1) / np.sqrt(np.arange(20, 532, dtype=np.float32))[:, None]
    ours, plain = (fitted(method(bits), weights, normal(3000, 512, seed=2) @ mixing) for method in (Trellis, Rotated))
    errors = [np.square(mixing @ (matrix.decode() - weights).T).sum() for matrix in (ours, plain)]
    assert ours.nbytes < plain.nbytes and errors[0] < 0.9 * errors[1]


def test_calibration_lowers_the_error_of_the_outputs():
    calibrated, blind = (fitted(Trellis(3, own), WEIGHTS, correlated(2000, 1)).decode() for own in (True, False))
    assert output_error(calibrated) < 0.5 * output_error(blind)


def test_a_span_keeps_the_feedback_between_columns_that_lie_within_it():
    weights, mixing = normal(64, 600), np.zeros((600, 600), np.float32)
    for start, size in [(0, 256), (256, 256), (512, 88)]:
        mixing[start : start + size // 4, start : start + size] = normal(size // 4, size, seed=start)
    inputs = normal(4000, 600, seed=1) @ mixing
    whole, cut, blind = (
        np.square(mixing @ (fitted(method, weights, inputs).decode() - weights).T).sum()
        for method in (Trellis(3), Trellis(3, span=256), Trellis(3, calibrated=False))
    )
    assert cut < 1.05 * whole < 0.5 * blind


@pytest.mark.parametrize("bits", [2.5, 4, 5.25, 6.75])
def test_the_widths_are_the_best_that_the_bits_allow(bits):
    by_panel = np.random.default_rng(0).lognormal(sigma=2, size=4)
    losses = np.random.default_rng(1).permutation(by_panel.repeat(64))
    ranking, errors = RowRanking(losses), np.vectorize(ERRORS.get)
    allowed = [own for own in itertools.product(WIDTHS, repeat=4) if np.mean(own) <= bits]
    found = np.average(errors(ranking.widths(bits)), weights=losses)
    assert found == pytest.approx(ranking.error(bits))
    assert found <= 1.03 * min(np.average(errors(own), weights=by_panel) for own in allowed)


def test_a_short_last_panel_is_not_starved():
    assert (RowRanking(np.ones(72)).widths(4) == 4).all()


def test_important_rows_get_more_bits_and_less_error():
    weights, importance = normal(256, 64), np.where(np.arange(256) % 4 == 1, 30, 1)
    site = Site("w", [weights], normal(300, 64, seed=1), choose_cpu(), importances=[importance])
    ranked, even = Trellis(4).fit(weights, site), fitted(Trellis(4), weights, site.inputs)
    assert ranked.nbytes == even.nbytes
    assert ranked.widths[1::4].min() > ranked.widths[importance == 1].max()
    ours, theirs = (np.square(each.decode() - weights).sum(axis=1) @ importance for each in (ranked, even))
    assert ours < 0.5 * theirs


@given(outputs=st.integers(1, 700), inputs=st.integers(1, 70), quarters=st.integers(8, 32), seed=st.integers(0, 9))
def test_no_fit_is_larger_than_its_blank(outputs, inputs, quarters, seed):
    sizes = np.random.default_rng(seed).lognormal(sigma=seed / 3, size=(outputs, 1)).astype(np.float32)
    method = Trellis(quarters / 4)
    matrix = fitted(method, normal(outputs, inputs) * sizes)
    blank = method.blank(outputs, inputs, matrix.transform)
    assert matrix.nbytes <= blank.nbytes
    assert outputs % 64 or method.bits > 6 or matrix.nbytes == blank.nbytes


def test_the_mean_row_of_an_embedding_costs_no_precision():
    weights = normal(1100, 64)
    shifted = fitted(Trellis(3), weights + 5 * normal(1, 64, seed=1))
    assert squared_error(shifted, weights + 5 * normal(1, 64, seed=1)) < 1.1 * ERRORS[3]


def test_the_zero_rows_of_an_embedding_stay_zero_and_equal_rows_keep_their_mean(cpu):
    weights = normal(1100, 64) + 1
    weights[[3, 1099]] = 0
    operator = PackedOperator(fitted(Trellis(4), weights), cpu)
    for found in (operator.matrix.decode(), operator.decode_rows(np.arange(1100)), operator.multiply(weights[:2]).T):
        assert np.flatnonzero(~found.any(axis=1)).tolist() == [3, 1099]
    np.testing.assert_allclose(fitted(Trellis(4), np.ones((1100, 64), np.float32)).decode(), 1, rtol=1e-3)


def test_one_huge_weight_is_not_clipped():
    weights = normal(64, 4096)
    weights[7, 1000] = 300
    assert fitted(Trellis(4), weights).decode()[7, 1000] == pytest.approx(300, rel=0.03)


def test_neither_slabs_nor_threads_change_a_byte(monkeypatch):
    weights, inputs = normal(1300, 40) * np.geomspace(0.1, 10, 1300, dtype=np.float32)[::-1, None], normal(200, 40)
    weights = np.random.default_rng(0).permutation(weights + 1)
    whole = fitted(Trellis(4), weights, inputs)
    expected = whole.decode()
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 1)
    cut = Trellis(4).fit(weights, Site("w", [weights], inputs, Cpu(choose_cpu().tier, 3)))
    assert len(cut.bands) > 3 and np.array_equal(cut.codes, whole.codes)
    assert cut.row_scales.tobytes() == whole.row_scales.tobytes() and cut.mean.values.any()
    np.testing.assert_allclose(np.vstack([slab for _, slab in decoded_slabs(cut)]), expected, atol=1e-5)
