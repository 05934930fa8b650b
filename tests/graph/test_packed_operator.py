"""The packed operator, against its matrix's NumPy decoder."""

import subprocess
import sys

import numpy as np
import pytest
from packed import KINDS, random_grouped
from steps import exact_inputs

from taut.graph import packed_operator
from taut.graph.packed_operator import PackedOperator
from taut.kernels.cpu import choose_cpu


def assert_close(found, expected):
    assert found.shape == expected.shape and found.dtype == np.float32
    assert np.abs(found - expected).max() <= 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_the_decoded_matrix_in_both_directions(cpu, kind, monkeypatch):
    monkeypatch.setattr(packed_operator, "_SLAB_WEIGHTS", 1)
    random = np.random.default_rng(0)
    matrix = KINDS[kind](random, 150, 70)
    operator, weights = PackedOperator(matrix, cpu), matrix.decode().astype(np.float64)
    x, bias = exact_inputs(random, 6, matrix).reshape(2, 3, 70), random.normal(size=150)
    assert_close(operator.multiply(x, bias), x @ weights.T + bias)
    gradient = random.normal(size=(2, 3, 150))
    assert_close(operator.multiply_transposed(gradient), gradient @ weights)
    indices = np.array([[149, 0], [17, 17]])
    assert_close(operator.decode_rows(indices), weights[indices])


def test_it_takes_any_number_of_rows_and_refuses_a_wrong_shape():
    random = np.random.default_rng(0)
    matrix = random_grouped(random, 600, 40, 4, block=32)
    operator, x = PackedOperator(matrix, choose_cpu()), random.normal(size=(700, 40))
    assert np.array_equal(operator.multiply(x)[-1], operator.multiply(x[-1]))
    assert_close(operator.decode_rows(np.arange(600)), matrix.decode())
    assert operator.multiply(x[:0]).shape == (0, 600)
    assert operator.decode_rows(np.arange(0)).shape == operator.multiply_transposed(np.ones((0, 600))).shape == (0, 40)
    for call in (operator.multiply, operator.multiply_transposed):
        with pytest.raises(ValueError, match="last dimension"):
            call(np.ones((40, 30)))
    for index in (-1, 600):
        with pytest.raises(IndexError, match="600 rows"):
            operator.decode_rows(np.array([index]))


def test_it_imports_neither_a_language_model_nor_torch():
    code = "import sys, taut.graph.packed_operator; print({'taut.lm', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
