"""No one client can hold up the others, or make the server grow without bound."""

import json
import select
import signal
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
from serving import running, served, wait_until

import taut
from taut.lm.generate import admission, grammar
from taut.lm.server import limits, relay, replying, runner, service
from taut.lm.server.bodies import read_json
from taut.lm.server.errors import ApiError
from taut.lm.server.requests import ChatRequest, CompletionRequest

ENDLESS = {"extra_body": {"ignore_eos": True}}
FLOOD = {"prompt": "a", "n": 16, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20, "stream": True}


def text(reply):
    return reply.choices[0].text


def narrow(server):
    """Open a flood on a connection whose buffers are soon full."""
    server.server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    connection = server.open(**FLOOD)
    wait_until(lambda: server.metric("generated_tokens_total") and not server.metric("running_replies"))
    return connection


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (ChatRequest, {"messages": [0] * 200_000}),
        (ChatRequest, {"messages": [{"role": "user", "content": [0] * 200_000}]}),
        (ChatRequest, {"messages": [{"role": "user", "content": "", "tool_calls": [0] * 200_000}]}),
        (ChatRequest, {"messages": [{"role": "user", "content": ""}], "modalities": [0] * 200_000}),
        (CompletionRequest, {"prompt": [0.5] * 200_000}),
        (CompletionRequest, {"prompt": "a", "stop": [0] * 200_000}),
    ],
)
def test_a_body_of_many_mistakes_is_refused_at_the_first(kind, body):
    data = json.dumps(body).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError):
            kind.checked(read_json(data))
        assert tracemalloc.get_traced_memory()[1] < 10_000_000  # An error for each would take 100 MB.
    finally:
        tracemalloc.stop()


def test_slow_requests_wait_for_each_other_and_not_in_front_of_quick_ones(prepared, monkeypatch):
    release, entered = threading.Event(), []

    def held_up(result):
        entered.append(result)
        return release.wait(60) and result

    monkeypatch.setattr(grammar, "_compiles_safely", lambda _: held_up(True))
    monkeypatch.setattr(replying, "read_json", lambda body: read_json(held_up(body) if len(body) > 1e6 else body))
    with running(prepared) as server, ThreadPoolExecutor(12) as pool:
        bodies = [{"prompt": "a" * 1_100_000}] * 6
        bodies += [
            {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": n}}}}
            for n in range(6)
        ]
        slow = [pool.submit(server.send, "/v1/completions", body) for body in bodies]
        wait_until(lambda: len(entered) >= 3)
        assert server.complete("a").usage.completion_tokens and len(entered) == 3
        release.set()
        assert [reply.result()[0] for reply in slow] == [400] * 6 + [200] * 6


def test_a_stream_that_is_not_read_is_paused_and_later_goes_on(prepared):
    with running(prepared, max_streams=16) as server, narrow(server) as connection:
        assert server.complete("b", max_tokens=5, **ENDLESS).usage.completion_tokens == 5
        assert server.metric("generated_tokens_total") < 4000
        while server.metric("generated_tokens_total") < 4000:
            assert connection.recv(1 << 20)


def test_a_client_that_stays_silent_is_dropped(prepared, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.5)
    with running(prepared) as server, narrow(server):
        wait_until(lambda: server.metric("replies_total", outcome="cancelled") == 16)
        with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_stream_that_is_not_read_does_not_hold_up_a_shutdown(prepared, monkeypatch, caplog):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.1)
    with running(prepared) as server, narrow(server):
        server.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: not server.server.server_state.tasks)
    assert not caplog.text


def test_ctrl_c_fails_the_replies_under_way_and_exits_cleanly(prepared):
    with served(prepared, "--max-streams", 1) as server:
        chunks = server.complete("a", n=64, max_tokens=1000, stream=True, **ENDLESS)
        next(chunks)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError):
            list(chunks)
        server.process.wait(30)


def test_a_request_with_many_choices_shares_the_batch(prepared):
    with running(prepared, max_streams=4, lookup=False) as server, ThreadPoolExecutor(2) as pool:
        server.gate.is_shut = True
        many = pool.submit(server.complete, "a", n=8, max_tokens=100, **ENDLESS)
        wait_until(lambda: server.gate.steps)
        one = pool.submit(server.complete, "b", max_tokens=2, **ENDLESS)
        wait_until(lambda: server.metric("waiting_replies") == 5)
        server.gate.allow(3)
        assert one.result(30).usage.completion_tokens == 2
        server.gate.is_shut = False
        assert {choice.text for choice in many.result().choices} == {
            text(server.complete("a", max_tokens=100, **ENDLESS))
        }
        assert not server.metric("preemptions_total")


@pytest.mark.parametrize("limit", [{"max_streams": 1}, {"cache_memory": "400kB"}])
def test_long_replies_take_turns_and_do_not_change(prepared, monkeypatch, limit):
    monkeypatch.setattr(admission, "_TURN_TOKENS", 40)
    prompts, options = [tiny.PROSE[:600], tiny.PROSE[1:601]], {"logit_bias": {tiny.EOS: -100}}
    with running(prepared, lookup=False, **limit) as server, ThreadPoolExecutor(2) as pool:
        expected = [
            text(server.complete(prompt, max_tokens=most, **options))
            for prompt, most in zip(prompts, (200, 9), strict=True)
        ]
        server.gate.is_shut, before = True, len(server.gate.steps)
        long = pool.submit(server.complete, prompts[0], max_tokens=200, **options)
        wait_until(lambda: len(server.gate.steps) > before)
        short = pool.submit(server.complete, prompts[1], max_tokens=9, **options)
        wait_until(lambda: server.metric("waiting_replies") == 1)
        server.gate.allow(70)
        assert text(short.result(30)) == expected[1] and not long.done()
        server.gate.is_shut = False
        assert text(long.result()) == expected[0]


def test_a_prompt_does_not_wait_for_all_those_of_another_request(prepared):
    with running(prepared) as server, ThreadPoolExecutor(2) as pool:
        server.gate.is_shut = True
        long = pool.submit(server.complete, [tiny.PROSE[at : at + 900] for at in range(2, 9)], max_tokens=1)
        wait_until(lambda: server.gate.steps)
        short = pool.submit(server.complete, tiny.PROSE[1:901], max_tokens=1)
        wait_until(lambda: server.metric("waiting_replies") == 1)
        server.gate.is_shut = False
        assert long.result() and short.result() and server.gate.steps[1] == [128, 128]


def test_requests_with_the_same_start_still_prefill_it_about_once(prepared):
    with running(prepared) as server, ThreadPoolExecutor(3) as pool:
        server.gate.is_shut = True
        replies = [pool.submit(server.complete, tiny.PROSE[:900] + end, max_tokens=1) for end in "abc"]
        wait_until(lambda: server.metric("waiting_replies") + server.metric("running_replies") == 3)
        server.gate.is_shut = False
        assert all(reply.result() for reply in replies) and sum(map(sum, server.gate.steps)) < 1100


def test_replies_that_outgrow_the_cache_do_not_keep_evicting_each_other(prepared, monkeypatch):
    monkeypatch.setattr(admission, "_TURN_TOKENS", 40)
    with running(prepared, cache_memory="400kB", lookup=False) as server, ThreadPoolExecutor(2) as pool:
        server.gate.is_shut = True
        replies = [pool.submit(server.complete, start, max_tokens=750, **ENDLESS) for start in "ab"]
        wait_until(lambda: server.metric("waiting_replies") + server.metric("running_replies") == 2)
        server.gate.is_shut = False
        assert all(reply.result() for reply in replies) and server.metric("preemptions_total") == 1


def test_requests_with_many_choices_leave_room_in_the_queue(prepared):
    with running(prepared, max_streams=2, max_queue=6) as server:
        server.gate.is_shut = True
        with server.open(prompt="a", n=5, stream=True) as first:
            assert first.recv(12) == b"HTTP/1.1 200"
            with server.open(prompt="a", n=3, stream=True) as second, server.open(prompt="a", stream=True) as third:
                assert (second.recv(12), third.recv(12)) == (b"HTTP/1.1 429", b"HTTP/1.1 200")


def test_the_size_of_a_response_is_limited(prepared, monkeypatch):
    for module in (service, relay):
        monkeypatch.setattr(module, "MOST_HELD_LOGPROBS", 3000)
    with running(prepared) as server:
        options = {"max_tokens": 200, "logprobs": 20, **ENDLESS}
        with pytest.raises(openai.BadRequestError, match=r"limit of 3,000 log-probabilities\. Stream it"):
            server.complete("a", **options)
        assert (
            sum(len(chunk.choices[0].logprobs.tokens) for chunk in server.complete("a", stream=True, **options)) == 200
        )
        with pytest.raises(openai.BadRequestError, match="echo asks for 4,000"):
            server.complete("a" * 200, echo=True, stream=True, **options)


def test_a_bulky_response_is_the_same_as_its_stream(prepared):
    with running(prepared) as server:
        options = {"echo": True, "logprobs": 20, "max_tokens": 3, **ENDLESS}
        whole = server.complete("ab" * 505, **options).choices[0].logprobs.top_logprobs
        chunks = server.complete("ab" * 505, stream=True, **options)
        assert len(whole) == 1013 and whole == [
            top for chunk in chunks for top in chunk.choices[0].logprobs.top_logprobs
        ]


def test_when_memory_runs_short_the_largest_request_goes(prepared, monkeypatch):
    monkeypatch.setattr(limits, "MOST_HELD_BYTES", 1_000_000)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2000000\r\n\r\n"
    with running(prepared) as server, socket.create_connection(("127.0.0.1", server.port), 60) as hog:
        hog.sendall(head + b" " * 900_000)
        wait_until(
            lambda: (
                server.send("/v1/completions", {"prompt": "a", "user": "u" * 200_000})[0] == 200 and _has_answer(hog)
            )
        )
        assert hog.recv(12) == b"HTTP/1.1 429"


def _has_answer(connection):
    return select.select([connection], [], [], 0)[0]


def test_weights_that_change_on_disk_change_no_answer(prepared, copy):
    expected = taut.load(prepared).generate("a", max_tokens=16)
    with served(folder := copy(prepared)) as server, (folder / "weights.safetensors").open("r+b") as file:
        file.write(bytes((folder / "weights.safetensors").stat().st_size))
        file.flush()
        assert text(server.complete("a")) == expected
        file.truncate(1000)
        assert text(server.complete("a")) == expected
