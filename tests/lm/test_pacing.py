"""Prefilling beside replies in progress, in shared steps or in slices."""

import numpy as np
import pytest
import tiny
import tiny_families
from scheduling import FORGETFUL, Rig, engine_of, random_tokens, save_forgetful

import taut
from taut.graph.executor import Executor, Segment, Slicing
from taut.lm.generate import pacing
from taut.lm.generate.engine import Feed
from taut.lm.generate.generation import Client
from taut.lm.generate.pacing import CHUNK_ROWS, PAUSE_GAPS, Pace, Pacer


@pytest.fixture
def thin_slices(monkeypatch):
    monkeypatch.setattr(Pacer, "choose", lambda *_: Pace(CHUNK_ROWS, 0.0))


def prefill_beside_replies(rig, tokens=150):
    """Return two replies, and how many tokens the first got during each step of the second's prompt."""
    first, gains = rig.submit(random_tokens(0, 30), max_tokens=tokens), []
    rig.step()
    second = rig.submit(first.prompt[:20] + random_tokens(1, 200), seed=1)
    while not second.generated:
        before = first.generated
        rig.step()
        gains.append(first.generated - before)
    rig.finish()
    return first, second, gains


@pytest.mark.parametrize("kv", ["f16", "q4"])
@pytest.mark.parametrize("name", FORGETFUL)
def test_slices_change_no_logit(tmp_path, thin_slices, name, kv):
    rig = Rig(save_forgetful(name, tmp_path), "f16" if name == "only recurrent" else kv, limit=10**9)
    *replies, gains = prefill_beside_replies(rig)
    assert gains[0] > 5
    for reply in replies:
        rig.check(reply)


def test_slices_serve_experts_and_layers_after_the_selection(tmp_path, thin_slices):
    for name in ("llama4", "gemma4"):
        rig = Rig(tiny.save(tiny_families.build(name, max_position_embeddings=512), tmp_path / name))
        for reply in prefill_beside_replies(rig)[:2]:
            rig.check(reply)


def test_replies_between_slices_stay_under_the_cap(prepared, thin_slices):
    claim = Rig(prepared, limit=10**9).memory.claim
    rig = Rig(prepared, limit=claim(64) + claim(300))
    for reply in prefill_beside_replies(rig, tokens=300)[:2]:
        rig.check(reply)
    assert 0.9 * rig.memory.limit < rig.most_bytes <= rig.memory.limit


def test_a_reply_that_ends_between_slices_gets_no_more_tokens(prepared, thin_slices):
    first, _, gains = prefill_beside_replies(Rig(prepared), tokens=4)
    assert gains[0] == 3 and first.generated == 4 and first.outcome == "length"


def test_the_cache_may_move_between_slices_and_a_failed_batch_leaves_no_trace(prepared):
    engine, tokens, held = engine_of(prepared), random_tokens(0, 100), []
    expected = engine.forward(Feed(engine.new_sequence(), tokens, 3))
    with pytest.raises(ZeroDivisionError), engine.slicing(Slicing(0, lambda: 1 / 0)):
        engine.forward(Feed(engine.new_sequence(), tokens[:50]))

    def between():
        held.append(engine.new_sequence())
        engine.forward(Feed(held[-1], random_tokens(len(held), 500)))

    size = engine.kv.pool.memory.nbytes
    with engine.slicing(Slicing(0, between)):
        assert np.array_equal(engine.forward(Feed(engine.new_sequence(), tokens, 3)), expected)
    assert engine.kv.pool.memory.nbytes > size


def test_only_the_paused_batch_can_go_on(prepared):
    engine = engine_of(prepared)
    embed = engine.plan.steps[0]
    executor = Executor.of_steps([embed], engine.weights, engine.device, embed.outputs)
    rows = np.empty((1, embed.outputs[0].width), np.float32)
    with pytest.raises(ValueError, match="not the batch that was paused"):
        executor.run([Segment([1], 0, 1)], [], [rows], {"paused": np.ones(1, np.int32)})


def pacer_after(token_seconds, *, can_slice=True):
    pacer = Pacer(can_slice=can_slice)
    assert pacer.needs_gap(1)
    pacer.record_gap(1, 1.0)
    pacer.record_prefill(64, 1000, 1 + 64 * token_seconds, replies=1)
    return pacer


def test_a_step_takes_as_many_prompt_tokens_as_fit_in_the_pause(timed):
    rows, seconds = pacer_after(0.02).choose(1000)
    assert seconds is None and PAUSE_GAPS - 0.021 <= 1 + 0.02 * rows <= PAUSE_GAPS
    assert pacer_after(0.02).choose(4000).rows < 0.6 * rows and pacer_after(1e-5).choose(0).rows >= 150


def test_a_chunk_is_sliced_where_few_tokens_would_fit(timed):
    assert pacer_after(0.3).choose(1000) == (CHUNK_ROWS, PAUSE_GAPS - 1)
    assert pacer_after(0.3, can_slice=False).choose(1000) == (24, None)


def test_the_usual_gap_is_timed_again_when_it_may_have_changed(timed):
    pacer = pacer_after(0.05)
    assert not pacer.needs_gap(1) and pacer.needs_gap(2)
    for _ in range(32):
        pacer.record_prefill(40, 1000, 3.0, replies=1)
    assert pacer.needs_gap(1)
    pacer.record_gap(1, 0.1)
    assert not pacer.needs_gap(1) and pacer.choose(1000).slice_seconds == pytest.approx(0.1 * (PAUSE_GAPS - 1))


def test_a_prompt_is_read_though_the_number_of_replies_keeps_changing(timed, prepared):
    class Fitful(Client):
        is_behind = False

    rig, fitful = Rig(prepared, limit=10**9), Fitful()
    for client in (None, fitful):
        rig.submit(random_tokens(0, 10), max_tokens=500, client=client)
    rig.step()
    late = rig.submit(random_tokens(1, 100))
    for _ in range(12):
        fitful.is_behind = not fitful.is_behind
        rig.step()
    assert late.generated


def test_a_signal_handler_may_generate_while_a_prompt_is_read_beside_a_stream(timed, prepared, monkeypatch):
    """A handler runs as soon as the kernels return, which in a sliced batch is before that has ended."""
    model, prompt, options = taut.load(prepared, threads=1), tiny.PROSE[:200], {"max_tokens": 20, "temperature": 0}
    expected = [model.generate(own, **options) for own in (prompt, "b")]
    monkeypatch.setattr(pacing, "PAUSE_GAPS", 1)
    paused, executor, nested = model.stream("a", max_tokens=200), model._engine._executor, []
    next(paused)
    run = executor._run

    def interrupted(batch):
        run(batch)
        if batch.numbers["rows"] > 20:
            executor._run = run
            nested.append(model.generate("b", **options))

    executor._run = interrupted
    assert [model.generate(prompt, **options), *nested] == expected


def test_timed_scheduling_changes_no_logit(timed, prepared):
    rig = Rig(prepared, limit=10**9, lookup=True, draft=prepared)
    for reply in prefill_beside_replies(rig)[:2]:
        rig.check(reply)
