import numpy as np
import pytest
from packed import search_for

from taut.fit import reference
from taut.fit.gptq import error_feedback, no_feedback
from taut.fit.rounding import search_codes
from taut.fit.statistics import row_factors, second_moment
from taut.fit.transforms import transform_moment
from taut.formats.transform import Transform


@pytest.mark.parametrize("kind", [*range(2, 9), "plain", "steps", "offsets"])
@pytest.mark.parametrize("calibrated", [False, True])
def test_rounding_matches_the_twin(cpu, kind, calibrated):
    random = np.random.default_rng(kind if isinstance(kind, int) else 0)
    weights = random.normal(0, 30, (70, 160)).astype(np.float32)
    inputs = random.normal(size=(400, 160)) @ (np.eye(160) + 0.1 * random.normal(size=(160, 160)))
    moment = (inputs.T @ inputs).astype(np.float32)
    feedback, search = (
        error_feedback(moment, 64, 0.01, "w") if calibrated else no_feedback(160),
        search_for(kind, random),
    )
    found, twin = search_codes(weights, search, feedback, cpu), reference.search_codes(weights, search, feedback)
    # One near tie, decided otherwise in float64, changes the rest of its row.
    same_rows = np.all([(ours == theirs).all(axis=1) for ours, theirs in zip(found, twin, strict=True)], axis=0)
    assert same_rows.mean() > 0.9
    assert same_rows[64:].any(), "the short last panel"


@pytest.mark.parametrize("shape", [(1, 1), (300, 172), (4200, 20), (130, 300)])
def test_second_moment_matches_the_twin_and_the_exact_one(cpu, shape):
    random = np.random.default_rng(0)
    inputs = (random.standard_t(4, shape) * random.lognormal(size=shape[1])).astype(np.float32)
    inputs[7::50] = np.nan
    factors = row_factors(inputs, 3.0)
    found, scaled = second_moment(inputs, factors, cpu), np.nan_to_num(inputs) * factors[:, None].astype(np.float64)
    sizes = np.sqrt(np.outer(found.diagonal(), found.diagonal()))
    assert (np.abs(found - reference.second_moment(inputs, factors)) <= 1e-6 * sizes).all()
    assert (np.abs(found - scaled.T @ scaled) <= 0.01 * sizes).all()


def test_transformed_moment_matches_the_twin(cpu):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(50, 172)).astype(np.float32)
    transform = Transform(random.uniform(-2, 2, 172).astype(np.float32), 128)
    expected = transform.apply(inputs).T @ transform.apply(inputs)
    np.testing.assert_allclose(transform_moment(inputs.T @ inputs, transform, cpu), expected, atol=1e-4)
