"""Compare the recurrent kernels with their recurrences, however the tokens arrive."""

import numpy as np
import pytest
from recurrences import Layer
from tiny import relative_error

from taut.graph.executor import Executor, Segment
from taut.graph.lowering import lower
from taut.graph.recurrent import Convolve, DeltaRule, StateSpace
from taut.kernels.cpu import choose_cpu

LENGTHS = [1, 2, 3, 17, 300]
LAYERS = {
    "4 taps": lambda cpu: Layer(cpu, Convolve, 4, False, True, channels=531),
    "3 taps": lambda cpu: Layer(cpu, Convolve, 3, True, False, channels=64),
    "1 tap": lambda cpu: Layer(cpu, Convolve, 1, True, True, channels=3),
    "17 taps": lambda cpu: Layer(cpu, Convolve, 17, False, False, channels=21),
    "delta rule": lambda cpu: Layer(cpu, DeltaRule, 4, 2, 32, 128),
    "odd delta rule": lambda cpu: Layer(cpu, DeltaRule, 3, 1, 19, 37, 2.0),
    "tiny delta rule": lambda cpu: Layer(cpu, DeltaRule, 4, 4, 1, 3),
    "state space": lambda cpu: Layer(cpu, StateSpace, 6, 1, 128, 32),
    "odd state space": lambda cpu: Layer(cpu, StateSpace, 10, 2, 5, 83, (0.05, 0.3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_ragged_batch_follows_the_recurrence_and_nothing_crosses_between_its_sequences(cpu, name):
    layer = LAYERS[name](cpu)
    inputs = [layer.random_rows(length, seed=length) for length in LENGTHS]
    found = layer.in_one_batch([layer.new_sequence() for _ in inputs], inputs)
    for x, y in zip(inputs, found, strict=True):
        assert relative_error(y, layer.expected(x)) < 3e-6
        assert np.array_equal(layer.native(x), y)
    inputs[3] = np.full_like(inputs[3], np.nan)
    for order in (1, -1):  # The second time, the other sequences get the pages that were left full of NaN.
        again = layer.in_one_batch([layer.new_sequence() for _ in inputs], inputs[::order])[::order]
        assert [np.array_equal(a, b) for a, b in zip(again, found, strict=True)] == [True, True, True, False, True]


@pytest.mark.parametrize("name", LAYERS)
def test_the_bits_do_not_depend_on_how_the_tokens_arrive(cpu, name):
    layer = LAYERS[name](cpu)
    x = layer.random_rows(70)
    whole = layer.native(x)
    for cuts in (range(1, 70), [15, 17, 48], [16, 32, 33], [2, 5, 9, 14, 20, 63]):
        sequence = layer.new_sequence()
        assert np.array_equal(np.vstack([layer.native(part, sequence=sequence) for part in np.split(x, cuts)]), whole)


@pytest.mark.parametrize("name", ["4 taps", "delta rule", "state space", "odd state space"])
def test_the_bits_do_not_depend_on_the_threads(name):
    layers = [LAYERS[name](choose_cpu(threads)) for threads in (1, 2, 5)]
    x = layers[0].random_rows(60)
    expected = layers[0].native(x)[7:]
    for layer in layers[1:]:
        layer.native(x[:7], sequence=(sequence := layer.new_sequence()))
        assert np.array_equal(layer.native(x[7:], sequence=sequence), expected)


@pytest.mark.parametrize("kind", [DeltaRule, StateSpace])
def test_extreme_gates_and_a_long_sequence_lose_no_precision(cpu, kind):
    layer = Layer(cpu, kind, 4, 1, 16, 16, rates=(1e-5, 1e3))
    x = layer.random_rows(2000)
    x[::7, layer.step.inputs[3].offset :] *= 100
    x[50:60, :] = 0
    found, expected = (y.reshape(-1, 4, 16).swapaxes(0, 1).reshape(4, -1) for y in (layer.native(x), layer.expected(x)))
    assert relative_error(found, expected) < 3e-6  # Each head is a row.


def records_of(layer):
    external = [*layer.inputs, layer.output]
    return lower(layer.plan.steps, layer.weights, external, states=layer.executor.recurrent.fields)


@pytest.mark.parametrize(
    ("name", "field", "value", "problem"),
    [
        ("4 taps", "taps", 18, "taps is out of range"),
        ("4 taps", "taps", 3, "weight has the wrong size"),
        ("4 taps", "open_stride", 530, "open_stride is too short"),
        ("4 taps", "carried_offset", -16, "carried_offset is out of range"),
        ("delta rule", "groups", 3, "groups must divide the heads"),
        ("delta rule", "heads", 2, "rates has the wrong size"),
        ("delta rule", "key_size", 31, "a view has the wrong width"),
        ("delta rule", "value_size", 1025, "value_size is out of range"),
        ("delta rule", "open_offset", 16, "open_stride is too short"),
        ("state space", "most_step", -1, "least_step exceeds most_step"),
    ],
)
def test_a_bad_record_is_refused(name, field, value, problem):
    records = records_of(LAYERS[name](choose_cpu()))
    records[-1].numbers[field] = value
    with pytest.raises(ValueError, match=problem):
        Executor(records, choose_cpu())


@pytest.mark.parametrize("name", ["4 taps", "delta rule"])
def test_a_state_outside_the_pool_is_refused(name):
    layer = LAYERS[name](choose_cpu())
    executor, step = Executor(records_of(layer), choose_cpu()), layer.step
    lines = [-(-step.carried_floats // 16), 15 * layer.executor.recurrent.row_floats // 16]
    pages = np.zeros(16 * sum(lines), np.float32)

    def run(carried, opened, position=0):
        segment = Segment([0], position, 1, state={"recurrent": np.array([carried, opened], np.int32)})
        executor.run(
            [segment], [layer.random_rows(1)], [np.empty((1, layer.output.width), np.float32)], {"pages": pages}
        )

    run(0, lines[0])
    for outside in [(0, lines[0] + 1), (lines[1] + 1, 0), (-1, 0), (0, -1)]:
        with pytest.raises(ValueError, match="outside the pool"):
            run(*outside)
    with pytest.raises(ValueError, match="position is out of range"):
        run(0, lines[0], -1)
