import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from packed import random_grouped, weights_of
from steps import Steps, on_the_input_grid, product
from tiny import relative_error

from taut.formats.grouped import Grid, GroupedMatrix, pack_scales
from taut.formats.tiles import pack_codes
from taut.graph.values import Linear
from taut.store.dtypes import BF16, to_bf16, widen

ROWS = [1, 2, 3, 4, 5, 6, 7, 11, 23]


def random_dense(random, shape, dtype):
    values = random.normal(size=shape).astype(np.float32)
    return to_bf16(values) if dtype == BF16 else values.astype(dtype)


def assert_within_float_rounding(found, x, matrix, bias=0):
    x, matrix = x.astype(np.float64), matrix.astype(np.float64)
    bound = 2e-7 * np.sqrt(x.shape[1] + 8) * (np.abs(x) @ np.abs(matrix).T + np.abs(bias))
    assert (np.abs(found - (x @ matrix.T + bias)) <= bound).all()


@pytest.mark.parametrize("bits", range(2, 9))
def test_grouped_product_equals_the_decoded_matrix(cpu, bits):
    random = np.random.default_rng(bits)
    matrix, bias = random_grouped(random, 331, 172, bits), random.normal(size=331).astype(np.float32)
    steps, x = product(cpu, matrix, bias), on_the_input_grid(random, max(ROWS), 172)
    whole = steps.native(x)
    assert_within_float_rounding(whole, x, matrix.decode(), bias)
    for rows in ROWS:
        assert np.array_equal(steps.native(x[:rows]), whole[:rows]), "a row depends on the rows beside it"


@given(
    outputs=st.integers(1, 150),
    inputs=st.integers(1, 600),
    bits=st.integers(2, 8),
    group=st.sampled_from(range(32, 257, 32)),
    rows=st.integers(1, 35),
)
def test_any_shape_and_group(cpu, outputs, inputs, bits, group, rows):
    random = np.random.default_rng(0)
    matrix, x = random_grouped(random, outputs, inputs, bits, group), on_the_input_grid(random, rows, inputs)
    steps = product(cpu, matrix)
    found = steps.native(x)
    assert_within_float_rounding(found, x, matrix.decode())
    assert np.array_equal(steps.native(x[-1:]), found[-1:])


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("rows", [2, 6, 17])
def test_extreme_codes_and_inputs_give_exact_sums(cpu, bits, rows):
    grid = Grid(bits, 256, (-64, *[0] * ((1 << bits) - 2), 63) if bits <= 4 else ())
    codes = np.repeat(np.array([[0], [(1 << bits) - 1]], np.uint8), 256, axis=1)
    matrix = GroupedMatrix(2, 256, grid, 1.0, pack_codes(codes, bits), pack_scales(np.ones((2, 1))), None)
    signs = np.resize([1, -1], rows)
    found = product(cpu, matrix).native(np.outer(signs, np.full(256, 127)).astype(np.float32))
    assert np.array_equal(found, np.outer(signs, grid.levels[[0, -1]]) * 127 * 256)


@pytest.mark.parametrize(("inputs", "block"), [(72, 128), (172, 32), (576, 128), (1000, 512), (2048, 2048)])
def test_transform_and_input_rounding_match_the_twin(cpu, inputs, block):
    random = np.random.default_rng(inputs)
    steps = product(cpu, random_grouped(random, 64, inputs, 4, block=block))
    x = random.standard_t(3, (21, inputs)).astype(np.float32)
    found, expected = steps.native(x), steps.twin(x)
    errors = [relative_error(ours, theirs) for ours, theirs in zip(found, expected, strict=True)]
    # Now and then a value lies so near a tie that the two round it apart, by 1/127 of its group's peak.
    assert np.median(errors) < 2e-6
    assert max(errors) < 0.05 / np.sqrt(inputs)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 1), (64, 128), (83, 173), (150, 31)])
def test_dense_product_at_any_alignment(cpu, dtype, shape):
    random = np.random.default_rng(1)
    values = random_dense(random, shape, dtype)
    unaligned = np.frombuffer(b"x" + values.tobytes(), dtype, offset=1).reshape(shape)
    bias, x = random.normal(size=shape[0]).astype(np.float32), random.normal(size=(23, shape[1])).astype(np.float32)
    steps = product(cpu, unaligned, bias)
    whole = steps.native(x)
    assert_within_float_rounding(whole, x, widen(values), bias)
    for rows in ROWS:
        assert np.array_equal(steps.native(x[:rows]), whole[:rows])


def test_every_finite_fp16_value_is_widened_exactly(cpu):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].reshape(-1, 1)
    assert np.array_equal(product(cpu, values).native(np.ones((1, 1), np.float32)), values.T.astype(np.float32))


@pytest.mark.parametrize("kind", [*range(2, 9), BF16, np.float16, np.float32])
def test_embedding_rows_equal_the_decoded_matrix(cpu, kind):
    random = np.random.default_rng(2)
    if isinstance(kind, int):
        weights = weights_of(packed={"e": random_grouped(random, 37, 172, kind, block=128 if kind % 2 else None)})
    else:
        weights = weights_of({"e.weight": random_dense(random, (37, 172), kind)})
    steps = Steps(cpu, weights, [], lambda plan: plan.embed(Linear("e", "embedding", 37, 172), factor=1.5))
    tokens = list(range(37))
    assert relative_error(steps.native(tokens=tokens), steps.twin(tokens=tokens)) < 1e-6


def test_zero_tiny_and_huge_inputs(cpu):
    random = np.random.default_rng(3)
    matrix = random_grouped(random, 20, 100, 4, block=64)
    x = np.outer([0, 1e-42, 1e-9, 1, 1e9, np.nan], random.normal(size=100)).astype(np.float32)
    found = product(cpu, matrix).native(x)
    assert not found[:2].any()
    assert relative_error(found[2:5], x[2:5] @ matrix.decode().T) < 0.02
    assert np.isnan(found[5]).all(), "NaN must not turn into a plausible number"


@pytest.mark.parametrize("packed", [False, True])
def test_views_give_the_same_result_as_copies(cpu, packed):
    random = np.random.default_rng(4)
    weights = random.normal(size=(40, 40)).astype(np.float32).T[::2]
    steps = product(cpu, random_grouped(random, 20, 40, 4) if packed else weights)
    base = random.normal(size=(40, 80)).astype(np.float32)
    for view in (base[::3, ::2], base[:, :9].T, np.broadcast_to(base[0, :40], (5, 40))):
        assert np.array_equal(steps.native(view), steps.native(view.copy()))
    assert packed or np.array_equal(steps.native(base[:, :40]), product(cpu, weights.copy()).native(base[:, :40]))
