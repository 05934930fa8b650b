"""Batching and speculation in `Model`, and what happens to a reply that is paused, abandoned or interrupted."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pydantic
import pytest
import tiny
from serving import Gate, wait_until

import taut
from taut.lm.generate import shared_scheduler
from taut.lm.generate.sampling import Sampler
from taut.lm.state.kv_pages import KvPages
from taut.lm.text.reply import ReplyText

SAMPLED = {"max_tokens": 40, "temperature": 1.0, "seed": 5, "repetition_penalty": 1.1}


@pytest.fixture
def model(prepared):
    return taut.load(prepared, threads=1)


def test_a_batch_gives_each_prompt_the_reply_that_it_gets_alone(model, monkeypatch):
    monkeypatch.setattr(shared_scheduler, "BATCH_REPLIES", 3)
    prompts = [tiny.PROSE[:300], "a", [{"role": "user", "content": "Hi"}], tiny.PROSE[:310], "", "a", "bc"]
    options = SAMPLED | {"stop": ["e", "t"]}
    alone = ["".join(model.stream(prompt, **options)) for prompt in prompts]
    gate = Gate(model._engine)
    assert model.batch(iter(prompts), **options) == alone and len({*map(len, alone)}) > 2
    assert max(map(len, gate.steps)) == 3 and model.batch([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "^prompts is 'text'"),
        (5, {}, "^prompts is 5"),
        (["a", "b" * 2000], {}, r"^prompts\[1\]: The prompt has 2000 tokens"),
        ([{"role": "user", "content": "Hi"}], {}, r"^prompts\[0\]: messages is"),
        (["a"], {"top_p": 2}, "^top_p is 2"),
    ],
)
def test_a_bad_batch_is_refused_before_any_work(model, prompts, options, message):
    gate = Gate(model._engine)
    with pytest.raises(taut.InputError, match=message):
        model.batch(prompts, **options)
    assert not gate.steps


def test_calls_from_threads_share_batches(model):
    alone = [model.generate(prompt, **SAMPLED) for prompt in "abc"]
    gate, streams = Gate(model._engine), model._scheduler._scheduler.streams
    gate.is_shut = True
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(model.generate, prompt, **SAMPLED) for prompt in "ab"]
        replies.append(pool.submit(lambda: "".join(model.stream("c", **SAMPLED))))
        wait_until(lambda: gate.steps and len(streams.running) + len(streams.waiting) == 3)
        gate.is_shut = False
        assert [reply.result() for reply in replies] == alone and len(gate.steps[1]) == 3


def test_a_stream_is_computed_only_as_it_is_read(model):
    expected, gate = model.generate("a", **SAMPLED), Gate(model._engine)
    paused = model.stream("a", **SAMPLED)
    assert model.generate("a", max_tokens=0) == "" and not gate.steps
    first, before = next(paused), len(gate.steps)
    model.generate("b", **SAMPLED)
    assert sum(len(step) == 2 for step in gate.steps[before:]) < 10 < len(gate.steps) - before
    assert first + "".join(paused) == expected


def test_abandoned_replies_and_models_are_freed_at_once(prepared):
    threads, model = threading.active_count(), taut.load(prepared, threads=1)
    gc.disable()
    try:
        model.generate("z", max_tokens=1)
        one_page = model._engine.used_bytes
        replies = [model.stream(letter * 200, **SAMPLED) for letter in "abc"]
        assert all(map(next, replies)) and model._engine.used_bytes > 9 * one_page
        del replies
        model.generate("z", max_tokens=1)
        assert model._engine.used_bytes == one_page
        engine = weakref.ref(model._engine)
        del model
        assert engine() is None and threading.active_count() <= threads
    finally:
        gc.enable()


@pytest.mark.parametrize("calls", [1, 2, 3, 4])
@pytest.mark.parametrize(("owner", "name"), [(ReplyText, "add"), (KvPages, "advance")])
def test_ctrl_c_in_a_shared_step_harms_no_other_reply(model, monkeypatch, owner, name, calls):
    """It arrives halfway through the update of one reply or the other, in its text or in its cache."""
    expected, other = model.generate("a", **SAMPLED), model.stream("a", **SAMPLED)
    pieces, real, left = [next(other), next(other)], getattr(owner, name), [calls]

    def interrupted(*arguments):
        result = real(*arguments)
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate("b", stop="never", **SAMPLED)
    assert "".join([*pieces, *other]) == expected == model.generate("a", **SAMPLED)


def test_a_signal_handler_may_generate_in_the_middle_of_a_step(model, monkeypatch):
    expected, paused = model.generate("a", **SAMPLED), model.stream("a", **SAMPLED)
    pieces, real, nested = [next(paused)], KvPages.advance, []

    def interrupted(*arguments):
        monkeypatch.undo()
        nested.append(model.generate("a", **SAMPLED))
        pieces.extend(islice(paused, 4))
        real(*arguments)

    monkeypatch.setattr(KvPages, "advance", interrupted)
    assert [model.generate("a", **SAMPLED)] == nested == [expected] == ["".join([*pieces, *paused])]


def test_a_reply_that_fails_is_named_and_its_error_holds_no_cache(model, monkeypatch):
    real = Sampler.choose

    def choose(sampler, logits, history, allowed):
        if len(history) > 200:
            raise taut.InputError("It fails.")
        return real(sampler, logits, history, allowed)

    monkeypatch.setattr(Sampler, "choose", choose)
    model.generate("z", max_tokens=1)
    one_page = model._engine.used_bytes
    with pytest.raises(taut.InputError, match=r"^prompts\[1\]: It fails") as kept:
        model.batch(["a", "b" * 300], max_tokens=2)
    assert kept.value and model._engine.used_bytes == one_page


def test_warnings_about_a_schema_say_what_is_wrong_at_the_line_of_the_call(model):
    schema = {"type": "object", "properties": {"a": {"anyOf": [{"typ": "string"}]}}, "required": ["a"], "x-own": 1}
    with pytest.warns(taut.TautWarning) as caught:
        model.batch(["a"], json_schema=schema, max_tokens=1)
    assert {warning.filename for warning in caught} == {__file__}
    assert str(caught[0].message).endswith("constrain nothing: 'typ'.")
    assert str(caught[-1].message).startswith("The reply to prompts[0] reached max_tokens")


@pytest.mark.parametrize(
    ("schema", "message"),
    [(pydantic.BaseModel, "give its `model_json_schema"), ({"enum": []}, "cannot be used: Unsatisfiable")],
)
def test_a_bad_schema_is_explained(model, schema, message):
    with pytest.raises(taut.InputError, match=message):
        model.stream("a", json_schema=schema)


@pytest.mark.parametrize("exact_rewind", [True, False])
@pytest.mark.parametrize("source", ["lookup", "draft"])
def test_speculation_changes_no_reply(model, prepared, monkeypatch, source, exact_rewind):
    fast = taut.load(prepared, threads=1, **{source: True if source == "lookup" else prepared})
    if not exact_rewind:  # A recurrent layer, for one, can only go back to a snapshot.
        monkeypatch.setattr(KvPages, "rewind_point", lambda _, length: length - length % 8)
    gates = [Gate(each._engine) for each in (fast, model)]
    for options in ({"max_tokens": 60}, {"max_tokens": 60, "temperature": 0.2, "seed": 1}):
        assert fast.generate("abcabc", **options) == model.generate("abcabc", **options)
    assert gates[0].steps != gates[1].steps and (len(gates[0].steps) < len(gates[1].steps) or not exact_rewind)


@pytest.mark.parametrize("options", [{"lookup": "yes"}, {"draft": 3}])
def test_bad_speculation_options_are_named(prepared, options):
    with pytest.raises(taut.InputError, match=f"^{next(iter(options))} is"):
        taut.load(prepared, **options)
