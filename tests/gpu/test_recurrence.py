"""Run the recurrent steps on the device "cuda", in ragged batches."""

import numpy as np
import pytest
import tiny
import tiny_hybrids
from recurrences import Layer
from tiny import TOKENS, relative_error

import taut
from taut.graph.recurrent import Convolve, DeltaRule, StateSpace

LAYERS = {
    "4 taps": lambda gpu: Layer(gpu, Convolve, 4, True, True, channels=21),
    "1 tap": lambda gpu: Layer(gpu, Convolve, 1, False, False, channels=5),
    "17 taps": lambda gpu: Layer(gpu, Convolve, 17, False, False, channels=5),
    "delta rule": lambda gpu: Layer(gpu, DeltaRule, 6, 2, 19, 7, 2.0, rates=(1e-3, 300)),
    "state space": lambda gpu: Layer(gpu, StateSpace, 6, 2, 19, 16, (0.05, 0.3), rates=(1e-3, 300)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_ragged_batches_equal_the_twin_and_nothing_crosses_between_sequences(gpu, name):
    layer = LAYERS[name](gpu)
    cuts = [[1, 2, 3], [15, 16, 17], [16, 48, 49], [7, 12, 40]]
    inputs = [layer.random_rows(length, seed=length) for length in (4, 33, 50, 75)]
    inputs[2][:] = np.nan
    sequences, parts = [layer.new_sequence() for _ in inputs], map(np.split, inputs, cuts)
    batches = [layer.in_one_batch(sequences, own) for own in zip(*parts, strict=True)]
    for index in (0, 1, 3):
        assert relative_error(np.vstack([batch[index] for batch in batches]), layer.twin(inputs[index])) < 1e-5


@pytest.mark.parametrize("name", LAYERS)
def test_a_fork_and_a_rewind_within_the_open_chunk_keep_the_state(gpu, name):
    layer = LAYERS[name](gpu)
    x, other, sequence = layer.random_rows(50), layer.random_rows(20, seed=2), layer.new_sequence()
    layer.native(np.vstack([x[:20], other[:5]]), sequence=sequence)
    fork = sequence.fork()
    layer.native(other, sequence=sequence)
    fork.rewind(20)
    assert relative_error(layer.native(x[20:], sequence=fork), layer.twin(x)[20:]) < 1e-5


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba2"])
def test_an_architecture_matches_transformers_and_decodes_as_the_cpu_does(gpu, tmp_path, model_type):
    layers = {"num_hidden_layers": 1}
    if kinds := tiny_hybrids.SETTINGS[model_type].get("layer_types"):
        layers = {"num_hidden_layers": 2, "layer_types": kinds[:2]}
    folder = tiny_hybrids.save(tiny_hybrids.build(model_type, **layers), tmp_path)
    model, expected = taut.load(folder, device="cuda"), tiny.reference_logits(folder, TOKENS[:7])
    assert relative_error(model.logits(TOKENS[:7]), expected) < (0.02 if gpu.launcher.is_real else 2e-3)
    assert model.generate("A ferry crossed", max_tokens=2) == taut.load(folder).generate(
        "A ferry crossed", max_tokens=2
    )
