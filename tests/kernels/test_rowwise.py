import numpy as np
import pytest
from packed import weights_of
from steps import Steps
from tiny import relative_error

from taut.graph.steps import ClampedSwiglu

WIDTHS = [3, 64, 171]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", ["rms", "per head", "without weights", "separate", "layer"])
def test_norms(cpu, kind, width):
    random = np.random.default_rng(0)
    shapes = {"n.weight": width, "n.bias": width, "wide.weight": 3 * width}
    weights = weights_of({name: random.normal(size=size).astype(np.float32) for name, size in shapes.items()})
    build = {
        "rms": lambda plan, x: plan.rms_norm(x, "n", 1e-5),
        "per head": lambda plan, x: plan.rms_norm(x, "n", 1e-5, size=width, offset=1.0),
        "without weights": lambda plan, x: plan.rms_norm(x, "", 1e-5, size=width, factor=0.5),
        "separate": lambda plan, x: plan.rms_norm(x, "wide", 1e-5, size=width, separate=True),
        "layer": lambda plan, x: plan.layer_norm(x, "n", 1e-5),
    }[kind]
    total = width if kind in ("rms", "layer") else 3 * width
    x = (random.normal(1, 1, (4, total)) * [[1e-4], [1], [30], [1e6]]).astype(np.float32)
    steps = Steps(cpu, weights, [total], build)
    assert relative_error(steps.native(x), steps.twin(x)) < 2e-6


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity", "tanh"])
def test_activations_over_the_whole_range(cpu, function, gated):
    x = np.concatenate([np.linspace(-12, 12, 995), [-1e6, -200, 0, 1e-20, 200, 1e6]]).astype(np.float32)[None]
    arrays = [x, np.cos(x)][: 1 + gated]
    steps = Steps(cpu, weights_of(), [1001] * len(arrays), lambda plan, *v: plan.activate(function, *v, limit=3.0))
    np.testing.assert_allclose(steps.native(*arrays), steps.twin(*arrays), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", ["clamped swiglu", "gate", "scale", "gather"])
def test_steps_of_two_rows_or_fewer(cpu, kind, width):
    random = np.random.default_rng(2)
    arrays = random.normal(0, 4, (2, 5, width)).astype(np.float32)
    build = {
        "clamped swiglu": lambda plan, a, b: plan.apply(ClampedSwiglu, [a, b], width, 3.0, 1.7),
        "gate": lambda plan, a, b: plan.gate(a, b.columns(2, 1)),
        "scale": lambda plan, a, _: plan.scale(a, tuple(np.arange(width) - 1.5), ("s", 1)),
        "gather": lambda plan, a, _: plan.gather(a, random.integers(width, size=2 * width + 1)),
    }[kind]
    steps = Steps(cpu, weights_of({"s": np.array([0.3], np.float32)}), [width, width], build)
    np.testing.assert_allclose(steps.native(*arrays), steps.twin(*arrays), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("width", WIDTHS)
def test_add(cpu, width):
    left, right = np.random.default_rng(1).normal(size=(2, 5, width)).astype(np.float32)
    steps = Steps(cpu, weights_of(), [width, width], lambda plan, a, b: plan.add(plan.add(a, b), a))
    assert np.array_equal(steps.native(left, right), left + right + left)
