"""Each number format against its definition, an independent library, or a published figure."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from fitting import WEIGHTS, correlated, fitted, normal, site_of, squared_error

from taut.fit import conversion, low_bit_activations
from taut.fit.conversion import Absmax, Microscaled, NormalFloat, Nvfp4, Posit, SmallFloat, nearest_codes
from taut.fit.cubic import Cubic, curve
from taut.fit.higgs import Higgs
from taut.fit.low_bit_activations import NarrowInputs, OutlierBlocks, group_for_ratio
from taut.fit.pruning_pass import inverse_factor, pruning_pass
from taut.fit.spqr import Spqr
from taut.formats.grouped import powers_of_two
from taut.formats.levels import LevelMatrix
from taut.formats.masked import ListedMatrix
from taut.formats.numbers import nf4_levels, ocp_float_levels, posit_levels
from taut.formats.tiles import unpack_codes, untiled
from taut.kernels.cpu import choose_cpu

NORMAL = normal(256, 1024)


def bits_a_weight(matrix):
    return 8 * matrix.nbytes / matrix.outputs / matrix.inputs


def test_nf4():
    below = [-1, -0.696193, -0.525073, -0.394917, -0.284441, -0.184773, -0.091050]
    above = [0.079580, 0.160930, 0.246112, 0.337915, 0.440710, 0.562617, 0.722957, 1]
    np.testing.assert_allclose(nf4_levels(), [*below, 0, *above], atol=1e-6)
    matrix = fitted(NormalFloat(), NORMAL)
    assert bits_a_weight(matrix) == 4.5
    assert squared_error(matrix, NORMAL) == pytest.approx(0.0084, rel=0.02)
    peaks = np.abs(NORMAL).reshape(256, -1, 64).max(axis=2)
    assert np.array_equal(untiled(matrix.scales.view(np.float32)) * matrix.scale, peaks)


@pytest.mark.parametrize(
    ("name", "exponent_bits", "mantissa_bits"),
    [
        ("float8_e4m3fn", 4, 3),
        ("float8_e5m2", 5, 2),
        ("float6_e3m2fn", 3, 2),
        ("float6_e2m3fn", 2, 3),
        ("float4_e2m1fn", 2, 1),
    ],
)
def test_small_floats_have_the_codes_and_the_rounding_of_ml_dtypes(name, exponent_bits, mantissa_bits):
    levels, dtype = ocp_float_levels(exponent_bits, mantissa_bits), getattr(ml_dtypes, name)
    theirs = np.arange(len(levels), dtype=np.uint8).view(dtype).astype(np.float32)
    assert np.array_equal(levels, np.nan_to_num(theirs, posinf=0, neginf=0))
    rising = np.unique(levels)
    ties = (rising[1:] + rising[:-1]) / 2
    values = np.concatenate([rising, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
    assert np.array_equal(levels[nearest_codes(levels, values)], values.astype(dtype).astype(np.float32))


def test_mxfp8_rounds_its_scale_up_so_that_nothing_clips():
    peaks = np.abs(NORMAL).reshape(256, -1, 32).max(axis=2)
    for round_up, clipped, error in [(True, 0, 7.0e-4), (False, 0.166, 8.6e-4)]:
        matrix = fitted(Microscaled(4, 3, round_up), NORMAL)
        scaled = peaks / powers_of_two(untiled(matrix.scales))
        assert (scaled > 448).mean() == pytest.approx(clipped, rel=0.06)
        assert scaled.min() > 224
        assert squared_error(matrix, NORMAL) == pytest.approx(error, rel=0.03)
        assert bits_a_weight(matrix) == 8.25


def test_mxfp4_is_the_ocp_conversion():
    groups = NORMAL.reshape(256, -1, 32)
    scales = 2 ** (np.floor(np.log2(np.abs(groups).max(axis=2, keepdims=True))) - 2)
    expected = np.clip(groups / scales, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales
    matrix = fitted(Microscaled(2, 1, round_up=False), NORMAL)
    assert np.array_equal(matrix.decode(), expected.reshape(NORMAL.shape))
    assert bits_a_weight(matrix) == 4.25


def test_four_over_six():
    plain, adaptive = (fitted(Nvfp4(choice), NORMAL) for choice in (False, True))
    assert squared_error(plain, NORMAL) == pytest.approx(0.00905, rel=0.02)
    assert squared_error(adaptive, NORMAL) == pytest.approx(0.00756, rel=0.02)
    assert plain.grid == adaptive.grid
    assert bits_a_weight(adaptive) == 4.5
    tops = np.abs(adaptive.grid.table[unpack_codes(adaptive.codes)]).reshape(-1, 16).max(axis=1)
    assert (tops == 4).mean() == pytest.approx(0.45, abs=0.02)
    block = np.array([[10, 20, 30, 40] + [0] * 12], np.float32)
    np.testing.assert_allclose(fitted(Nvfp4(), block).decode(), block, rtol=1e-6)
    assert squared_error(fitted(Nvfp4(four_over_six=False), block), block) > 0.5


def test_fp6_takes_six_bits_and_is_the_fp16_bit_trick():
    levels, codes = ocp_float_levels(3, 2), np.arange(64, dtype=np.uint16)
    assert np.array_equal(levels, ((codes >> 5) << 15 | (codes & 31) << 8).view(np.float16).astype(np.float32) * 2**12)
    matrix = fitted(SmallFloat(3, 2), NORMAL)
    assert matrix.codes.nbytes == 6 * NORMAL.size // 8
    np.testing.assert_allclose(np.abs(matrix.decode()).max(axis=1), np.abs(NORMAL).max(axis=1), rtol=1e-3)


def test_every_small_float_fits_and_a_mantissa_bit_quarters_the_error():
    splits = [(e, m) for e in range(1, 6) for m in range(7) if 2 <= e + m <= 7]
    errors = {split: squared_error(fitted(SmallFloat(*split), NORMAL[:16]), NORMAL[:16]) for split in splits}
    assert all(2.9 < errors[e, m] / errors[e, m + 1] < 6 for e, m in splits if (e, m + 1) in errors)


def test_posits():
    assert posit_levels(8, 0)[[0x01, 0x20, 0x40, 0x50, 0x7F]].tolist() == [1 / 64, 0.5, 1, 1.5, 64]
    assert (posit_levels(8, 2).max(), posit_levels(16, 1).max()) == (2**24, 2**28)
    for exponent_bits in range(3):
        assert (np.diff(posit_levels(8, exponent_bits)[np.arange(-127, 128)]) > 0).all()
    assert squared_error(fitted(Posit(), NORMAL), NORMAL) < 1.2 * (1 / 32) ** 2 / 12


@pytest.mark.parametrize(("distribution", "gain"), [("uniform", 0.037), ("normal", 0.139), ("laplace", 0.281)])
def test_cubic_gains_over_clipped_integers_as_published(distribution, gain):
    t = np.linspace(0, 1, 8)
    assert np.array_equal(curve(1.0, 0.0, t), t)
    weights = getattr(np.random.default_rng(0), distribution)(*[(0, 1), (-1, 1)][distribution == "uniform"], (480, 128))
    steps = np.abs(weights).max(axis=1, keepdims=True) / 7 * np.linspace(0.5, 1.15, 131)[:, None, None]
    clipped = np.square(np.clip(np.rint(weights / steps), -7, 7) * steps - weights).mean(axis=2).min(axis=0).mean()
    matrix = fitted(Cubic(), weights.astype(np.float32))
    assert 1 - np.sqrt(squared_error(matrix, weights) / clipped) == pytest.approx(gain, abs=0.02)
    assert bits_a_weight(matrix) == 4.5


@pytest.mark.parametrize(("bits", "distortion"), [(2, 0.1175), (3, 0.0345), (4, 0.0095)])
def test_higgs_has_the_distortion_of_a_normal_distribution_on_heavy_tails(bits, distortion):
    weights = np.random.default_rng(0).standard_t(4, (128, 1024)).astype(np.float32)
    single, pairs = (
        squared_error(fitted(Higgs(bits, paired), weights), weights) / weights.var() for paired in (False, True)
    )
    assert single == pytest.approx(distortion, rel=0.06)
    assert 2 ** (-2 * bits) < pairs < 0.95 * single
    assert not Higgs().needs_inputs


def test_the_pass_is_gptq():
    inputs = correlated(1000, 1).astype(np.float64)
    moment = inputs.T @ inputs
    upper = np.linalg.cholesky(np.linalg.inv(moment + 0.01 * moment.diagonal().mean() * 200 / 224 * np.eye(200))).T
    expected = WEIGHTS.astype(np.float64)
    for j in range(200):
        expected[:, j:] -= np.outer((expected[:, j] - np.rint(expected[:, j])) / upper[j, j], upper[j, j:])
    columns = np.pad(WEIGHTS.T, ((0, 24), (0, 0)))
    pruning_pass(columns, inverse_factor(moment.astype(np.float32), 0.01, "w"), lambda j: np.rint(columns[j]))
    assert (np.rint(columns[:200].T) == np.rint(expected)).all(axis=1).mean() > 0.9


def parts_of(matrix, kind):
    return [leaf for leaf in matrix.leaves() if isinstance(leaf, kind)]


def test_spqr_takes_its_published_bits():
    weights = np.random.default_rng(0).standard_t(3, (256, 192)).astype(np.float32)
    matrix = fitted(Spqr(3, threshold=0.05), weights, correlated(1000, 1)[:, :192])
    (dense,), (outliers,) = parts_of(matrix, LevelMatrix), parts_of(matrix, ListedMatrix)
    assert bits_a_weight(dense) == 3.625
    assert 0 < outliers.values.size < 0.1 * weights.size
    assert 8 * (outliers.nbytes - outliers.ends.nbytes) == 32 * outliers.values.size


def test_spqr_without_outliers_or_correlation_is_plain_rounding():
    weights = NORMAL[:32, :64]
    matrix = fitted(Spqr(threshold=np.inf), weights, moment=np.eye(64))
    (dense,) = matrix.parts[1:]
    codes, decoded = unpack_codes(dense.codes).reshape(-1, 16), matrix.decode().reshape(-1, 16)
    for group, values, found in zip(codes, weights.reshape(-1, 16), decoded, strict=True):
        levels = np.polyval(np.polyfit(group.astype(float), found, 1), np.arange(16))
        assert np.array_equal(np.abs(values[:, None] - levels).argmin(axis=1), group)


def test_spqr_keeps_a_large_weight_only_where_its_input_is_loud():
    weights, energy = normal(256, 64), np.ones(64)
    weights[3, 10] = weights[200, 40] = 40
    energy[10], energy[40] = 30, 1e-6
    matrix = fitted(Spqr(3, threshold=0.2, damping=1e-4), weights, moment=np.diag(energy))
    outliers = matrix.parts[0].follow(parts_of(matrix, ListedMatrix)[0].decode())
    assert outliers[3, 10] > 30
    assert outliers[200, 40] == 0
    assert matrix.decode()[3, 10] == pytest.approx(40, rel=1e-3)


def test_absmax_puts_the_largest_weight_at_the_top_level():
    matrix = fitted(Absmax(6, 6), NORMAL)
    assert (np.abs(matrix.levels()).reshape(-1, 128).max(axis=1) == 31).all()
    assert (matrix.input_bits, bits_a_weight(matrix)) == (6, 6.125)


def test_the_group_never_shrinks_as_integer_arithmetic_gains_on_float(monkeypatch, timed_arithmetic_ratio):
    assert 0 < timed_arithmetic_ratio(choose_cpu()) < np.inf
    groups = [group_for_ratio(ratio) for ratio in np.geomspace(0.25, 128, 50)]
    assert groups == sorted(groups)
    assert set(groups) == {32, 64, 128, 256}
    monkeypatch.setattr(low_bit_activations, "measured_ratio", lambda cpu: 4)
    matrix = fitted(NarrowInputs(), WEIGHTS, correlated(500, 1))
    assert (matrix.grid.group, matrix.input_bits) == (128, 4)


@pytest.mark.parametrize("loud", [5, 128, 129])
def test_scattered_loud_channels_fill_the_fewest_8_bit_groups(loud):
    inputs, weights = normal(2000, 640, seed=1), normal(32, 640)
    inputs[:, np.random.default_rng(0).permutation(640)[:loud]] *= 30
    matrix = OutlierBlocks(bits=8).fit(weights, site_of(weights, inputs))
    assert matrix.parts[1].wide_groups == -(-loud // 128)
    assert sorted(matrix.parts[0].sources) == list(range(640))
    assert squared_error(matrix, weights) < 1e-3, "the reordering must cancel"
    mixed, narrow = (
        np.square(m.multiply(inputs) - inputs @ weights.T).sum() for m in (matrix, fitted(Absmax(8, 4), weights))
    )
    assert mixed < 0.2 * narrow


def test_the_format_that_the_docs_add_works():
    example = re.search(
        r"```python\n(@dataclass.*?)```", (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(), re.S
    )
    names = dict(vars(conversion))
    exec(example[1], names)
    matrix = fitted(names["PowersOfTwo"](), NORMAL)
    assert bits_a_weight(matrix) == 4.5
    assert squared_error(matrix, NORMAL) < 0.05
