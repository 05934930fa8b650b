import numpy as np
import pytest
from steps import attention, sharing_model
from tiny import relative_error

from taut.graph.attention import Heads, QueryGrowth
from taut.graph.lowering import Select, with_selection
from taut.graph.torch_executor import run_steps
from taut.lm.compression import activations
from taut.lm.generate.engine import Engine, Feed
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.layout import Layout

CASES = {
    "grouped queries": (Heads(6, 2, 64), 64, None),
    "odd head size": (Heads(2, 2, 18), 18, None),
    "partial rotation": (Heads(1, 1, 80), 20, None),
    "no rotation": (Heads(7, 1, 16), 0, None),
    "window inside a page": (Heads(2, 1, 32), 32, 5),
    "window over pages": (Heads(2, 1, 32), 32, 70),
    "wide head": (Heads(1, 1, 256), 256, None),
    "widest head": (Heads(2, 1, 512), 128, None),
    "latent": (Heads(8, 1, 16, latent=40), 16, None),
    "widest latent": (Heads(3, 1, 64, latent=512), 64, None),
}
OPTIONS = {
    "cap": {"cap": 1.5},
    "sinks": {"sinks": "sinks"},
    "chunks inside a page": {"chunk": 12},
    "chunks over pages": {"chunk": 70},
    "query growth": {"query_growth": QueryGrowth(0.4, 20, 1)},
    "all": {"cap": 3.0, "sinks": "sinks", "chunk": 128, "query_growth": QueryGrowth(0.1, 64)},
}


@pytest.mark.parametrize("case", CASES)
def test_attention_matches_the_twin_however_the_tokens_arrive(cpu, case):
    # A rotated key may round the other way, which is an error of 2^-15 of its largest value.
    check_against_the_twin(*attention(cpu, *CASES[case]), 1e-4 if CASES[case][1] else 4e-6)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("heads", [Heads(6, 2, 16), Heads(8, 1, 16, latent=32)], ids=["grouped", "latent"])
def test_each_option_matches_the_twin_however_the_tokens_arrive(cpu, heads, option):
    steps, qkv = attention(cpu, heads, 0, None, **OPTIONS[option])
    check_against_the_twin(steps, qkv, 4e-6)
    assert relative_error(steps.native(*qkv), attention(cpu, heads, 0, None)[0].native(*qkv)) > 0.01


def check_against_the_twin(steps, qkv, tolerance):
    whole = steps.native(*qkv)
    assert relative_error(whole, steps.twin(*qkv)) < tolerance
    sequence = steps.executor.new_sequence()
    cuts = [0, 1, 2, 15, 17, 63, 64, 65, 66, 131, 149, 150]
    for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        assert np.array_equal(steps.native(*(x[start:stop] for x in qkv), sequence=sequence), whole[start:stop])


@pytest.mark.parametrize(("encoding", "window"), [("f16", None), ("f16", 70), ("q4", None)])
def test_layers_that_share_pages_store_nothing_and_run_only_on_the_wanted_rows(cpu, encoding, window):
    (plan, weights), text = sharing_model(window), np.random.default_rng(0).integers(90, size=300).tolist()
    engine = Engine(plan, weights, cpu, KvCache(Layout(plan.steps, encoding), cpu))
    assert engine.kv.layout.tables == 1
    assert isinstance(with_selection(plan.steps)[3], Select)
    whole = engine.forward(Feed(engine.new_sequence(), text, len(text)))
    if encoding == "f16":
        assert relative_error(whole, run_steps(plan.steps, weights, text)[plan.result.buffer].numpy()) < 1e-4
    sizes = [(5, 0), (300, 110), (70, 1), (9, 9)]
    feeds = [Feed(engine.new_sequence(), text[:length], wanted) for length, wanted in sizes]
    assert np.array_equal(engine.forward(*feeds), np.vstack([whole[length - n : length] for length, n in sizes]))
    assert np.array_equal(engine.forward(Feed(feeds[2].sequence, text[70:71])), whole[70:71])


def test_a_layer_keeps_the_shared_pages_itself_where_their_owner_does_not_run(cpu):
    (plan, weights), text = sharing_model(), [*range(80)]
    whole = activations.run_steps(plan.steps, weights, text, {}, cpu)
    given = {value: whole[value.buffer] for value in plan.live_before(3)}
    later = activations.run_steps(plan.steps[3:], weights, text, given, cpu)
    assert np.array_equal(later[plan.result.buffer], whole[plan.result.buffer])


def test_keys_and_values_beyond_fp16_keep_their_precision(cpu):
    steps, (q, k, v) = attention(cpu, Heads(2, 1, 32), 0, None, tokens=40)
    assert np.array_equal(steps.native(q / 2**30, k * 2**30, v * 2**40), steps.native(q, k, v) * 2**40)


def test_what_an_earlier_sequence_left_in_a_page_is_never_seen(cpu):
    steps, qkv = attention(cpu, Heads(2, 1, 18), 18, None, tokens=64)
    clean = steps.native(*(x[:21] for x in qkv))
    assert np.isnan(steps.native(*(x * np.nan for x in qkv))).all()
    assert steps.executor.kv.pool.size == 1
    assert np.array_equal(steps.native(*(x[:21] for x in qkv)), clean)
