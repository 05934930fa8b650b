import numpy as np
import pytest
from fitting import WEIGHTS, correlated, fitted, normal, output_error, squared_error

import taut
from taut.fit.factoring import Blast, LowRank, Monarch, fit_blast, truncate
from taut.formats.composite import RowMap


def parameters(matrix):
    return sum(leaf.outputs * leaf.inputs for leaf in matrix.leaves() if not isinstance(leaf, RowMap))


@pytest.mark.parametrize("shape", [(48, 200), (200, 48)])
def test_the_output_error_is_the_sum_of_the_discarded_eigenvalues(shape):
    weights, inputs = normal(*shape), correlated(500, 1)[:, : shape[1]].astype(np.float64)
    moment = inputs.T @ inputs
    left, right = truncate(weights, weights @ np.linalg.cholesky(moment), 10)
    discarded = np.linalg.eigvalsh(weights @ moment @ weights.T)[:-10].sum()
    assert np.square(inputs @ (weights - left @ right).T).sum() == pytest.approx(discarded, rel=1e-4)


def test_a_full_rank_matrix_is_reproduced_on_inputs_of_low_rank():
    inputs = normal(500, 16, seed=1) @ normal(16, 200, seed=2)
    left, right = truncate(WEIGHTS, WEIGHTS @ inputs.T, 16)
    np.testing.assert_allclose(inputs @ right.T @ left.T, inputs @ WEIGHTS.T, atol=2e-3)
    matrix = fitted(LowRank(share=0.42), WEIGHTS, inputs)
    assert matrix.parts[0].outputs == 16
    assert np.square(inputs @ (matrix.decode() - WEIGHTS).T).sum() < 2e-3 * np.square(inputs @ WEIGHTS.T).sum()


def test_knowing_the_inputs_beats_an_svd_of_the_weights():
    aware, blind = (output_error(fitted(LowRank(0.5), WEIGHTS, x).decode()) for x in (correlated(2000, 1), None))
    assert aware < 0.25 * blind


@pytest.mark.parametrize("method", [LowRank, Monarch, Blast])
def test_factors_hold_their_share_of_the_weights(method):
    assert parameters(fitted(method(share=0.5), normal(256, 256))) == 256 * 256 // 2


def test_a_planted_monarch_matrix_is_recovered_where_low_rank_fails():
    weights = np.block(
        [[normal(32, 4, seed=4 * i + j) @ normal(4, 32, seed=99 + 4 * i + j) for j in range(4)] for i in range(4)]
    )
    monarch, low_rank = (fitted(method(share=0.25), weights) for method in (Monarch, LowRank))
    assert parameters(monarch) == parameters(low_rank)
    assert squared_error(monarch, weights) < 2e-4 * weights.var(), "only the rounding of the factors is left"
    assert squared_error(low_rank, weights) > 0.3 * weights.var()


def test_blast_starts_as_low_rank_and_closes_in_on_planted_couplings():
    couplings, parts = normal(4, 4, 8), [slice(32 * i, 32 * i + 32) for i in range(4)]
    weights = np.block(
        [[normal(32, 8, seed=i) * couplings[i, j] @ normal(8, 32, seed=9 + j) for j in range(4)] for i in range(4)]
    )

    def error(rounds):
        lefts, factors, rights = fit_blast(weights, parts, parts, 8, rounds)
        found = np.block(
            [[u * s @ v.T for s, v in zip(row, rights, strict=True)] for u, row in zip(lefts, factors, strict=True)]
        )
        return np.square(found - weights).sum()

    errors = [error(rounds) for rounds in (0, 1, 6, 60)]
    assert errors[0] == pytest.approx(np.square(np.linalg.svdvals(weights)[8:]).sum(), rel=1e-4)
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.25 * errors[0], "most of the way: alternating fits may stop at a local minimum"
    stored = fitted(Blast(share=0.125), weights)
    assert squared_error(stored, weights) * weights.size == pytest.approx(errors[2], rel=0.05)


@pytest.mark.parametrize(("size", "method"), [(60, "exact"), (400, "randomized")])
@pytest.mark.parametrize("rank", [None, 8])
def test_a_factored_product_is_exact_on_operands_of_low_rank(size, method, rank):
    a, b = (normal(size, 8, seed=seed) @ normal(8, size, seed=seed + 1) for seed in (0, 2))
    product = taut.factored_product(a, b, rank=rank, energy=0.999 if rank is None else 0.99)
    assert product.ranks == (8, 8)
    assert product.methods[0] == ("exact" if size == 60 else method)
    assert np.linalg.norm(product.left @ product.right - a @ b) < 1e-5 * np.linalg.norm(a @ b)
    assert product.relative_error < 1e-5
    assert 0.01 < taut.factored_product(a, b, rank=8, fp8=True).relative_error < 0.1


def test_a_factored_product_owns_up_to_full_rank():
    a, b = normal(300, 400), normal(400, 350, seed=1)
    product = taut.factored_product(a, b, rank=8)
    error = np.linalg.norm(product.left @ product.right - a @ b) / np.linalg.norm(a @ b)
    assert 0.98 < error < 1.01
    assert product.relative_error == pytest.approx(error, abs=0.02)
    by_energy = taut.factored_product(a, b)
    assert min(by_energy.ranks) > 200
    assert by_energy.relative_error < 0.16
    assert not taut.factored_product(0 * a, b).left.any() or not taut.factored_product(0 * a, b).right.any()


@pytest.mark.parametrize(
    ("a", "options", "complaint"),
    [
        (np.ones(3), {}, "matrix of real"),
        ([[1], [1, 2]], {}, "matrix of real"),
        (np.ones((2, 3), complex), {}, "matrix of real"),
        (np.ones((2, 4)), {}, "as many columns"),
        (np.full((2, 3), np.nan), {}, "finite"),
        (np.ones((2, 3)), {"rank": 0}, "rank"),
        (np.ones((2, 3)), {"energy": 99}, "energy"),
    ],
)
def test_bad_operands(a, options, complaint):
    with pytest.raises(taut.InputError, match=complaint):
        taut.factored_product(a, np.ones((3, 2)), **options)
