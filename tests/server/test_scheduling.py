"""Test the scheduler behind a real server in this process, so that a test can hold up its steps and watch them."""

import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tiny
from serving import running, served, wait_until

import taut
from taut.lm.generate import pacing
from taut.lm.generate.admission import Admission

ENDLESS = {"extra_body": {"ignore_eos": True}}


def text(reply):
    return reply.choices[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_frees_everything(prepared, stage, stream):
    with running(prepared, max_streams=1, idle_seconds=0, lookup=False) as server:
        server.gate.is_shut = True
        body = {"prompt": tiny.PROSE[:700], "max_tokens": 300, "ignore_eos": True, "stream": stream}
        connections = [server.open(**body)]
        wait_until(lambda: server.gate.steps)
        if stage == "queued":
            connections.append(server.open(**body))
            wait_until(lambda: server.metric("waiting_replies") == 1)
        if stage == "decode":
            server.gate.allow(5)
        streams, steps = (
            [*server.scheduler.streams.running, *server.scheduler.streams.waiting],
            len(server.gate.steps),
        )
        for connection in connections:
            connection.close()
        wait_until(lambda: all(stream.generation.cancelled for stream in streams))
        server.gate.is_shut = False
        wait_until(
            lambda: (
                server.metric("replies_total", outcome="cancelled") == len(connections)
                and not server.metric("cache_bytes")
            )
        )
        assert len(server.gate.steps) == steps
        assert text(server.complete("a")) == taut.load(prepared).generate("a", max_tokens=16)


def test_a_full_queue_answers_429_and_harms_nobody(prepared):
    with running(prepared, max_streams=1, max_queue=1) as server, ThreadPoolExecutor(2) as pool:
        server.gate.is_shut = True
        first = pool.submit(server.complete, "a")
        wait_until(lambda: server.gate.steps)
        second = pool.submit(server.complete, "a")
        wait_until(lambda: server.metric("waiting_replies") == 1)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.complete("a", stream=True)
        assert refusal.value.response.headers["Retry-After"] == "1" and server.send("/health")[0] == 200
        server.gate.is_shut = False
        assert text(first.result()) == text(second.result()) == text(server.complete("a"))


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt(prepared):
    with running(prepared, lookup=False) as server, ThreadPoolExecutor(3) as pool:
        server.gate.is_shut = True
        replies = [pool.submit(server.complete, "a", max_tokens=40, **ENDLESS)]
        wait_until(lambda: server.gate.steps)
        for waiting, prompt in enumerate([tiny.PROSE[:900], "short"], 1):
            replies.append(pool.submit(server.complete, prompt, max_tokens=1))
            wait_until(lambda waiting=waiting: server.metric("waiting_replies") == waiting)
        server.gate.is_shut = False
        assert all(reply.result() for reply in replies)
        assert server.gate.steps[:4] == [[1], [1, 5, 59], [1, 64], [1, 64]] and len(server.gate.steps) == 40


def streamed(server, prompt, **options):
    return "".join(map(text, server.complete(prompt, stream=True, **options)))


@pytest.mark.parametrize("fails", [False, True])
def test_a_stream_decodes_between_the_slices_of_a_prompt(prepared, timed, monkeypatch, fails):
    """A failure in a pause ends the replies of that batch, and leaves nothing behind for later ones."""
    monkeypatch.setattr(pacing, "PAUSE_GAPS", 1)  # No prompt token fits in a pause.
    prompt, options = tiny.PROSE[:200], {"max_tokens": 40, "temperature": 0} | ENDLESS
    with running(prepared, lookup=False) as server, ThreadPoolExecutor(2) as pool:
        if fails:
            monkeypatch.setattr(Admission, "has_room", lambda _: 1 / 0)
            monkeypatch.setattr(logging.getLogger("taut"), "disabled", True)  # A kept record would hold the cache.
        server.gate.is_shut = True
        replies = [pool.submit(streamed, server, "a", **options)]
        wait_until(lambda: server.gate.steps)
        replies.append(pool.submit(server.complete, prompt, **options))
        wait_until(lambda: server.metric("waiting_replies") == 1)
        server.gate.is_shut = False
        errors = [reply.exception() for reply in replies]
        assert [type(error) for error in errors] == (
            [openai.APIError, openai.InternalServerError] if fails else [type(None)] * 2
        )
        assert fails or server.gate.steps[2:6] == [[64], [1], [1], [1]]
        expected = taut.load(prepared).generate(prompt, max_tokens=8, temperature=0)
        assert text(server.complete(prompt, max_tokens=8, temperature=0)) == expected
        assert fails or replies[0].result() == text(server.complete("a", **options))


def test_a_reply_that_is_not_streamed_slows_no_prompt(prepared, timed, monkeypatch):
    monkeypatch.setattr(pacing, "PAUSE_GAPS", 1)
    with running(prepared, lookup=False) as server, ThreadPoolExecutor(2) as pool:
        server.gate.is_shut = True
        pool.submit(server.complete, "a", max_tokens=10, **ENDLESS)
        wait_until(lambda: server.gate.steps)
        reply = pool.submit(server.complete, tiny.PROSE[:200], max_tokens=1)
        wait_until(lambda: server.metric("waiting_replies") == 1)
        server.gate.is_shut = False
        assert reply.result() and server.gate.steps[1:3] == [[1, 64], [1, 64]]


def test_choices_share_their_prompt(prepared):
    with running(prepared) as server:
        server.complete(tiny.PROSE[:600], n=4, max_tokens=2, **ENDLESS)
        assert sum(map(sum, server.gate.steps)) < 2 * 600


@pytest.mark.parametrize(
    "cache", [{}, {"kv": "q4"}, {"kv": "q8", "kv_budget": 200}, {"kv_budget": 100, "kv_policy": "fastgen"}]
)
def test_the_cap_holds_and_changes_no_reply(prepared, cache):
    prompts, model = [tiny.PROSE[50 * number :][:90] for number in range(8)], taut.load(prepared, **cache)
    options = {"max_tokens": 260, "logit_bias": {tiny.EOS: -100}, "temperature": 1, "seed": 3}
    with running(prepared, cache_memory="400kB", **cache) as server, running(prepared, **cache) as roomy:
        found = [choice.text for choice in server.complete(prompts, **options).choices]
        assert found == [text(roomy.complete(prompt, **options)) for prompt in prompts]
        assert server.metric("preemptions_total") > 0 and server.gate.most_bytes <= 400_000
        assert text(server.complete(tiny.PROSE[:300], max_tokens=90)) == model.generate(tiny.PROSE[:300], max_tokens=90)
        if not cache:
            assert server.complete("a", max_tokens=2000, **ENDLESS).usage.total_tokens == 896
            with pytest.raises(openai.BadRequestError, match=r"900 tokens.*896"):
                server.complete("a" * 900)


@pytest.mark.parametrize("kv", ["f16", "q4"])
@pytest.mark.parametrize("draft", [None, "itself", "other"])
def test_speculation_changes_no_reply(prepared, original, draft, kv):
    folder = {None: None, "itself": str(prepared), "other": str(original)}[draft]
    bias = dict.fromkeys(taut.load(prepared).encode("abc"), 12)  # So that the text repeats itself.
    with (
        running(prepared, kv=kv, draft=folder, lookup=not draft) as fast,
        running(prepared, kv=kv, lookup=False) as plain,
    ):
        for options in ({}, {"temperature": 0.7, "seed": 1, "logit_bias": bias}, {"stop": "ccab", "logit_bias": bias}):
            replies = [
                server.complete("abcabc", max_tokens=200, logprobs=1, **ENDLESS, **options) for server in (fast, plain)
            ]
            assert replies[0].choices == replies[1].choices
        wait_until(lambda: not fast.metric("running_replies"))
        assert 0 < fast.metric("accepted_tokens_total") < fast.metric("guessed_tokens_total")
        assert len(fast.gate.steps) == len(plain.gate.steps) - fast.metric("accepted_tokens_total")


def test_crossing_into_long_rope_stays_in_chunks(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 9, "long_factor": [3.0] * 9}
    settings = {"max_position_embeddings": 1024, "original_max_position_embeddings": 600, "rope_scaling": rope}
    folder = tiny.save(tiny.build("phi3", **settings), tmp_path)
    with running(folder) as server:
        for length in (590, 640, 580):
            expected = taut.load(folder).generate(tiny.PROSE[:length], max_tokens=30)
            assert text(server.complete(tiny.PROSE[:length], max_tokens=30)) == expected
        assert max(map(sum, server.gate.steps)) == 256 and sum(map(sum, server.gate.steps)) > 590 + 601 + 580


def test_a_request_evicts_only_what_it_needs_room_for(prepared):
    with running(prepared, cache_memory="300kB") as server:
        found = [server.complete(letter * 120, max_tokens=1) for letter in "aba"]
        assert found[2].usage.prompt_tokens_details.cached_tokens == 119


def test_one_failure_spares_the_rest_of_the_batch(original, copy, caplog):
    (poisoned,) = taut.load(original).encode("!")

    def poison(tensors):
        tensors["model.embed_tokens.weight"][poisoned] = float("nan")

    tiny.edit_tensors(folder := copy(original), poison)
    options = {"logit_bias": {poisoned: -100}, **ENDLESS}
    with running(folder) as server, ThreadPoolExecutor(2) as pool:
        expected, server.gate.is_shut = text(server.complete("a", **options)), True
        good, bad = (
            pool.submit(server.complete, "a", **options),
            pool.submit(lambda: [*server.complete("!", stream=True)]),
        )
        wait_until(lambda: server.metric("waiting_replies") + server.metric("running_replies") == 2)
        server.gate.is_shut = False
        assert text(good.result()) == expected and "NaN" in str(bad.exception()) and "NaN" in caplog.text


@pytest.mark.parametrize("signals", [1, 2])
def test_a_shutdown_lets_replies_finish_unless_it_is_asked_for_twice(prepared, signals):
    with running(prepared) as server:
        server.gate.is_shut = True
        chunks = server.complete("a", max_tokens=50, stream=True, **ENDLESS)
        for _ in range(signals):
            before = server.worker.deadline
            server.server.handle_exit(15, None)
            wait_until(lambda before=before: server.worker.deadline != before)
        server.gate.is_shut = False
        with pytest.raises(openai.APIError, match="shutting down") if signals == 2 else contextlib.nullcontext():
            assert [*chunks][-1].choices[0].finish_reason == "length"


def test_idle_conversations_are_offloaded_and_restored(prepared):
    with running(prepared, kv_store="memory", idle_seconds=0) as server:
        server.complete(tiny.PROSE[:700], max_tokens=1)
        wait_until(lambda: server.metric("parked_bytes") and not server.metric("cache_bytes"))
        assert server.complete(tiny.PROSE[:720]).usage.prompt_tokens_details.cached_tokens == 700
    with running(prepared, kv_store="memory", cache_memory="400kB") as server:
        found = [server.complete(start + tiny.PROSE[:700], max_tokens=1) for start in "abab"]
        assert [reply.usage.prompt_tokens_details.cached_tokens for reply in found] == [0, 0, 700, 700]
        assert server.gate.most_bytes <= 400_000


def test_conversations_outlive_a_restart(prepared, tmp_path):
    for cached in (0, 699):
        with served(prepared, "--kv-store", tmp_path) as server:
            assert server.complete(tiny.PROSE[:700]).usage.prompt_tokens_details.cached_tokens == cached


def test_mixed_requests_with_some_cut_off(prepared):
    model, random = taut.load(prepared, kv="q4"), np.random.default_rng(0)
    prompts = [tiny.PROSE[: random.integers(1, 400)] + str(number) for number in range(25)]
    expected = [model.generate(prompt, max_tokens=25) for prompt in prompts]

    def ask(number):
        if number % 5 == 0:
            with server.open(
                prompt=prompts[number % 24], max_tokens=500, stream=bool(number % 2), ignore_eos=True
            ) as connection:
                return number % 2 == 0 or connection.recv(1) == b"H"
        reply = server.complete(prompts[number % 25], max_tokens=25, stream=bool(number % 2))
        return "".join(map(text, reply if number % 2 else [reply])) == expected[number % 25]

    with (
        running(prepared, kv="q4", max_streams=6, cache_memory="1MB", idle_seconds=0.2) as server,
        ThreadPoolExecutor(12) as pool,
    ):
        assert all(pool.map(ask, range(150)))
        wait_until(lambda: server.metric("cache_bytes") == server.metric("running_replies") == 0)
