import itertools

import numpy as np
import pytest
from fitting import WEIGHTS, correlated, fitted, normal, output_error, site_of

from taut.fit.pruning import Hybrid, Pattern, Pruned, Sparse, slide
from taut.fit.slim import Slim, adapter, tensor_step
from taut.formats.masked import MaskedCodes
from taut.store.dtypes import to_bf16, widen

INPUTS = correlated(2000, 1)


def kept_in_windows(decoded, window):
    return (decoded != 0).reshape(len(decoded), -1, window).sum(axis=2)


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize(("pattern", "kept", "window"), [("2:4", 2, 4), ("6:8", 6, 8), ("50%", 100, 200)])
def test_what_is_dropped_is_exactly_zero_and_takes_one_bit(bits, update, pattern, kept, window):
    matrix = fitted(Pruned(pattern, bits, update), WEIGHTS, INPUTS)
    stored = int(np.bitwise_count(matrix.masks).sum())
    assert stored == WEIGHTS.size * kept // window
    assert 0.8 * stored < np.count_nonzero(matrix.decode()) <= stored
    if pattern != "50%" or not update:  # SparseGPT compares the weights of a whole block of columns.
        assert kept_in_windows(matrix.decode(), window).max() == kept
    values = matrix.values if bits == 16 else matrix.codes
    assert 0 <= values.nbytes - 576 * (1 + (bits == 16)) - stored * bits // 8 < 0.1 * stored


def test_wanda_keeps_the_weights_with_the_largest_products_unchanged():
    weights, sizes = widen(to_bf16(WEIGHTS)), np.random.default_rng(0).lognormal(size=200)
    scores = np.abs(weights) * sizes
    expected = weights * (scores > np.median(scores, axis=1, keepdims=True))
    assert np.array_equal(fitted(Pruned("50%", update=False), weights, moment=np.diag(sizes**2)).decode(), expected)


def test_sparsegpt_is_the_loop_of_its_paper():
    weights, moment = WEIGHTS[:, :192].astype(np.float64), INPUTS[:, :192].T.astype(np.float64) @ INPUTS[:, :192]
    upper = np.linalg.cholesky(np.linalg.inv(moment + 0.01 * moment.diagonal().mean() * np.eye(192))).T
    for j in range(192):
        if j % 4 == 0:
            ranks = np.square(weights[:, j : j + 4] / upper.diagonal()[j : j + 4]).argsort(axis=1).argsort(axis=1)
        weights[:, j:] -= np.outer(weights[:, j] * (ranks[:, j % 4] < 2) / upper[j, j], upper[j, j:])
    found = fitted(Pruned("2:4"), WEIGHTS[:, :192], moment=moment).decode()
    assert np.isclose(found, weights, rtol=2**-8, atol=1e-3).all(axis=1).mean() > 0.9


def test_adjusting_the_rest_and_a_looser_pattern_each_help():
    def error(*settings):
        return output_error(fitted(Pruned(*settings), WEIGHTS, INPUTS).decode())

    assert error("6:8") < error("50%") < error("2:4") < 0.5 * error("2:4", 16, False)


@pytest.mark.parametrize("text", ["", "0:4", "5:4", "2:3", "100%", "half", "-5%", "2:4:8"])
def test_a_bad_pattern(text):
    with pytest.raises(ValueError, match="N:M"):
        Pattern.parse(text)


def test_every_6_of_8_mask_slides_into_2_of_4():
    kept = np.array([mask for mask in itertools.product([False, True], repeat=8) if sum(mask) <= 6])
    assert len(kept) == 247
    kept, random = np.hstack([kept, kept[::-1]] * 4), np.random.default_rng(0)
    levels, x = random.integers(1, 100, kept.shape) * kept, random.integers(-99, 100, (5, 64))
    gather, lifted = slide(Sparse(levels, kept, np.ones((247, 1)), 8, 64, 1.0, None), 8)
    assert gather.outputs == 1.5 * 64
    assert kept_in_windows(lifted.levels, 4).max() == 2
    assert np.array_equal(gather.multiply(x) @ lifted.pack().decode().T, x @ levels.T)


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("inputs", [200, 197, 66])
def test_sliding_loses_nothing(bits, inputs):
    plain, slid = (fitted(Pruned("6:8", bits, slide=s), WEIGHTS[:, :inputs], INPUTS[:, :inputs]) for s in (False, True))
    assert np.array_equal(slid.decode(), plain.decode())


def test_a_hybrid_lies_between_2_of_4_and_dense():
    def hybrid(share):
        return fitted(Hybrid(by_inputs=True, dense_share=share), WEIGHTS, INPUTS)

    assert np.array_equal(hybrid(0).decode(), fitted(Pruned("2:4", 8), WEIGHTS, INPUTS).decode())
    assert not any(isinstance(leaf, MaskedCodes) for leaf in hybrid(1).leaves())
    assert output_error(hybrid(1).decode()) < 1e-4
    assert len(hybrid(0.36).parts) == 2
    assert kept_in_windows(hybrid(0.36).decode()[:, :128], 4).max() == 2


def test_dense_inputs_help_more_last_than_first():
    dense_last = fitted(Hybrid(by_inputs=True, dense_share=0.36), WEIGHTS, INPUTS).decode()
    # Dense columns that come first make no error and absorb none, so the sparse ones are on their own.
    sparse = fitted(Pruned("2:4", 8), WEIGHTS[:, :128], INPUTS[:, :128]).decode()
    assert output_error(dense_last) < 0.8 * output_error(np.hstack([sparse, WEIGHTS[:, 128:]]))


def test_each_section_of_a_fused_matrix_has_its_own_dense_rows():
    weights = normal(256, 200)
    site = site_of(weights, INPUTS)
    site.sections = 2
    matrix = Hybrid(by_inputs=False, dense_share=0.5).fit(weights, site)
    sparse_rows = kept_in_windows(matrix.decode(), 4).max(axis=1) <= 2
    assert np.array_equal(sparse_rows, np.arange(256) % 128 < 64)


def test_slim_leaves_the_discarded_singular_values_and_beats_a_plain_svd():
    error, sizes = normal(48, 200), np.random.default_rng(0).lognormal(size=200).astype(np.float32)
    weighted, plain = (np.square((error - np.matmul(*adapter(error, s, 5))) * sizes).sum() for s in (sizes, 1))
    assert weighted == pytest.approx(np.square(np.linalg.svdvals(error * sizes)[5:]).sum(), rel=1e-4)
    assert weighted < 0.8 * plain


def test_slim_clips_where_the_error_is_least():
    def error(step):
        return np.square(np.clip(np.rint(WEIGHTS / step), -7, 7) * step - WEIGHTS).mean()

    assert error(tensor_step(WEIGHTS, 7)) < 1.005 * min(map(error, np.linspace(0.1, 3, 300)))


def test_slim_corrects_a_pruned_and_rounded_matrix():
    matrix = fitted(Slim(), WEIGHTS, INPUTS)
    assert kept_in_windows(matrix.parts[0].decode(), 4).max() == 2
    assert output_error(matrix.decode()) < 0.9 * output_error(fitted(Slim(rank_share=0), WEIGHTS, INPUTS).decode())
