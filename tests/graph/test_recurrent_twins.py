"""Compare the recurrent steps' PyTorch twins with the kernels, and their backward pass with autograd."""

import numpy as np
import pytest
import torch
from recurrences import Layer
from tiny import relative_error

from taut.graph.gradients.recurrent import through_recurrence
from taut.graph.recurrent import Convolve, DeltaRule, StateSpace
from taut.graph.torch_recurrence import recur
from taut.kernels.cpu import choose_cpu

LAYERS = {
    "4 taps": lambda cpu: Layer(cpu, Convolve, 4, True, True, channels=21),
    "3 taps": lambda cpu: Layer(cpu, Convolve, 3, False, False, channels=21),
    "delta rule": lambda cpu: Layer(cpu, DeltaRule, 6, 2, 19, 7, rates=(1e-3, 300)),
    "strong delta rule": lambda cpu: Layer(cpu, DeltaRule, 2, 2, 8, 16, 2.0),
    "state space": lambda cpu: Layer(cpu, StateSpace, 6, 2, 19, 7, rates=(1e-3, 300)),
    "clipped state space": lambda cpu: Layer(cpu, StateSpace, 2, 1, 8, 16, (0.05, 0.3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_kernel_equals_its_twin(cpu, name):
    layer = LAYERS[name](cpu)
    x = layer.random_rows(50)
    assert relative_error(layer.native(x), layer.twin(x)) < 1e-5


@pytest.mark.parametrize("tokens", [2, 256])
@pytest.mark.parametrize("name", LAYERS)
def test_the_backward_pass_is_autograd(name, tokens):
    layer = LAYERS[name](choose_cpu(1))
    x, given = layer.random_rows(tokens), np.random.default_rng(2).normal(size=(tokens, layer.output.width))
    inputs = [x[:, value.offset : value.offset + value.width] for value in layer.step.inputs]
    leaves = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in inputs]
    recur(layer.step, leaves, layer.weights).backward(torch.tensor(given))
    found = through_recurrence(layer.step, layer.weights, inputs, given.astype(np.float32))
    for gradient, leaf in zip(found, leaves, strict=True):
        assert gradient.dtype == np.float32
        assert np.abs(gradient - leaf.grad.numpy()).max() <= 2e-5 * leaf.grad.abs().max()
