"""What must hold for the method of every recipe."""

import numpy as np
import pytest
from fitting import WEIGHTS, correlated, fitted, normal

from taut.recipes.catalogue import RECIPES
from taut.store.dtypes import to_bf16, widen

METHODS = {
    m: name
    for name, r in RECIPES.items()
    for m in [r.method, *(r.by_role.get(role, r.method) for role in ("up", "down"))]
}
pytestmark = pytest.mark.parametrize("method", METHODS, ids=METHODS.values())
INPUTS = correlated(500, 1)

# The relative error that each recipe's grid or pattern should have on normal weights, when no input matters more than
# another. Where theory gives no figure, it is the measured one.
LLOYD_MAX = {2: 0.343, 3: 0.186, 4: 0.0975}  # The best levels for a normal distribution.
UNIFORM = {bits: 0.0265 * 2.0 ** (6 - bits) for bits in range(4, 9)}  # A step over sqrt(12), out to 2.9 deviations.
DROPPED = {"50": 0.267, "2of4": 0.364, "6of8": 0.138}  # The norm of the smallest weights.
USUAL_ERRORS = {
    **{f"q{bits}": error for bits, error in (UNIFORM | LLOYD_MAX).items()},
    **{f"t{bits}": 0.82 * error for bits, error in (LLOYD_MAX | {5: 0.05, 6: 0.0254}).items()},
    **{f"wanda-{pattern}": error for pattern, error in DROPPED.items()},
    # It moves the weights that it keeps, to lower the error of the outputs.
    **{f"sparsegpt-{pattern}": 1.05 * error for pattern, error in DROPPED.items()},
    **dict.fromkeys(["lossless", "lossless-archive"], 0),
    **dict.fromkeys(["slicegpt", "w8a16"], UNIFORM[8]),
    **dict.fromkeys(["w4a16", "w4a4-outliers"], UNIFORM[4]),
    "w6a6": UNIFORM[6],
    **{"gguf-q4_k": 0.076, "gguf-q4_0": 0.086, "gguf-iq4_nl": 0.078, "gguf-q8_0": 0.0056},
    **{"mxfp8": 0.0265, "mxfp4": 0.115, "nvfp4": 0.087, "fp6": 0.052, "fp5": 0.055, "posit8": 0.0096},
    **{"higgs": 0.09, "nf4": 0.092, "cubic": 0.091, "spqr": 0.073, "bipolar": 0.2, "w4a4": 0.087},
    **{"sparsegpt-50-q8": 0.28, "sparsegpt-2of4-q4": 0.39, "slidesparse": 0.147, "hybrid-sparse": 0.38, "slim": 0.315},
    **{"low-rank": 0.53, "monarch": 0.48, "blast": 0.425},
}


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


def test_the_error_on_normal_weights_is_what_the_format_allows(method):
    """The rows are long enough for every format's blocks, so that no other method stands in."""
    error = relative_error(method, normal(130, 256), normal(300, 256, seed=1))
    assert error <= 1.06 * USUAL_ERRORS[METHODS[method]]


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (70, 3), (530, 33)])
def test_any_shape(method, shape):
    weights, inputs = normal(*shape), normal(300, shape[1], seed=1)
    # Few weights stray further from the average, and a single one may lie anywhere between two levels.
    margin = 1.3 if weights.size > 1 else 2
    assert relative_error(method, weights, inputs) <= margin * USUAL_ERRORS[METHODS[method]]
    assert fitted(method, np.asfortranarray(weights).astype(np.float16), inputs).decode().shape == shape
