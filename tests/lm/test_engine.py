import numpy as np
import pytest
import tiny
from tiny import TOKENS

import taut
from taut.graph import executor
from taut.graph.torch_executor import run_steps
from taut.kernels.cpu import choose_cpu
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import open_source


@pytest.fixture(params=["original", "compressed"])
def source(request):
    return open_source(request.getfixturevalue(request.param))


def all_logits(engine, tokens):
    return engine.forward(Feed(engine.new_sequence(), tokens, len(tokens)))


def test_a_whole_model_matches_the_twin(cpu, source):
    found = all_logits(Engine(source.plan, source.weights, cpu), TOKENS[:40])
    expected = run_steps(source.plan.steps, source.weights, TOKENS[:40])[source.plan.steps[-1].outputs[0].buffer]
    # Once one input is rounded the other way, later roundings part too, up to the noise of int8 inputs.
    assert tiny.relative_error(found, expected) < (0.04 if source.manifest else 1e-3)


def test_logits_are_the_same_for_any_thread_count(source):
    results = [all_logits(Engine(source.plan, source.weights, choose_cpu(n)), TOKENS[:150]) for n in (1, 1, 2, 3, 7)]
    assert all(np.array_equal(result, results[0]) for result in results)


def test_logits_do_not_depend_on_the_rest_of_the_batch(cpu, source, monkeypatch):
    engine = Engine(source.plan, source.weights, cpu)
    texts = [TOKENS[start : start + 70] for start in (0, 70, 140)]
    alone = [all_logits(engine, text) for text in texts]
    monkeypatch.setattr(executor, "BATCH_ROWS", 17)
    random, sequences = np.random.default_rng(0), [engine.new_sequence() for _ in texts]
    while waiting := [index for index, sequence in enumerate(sequences) if len(sequence.tokens) < 70]:
        feeds, expected = [], []
        for index in random.permutation(waiting)[: random.integers(1, 4)]:
            start = len(sequences[index].tokens)
            stop = min(70, start + random.choice([1, 1, 2, 20]))
            wanted = int(random.integers(stop - start + 1))
            feeds.append(Feed(sequences[index], texts[index][start:stop], wanted))
            expected.append(alone[index][stop - wanted : stop])
        assert np.array_equal(engine.forward(*feeds), np.concatenate(expected))


def test_pages_are_returned_and_reused(source):
    engine = Engine(source.plan, source.weights, choose_cpu())
    sequence = engine.new_sequence()
    last = engine.forward(Feed(sequence, TOKENS[:130]))
    assert engine.kv.pool.in_use == 4 * 3
    sequence.rewind(60)
    assert engine.kv.pool.in_use == 4
    assert np.array_equal(engine.forward(Feed(sequence, TOKENS[60:130])), last)
    del sequence
    assert (engine.kv.pool.in_use, engine.kv.pool.size) == (0, 12)


@pytest.mark.parametrize("ids", [[270], [-1], [[1, 2]], [[1], [2, 3]], [1.5], "text", [2**70], [1] * 161, None])
def test_bad_token_ids(compressed, ids):
    with pytest.raises(taut.InputError):
        taut.load(compressed).logits(ids)


def test_token_ids_in_any_container(compressed):
    model = taut.load(compressed)
    expected = model.logits([4, 6, 8])
    for ids in ((4, 6, 8), range(4, 10, 2), np.arange(4, 10, dtype=np.uint16)[::2]):
        assert np.array_equal(model.logits(ids), expected)
    assert model.logits([]).shape == (0, tiny.VOCABULARY)
