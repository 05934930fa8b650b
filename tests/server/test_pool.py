"""Serve several models, and the whole store, under a memory cap."""

import gc
import json
import math
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import adapters
import gguf_files
import openai
import pytest
from commands import command
from serving import Gate, pooled, served, wait_until

import taut
from taut.lm.server import pool, turns
from taut.lm.server.catalog import StoredModels
from taut.lm.server.settings import read_duration
from taut.store.model_store import folder_of

CACHE = 60_000  # This is less than the weights take.


@pytest.fixture
def store(prepared, tmp_path, monkeypatch):
    """Store the tiny model as a, b and c."""
    monkeypatch.setenv("TAUT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(pool, "_RESCAN_SECONDS", 0.05)
    monkeypatch.setattr(pool, "_free_memory", lambda: None)  # A collection is slow beside the suite's libraries.
    for name in "abc":
        shutil.copytree(prepared, folder_of(name))


def with_room_for(count):
    size = StoredModels().named("a").loaded_bytes
    return pooled(memory=count * (size + CACHE) + 1000, cache_memory=CACHE)


def loaded(server):
    return "".join(card.id for card in server.openai.models.list() if card.taut["loaded"])


def text(server, name):
    return server.complete("Once", model=name).choices[0].text


def hold(server, name):
    """Load the model, and shut its gate."""
    text(server, name)
    (service,) = (own.service for own in server.pool.loaded() if own.listing.name == name)
    server.gates.append(gate := Gate(service.worker.scheduler.engine))
    gate.is_shut = True
    return gate


def test_concurrent_requests_share_one_load(store, prepared):
    with pooled() as server, ThreadPoolExecutor(6) as threads:
        assert loaded(server) == ""
        found = {*threads.map(text, [server] * 6, ["b", "B", "b:latest"] * 2)}
        assert found == {taut.load(prepared).generate("Once", max_tokens=16)}
        assert (loaded(server), server.metric("model_loads_total")) == ("b", 1)
        about, card = json.loads((prepared / "taut.json").read_text())["about"], server.openai.models.retrieve("b")
        facts = {key: about[key] for key in ("kl", "recipe")} | {"source": Path(about["source"]).name}
        assert card.taut == facts | {"bytes": sum(p.stat().st_size for p in prepared.iterdir()), "loaded": True}
        assert card.max_model_len == 1024


def test_the_least_recently_used_model_makes_room_and_is_freed(store):
    with with_room_for(2) as server:
        for name in "aba":
            text(server, name)
        services = {own.listing.name: weakref.ref(own.service.worker.scheduler.engine) for own in server.pool.loaded()}
        text(server, "c")
        gc.collect()
        assert loaded(server) == "ac" and services["a"]() and not services["b"]()
        assert server.metric("memory_bytes") <= server.pool.budget.memory and server.metric("loaded_models") == 2
        assert server.metric("cache_limit_bytes") == 2 * CACHE and server.metric("replies_total") == 4


def test_a_model_in_use_stays_and_later_requests_keep_their_order(store):
    with with_room_for(1) as server, ThreadPoolExecutor(3) as threads:
        gate = hold(server, "a")
        replies = [threads.submit(text, server, "a")]
        wait_until(lambda: gate.steps)
        with server.open(prompt="x", model="c"):  # This client leaves while it waits.
            wait_until(lambda: len(server.pool._waiting) == 1)
        wait_until(lambda: not server.pool._waiting)
        for count, name in enumerate("ba", 1):
            replies.append(threads.submit(text, server, name))
            wait_until(lambda count=count: len(server.pool._waiting) == count)
        assert loaded(server) == "a"
        gate.is_shut = False
        assert len({reply.result() for reply in replies}) == 1
        assert [line.split()[1] for line in server.log if line.startswith("Loaded")] == ["a", "b", "a"]


def test_a_shutdown_answers_those_that_wait_for_a_model(store):
    with with_room_for(1) as server, ThreadPoolExecutor(2) as threads:
        gate = hold(server, "a")
        running = threads.submit(text, server, "a")
        wait_until(lambda: gate.steps)
        waiting = threads.submit(text, server, "b")
        wait_until(lambda: server.pool._waiting)
        server.pool.drain(30)
        assert waiting.exception().status_code == 503
        gate.is_shut = False
        assert running.result()


def test_a_model_that_can_never_fit_is_refused(store):
    with pooled(memory="10kB") as server, pytest.raises(openai.APIStatusError, match="Raise its --memory") as refusal:
        text(server, "a")
    assert refusal.value.status_code == 507


def test_an_idle_model_is_unloaded(store):
    with pooled(keep_alive="20ms") as server:
        text(server, "a")
        wait_until(lambda: "Unloaded a, since it was idle." in server.log)
        assert text(server, "a") and server.metric("model_loads_total") == 2


def test_the_store_may_change(store, compressed):
    with pooled() as server:
        before, gate = text(server, "b"), hold(server, "a")
        with ThreadPoolExecutor(1) as threads:
            running = threads.submit(text, server, "a")
            wait_until(lambda: gate.steps)
            for name in "ab":
                shutil.rmtree(folder_of(name))
            shutil.copytree(compressed, folder_of("b"))
            shutil.copytree(compressed, folder_of("new:tag"))
            gate.is_shut = False
            assert running.result() == before
        expected = taut.load(compressed).generate("Once", max_tokens=16)
        assert text(server, "b") == text(server, "new") == expected != before
        wait_until(lambda: server.metric("loaded_models") == 2)
        with pytest.raises(openai.NotFoundError, match="'b', 'c', 'new:tag'"):
            text(server, "a")


def test_a_model_that_changes_while_a_request_waits_for_it_is_not_loaded(store, compressed):
    with with_room_for(1) as server, ThreadPoolExecutor(3) as threads:
        gate = hold(server, "a")
        threads.submit(text, server, "a")
        wait_until(lambda: gate.steps)
        removed, replaced = (threads.submit(text, server, name) for name in "bc")
        wait_until(lambda: len(server.pool._waiting) == 2)
        for name in "bc":
            shutil.rmtree(folder_of(name))
        shutil.copytree(compressed, folder_of("c"))
        gate.is_shut = False
        assert (removed.exception().code, replaced.exception().code) == ("model_not_found", "model_replaced")
        assert server.metric("model_loads_total") == 1


def test_a_damaged_model_fails_only_its_own_requests(store, prepared):
    (folder_of("b") / "weights.safetensors").write_bytes(b"cut")
    (folder_of("c") / "taut.json").write_text("{")
    with pooled() as server:
        for name, file in [("b", "weights.safetensors"), ("c", "taut.json")]:
            with pytest.raises(openai.InternalServerError, match=f"Cannot load {name}: .*{file}"):
                text(server, name)
        assert text(server, "a") and loaded(server) == "a" and server.send("/health")[0] == 200
        shutil.copy(prepared / "weights.safetensors", folder_of("b"))
        assert text(server, "b")


def test_a_request_opens_no_path_and_asks_no_hub(store, prepared, monkeypatch):
    opened = []
    monkeypatch.setattr(pool, "Service", lambda settings, *_: opened.append(settings.model))
    monkeypatch.chdir(prepared.parent)
    with pooled() as server:
        for name in (str(prepared), prepared.name, "../models/a", "a/", ".", "..", "owner/model", "a\0", "a" * 5000):
            assert server.send("/v1/completions", {"prompt": "x", "model": name})[0] == 404
        status, message = server.send("/v1/completions", {"prompt": "x"})
        assert status == 400 and "model is missing" in message and not opened


def test_named_models_go_by_their_folders_names(prepared, original, tmp_path):
    twins = [shutil.copytree(prepared, tmp_path / side / "twin") for side in "ab"]
    with served(original, *twins) as server:
        names = [original.name, *map(str, twins)]
        assert [(card.id, card.taut["loaded"]) for card in server.openai.models.list()] == [(n, True) for n in names]
        assert text(server, names[0]) == taut.load(original).generate("Once", max_tokens=16) != text(server, names[1])
        assert server.greeting.endswith(f"The chat page is at {server.url}/\n") and server.send("/")[0] == 200


def test_a_gguf_file_and_an_adapter_come_back_after_unloading(original, tmp_path, own_cache):
    file = gguf_files.exported(original, tmp_path / "file.gguf")
    adapters.tune(original, tmp_path / "tuned")
    with pooled(file, tmp_path / "tuned", keep_alive=0) as server:
        wait_until(lambda: not loaded(server))
        gc.collect()
        for card, model in zip(server.openai.models.list(), (file, tmp_path / "tuned"), strict=True):
            assert text(server, card.id) == taut.load(model).generate("Once", max_tokens=16)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--name", "x"], "--name belongs to one model"),
        (["--keep-alive", "soon"], "--keep-alive is 'soon'"),
        (["a", "--memory", "1kB"], "Raise its --memory"),
        (["a", "a"], "named twice"),
    ],
)
def test_a_bad_start(store, options, cause):
    status, _, message = command("serve", "--port", 0, *options)
    assert status == 1 and cause in message and message.count("\n") == 1


def test_durations():
    given = ["90", "1h30m", "1.5s", "250ms", "0", 7, "-1", "-5m", -1, 1e30]
    assert [read_duration("it", value) for value in given] == [90, 5400, 1.5, 0.25, 0, 7, *[math.inf] * 4]


def test_models_get_equal_time_and_never_run_at_once(monkeypatch):
    now, steps, shared, both = [0], [], turns.Turns(), threading.Barrier(2)
    monkeypatch.setattr(turns, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def run(cost):
        with shared.taken(cost):
            pass
        both.wait()
        for _ in range(60 // cost):
            with shared.taken(cost):
                now[0] += cost
                steps.append(cost)
        shared.leave(cost)

    with ThreadPoolExecutor(2) as threads:
        [*threads.map(run, [1, 10])]
    assert all(abs(steps[:end].count(1) - 10 * steps[:end].count(10)) <= 10 for end in range(len(steps)))
