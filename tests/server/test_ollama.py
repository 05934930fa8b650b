"""Ollama's API, through its own client."""

import json
from datetime import UTC, datetime

import ollama
import pytest
from fastapi.testclient import TestClient
from scripted import HI, TOOLS, agent_server, failing_step, tagged_call
from serving import pooled, wait_until

import taut
from taut.lm.server.app import create_app


def client_of(server):
    return ollama.Client(server.url, trust_env=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("ollama")) as server, client_of(server) as server.ollama:
        yield server


def summary(chunks):
    messages = [chunk.message for chunk in chunks]
    calls = [(call.function.name, call.function.arguments) for own in messages for call in own.tool_calls or []]
    thinking, content = "".join(own.thinking or "" for own in messages), "".join(own.content for own in messages)
    return thinking, content, calls, chunks[-1].done_reason


def chat(server, reply, messages=HI, **options):
    server.will_say(reply)
    options["options"] = {"temperature": 0} | options.get("options", {})
    whole = server.ollama.chat("tiny:latest", messages, **options)
    chunks = [*server.ollama.chat("tiny", messages, stream=True, **options)]
    assert summary(chunks) == summary([whole]) and [chunk.done for chunk in chunks].index(True) == len(chunks) - 1
    assert chunks[-1].prompt_eval_count == len(server.prompts[-1]) and chunks[-1].eval_count == whole.eval_count
    assert whole.total_duration > whole.eval_duration > 0
    return whole


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("<think>Hm.</think>Six.", {"think": True}, ("Hm.", "Six.", [], "stop")),
        ("Noon.", {"options": {"num_predict": 2.0}}, ("", "No", [], "length")),
        ("Noon.", {"options": {"num_predict": -1, "seed": -1, "stop": ["n"]}}, ("", "Noo", [], "stop")),
        ("Noon.", {"options": {"num_predict": 0}}, ("", "Noon.", [], "stop")),
        ("No.", {"format": {"const": 1}}, ("", "1", [], "stop")),
        ("{} and", {"format": "json"}, ("", "{}", [], "stop")),
        ("So" + tagged_call() * 2, {"tools": TOOLS}, ("", "So", [("tide", {"days": 2})] * 2, "stop")),
    ],
)
def test_a_chat(server, reply, options, expected):
    assert summary([chat(server, reply, **options)]) == expected


def test_a_tool_loop_reaches_the_template(server):
    def tide(days: int) -> str:
        """Return the tide."""

    first = chat(server, "<think>Hm.</think>" + tagged_call(), tools=[tide]).message
    chat(server, "", [*HI, first, {"role": "tool", "tool_name": "tide", "content": "high"}], tools=[tide], think=False)
    assert server.prompt() == (
        f"[tool]tide\n[user]Hi<end>\n[assistant]<think>Hm.</think>{tagged_call()}<end>\n[tool]high<end>\n"
        "[assistant]<think>\n\n</think>\n\n"
    )


def test_reasoning_that_is_a_message_of_its_own_joins_its_reply(server):
    messages = [*HI, {"role": "thinking", "content": "Hm."}, {"role": "assistant", "content": "Six."}, *HI]
    chat(server, "", messages)
    assert server.prompt() == "[user]Hi<end>\n[assistant]<think>Hm.</think>Six.<end>\n[user]Hi<end>\n[assistant]"
    with pytest.raises(ollama.ResponseError, match=r"messages\[4\].role is"):
        chat(server, "", [*messages, {"role": "judge", "content": "No."}])


def test_generate_uses_the_template_unless_it_is_raw(server):
    server.will_say("<think>Hm.</think>" + "a" * 20)
    found = server.ollama.generate("tiny", "Hi", system="S", logprobs=True, top_logprobs=2)
    assert (found.thinking, found.response, len(found.logprobs[0].top_logprobs)) == ("Hm.", "a" * 20, 2)
    assert server.prompt() == "[system]S<end>\n[user]Hi<end>\n[assistant]"
    for options in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        assert server.ollama.generate("tiny", "Hi", **options).response == "Hm." + "a" * 20 and server.prompt() == "Hi"


def test_a_reply_streams_by_default_and_names_what_it_ignores(server):
    server.will_say("ab")
    body = {"prompt": "a", "raw": True, "system": "S", "width": 1, "options": {"num_ctx": 9, "mirostat": None}}
    response = server.ollama._client.post("/api/generate", json=body)
    assert [json.loads(line)["response"] for line in response.text.splitlines()] == ["a", "b", ""]
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.headers["Taut-Ignored"] == "width, options.num_ctx, system"


@pytest.mark.parametrize(
    ("path", "body", "status", "start"),
    [
        ("chat", {"options": {"repeat_penalty": -1}}, 400, "options.repeat_penalty is -1"),
        ("chat", {"options": {"num_predict": [1]}}, 400, "options.num_predict is [1]"),
        ("chat", {"think": "much"}, 400, 'think is "much"'),
        ("chat", {"format": "yaml"}, 400, 'format is "yaml"'),
        ("chat", {"keep_alive": "soon"}, 400, "keep_alive is 'soon'"),
        ("chat", {"messages": [HI[0] | {"images": ["AA=="]}]}, 400, "messages[0].images holds an image"),
        ("generate", {"prompt": "a" * 2000}, 400, "prompt: The prompt has"),
        ("generate", {"suffix": "b"}, 400, "suffix needs a model with tokens for filling in the middle, and tiny"),
        ("generate", {"template": "{{ .System }}"}, 400, "template is a Go template"),
        ("generate", {"context": [1]}, 400, "context is not supported"),
        ("pull", {}, 501, "This server is taut, which has no /api/pull. Run `taut pull"),
        ("embed", {}, 501, "This server is taut, which has no /api/embed."),
        ("other", {}, 404, "There is no POST /api/other. The routes are POST /api/chat"),
    ],
)
def test_an_error_names_the_field_as_it_was_spelt(server, path, body, status, start):
    found, text = server.send(f"/api/{path}", {"messages": HI, "prompt": "a"} | body)
    assert found == status and json.loads(text)["error"].startswith(start)


def test_an_error_keeps_its_shape_under_a_prefix(server):
    response = TestClient(create_app(server.pool), root_path="/llm").post("/llm/api/pull")
    assert response.status_code == 501 and "taut pull" in response.json()["error"]


def test_a_stream_that_fails_ends_with_an_error(server, monkeypatch):
    failing_step(server, monkeypatch)
    with pytest.raises(ollama.ResponseError, match="It broke"):
        [*server.ollama.chat("tiny", HI, stream=True)]


def test_show(server):
    shown = server.ollama.show("tiny")
    assert shown.capabilities == ["completion", "tools", "thinking"] and "[tool]" in shown.template
    assert (shown.modelinfo["llama.context_length"], shown.details.family) == (1024, "llama")
    assert shown.parameters == "num_ctx 1024" and ".Suffix" not in shown.template
    assert server.ollama._client.head("/").status_code == 200 and json.loads(server.send("/api/version")[1])["version"]


def test_models_are_listed_loaded_and_unloaded(prepared, original):
    with pooled(prepared, original) as server, client_of(server) as client:
        listed = client.list().models
        assert [own.model for own in listed] == ["tiny:latest", f"{original.name}:latest"]
        assert [own.details.format for own in listed] == ["taut", "safetensors"] and listed[0].digest != listed[
            1
        ].digest
        for own in listed:
            assert client.generate(own.model, keep_alive=0).done_reason == "unload"
        wait_until(lambda: not client.ps().models)
        assert client.show("tiny").capabilities == ["completion", "tools"] and not client.ps().models
        assert client.chat("tiny", keep_alive="1h").done_reason == "load"
        (running,) = client.ps().models
        assert 3000 < (running.expires_at - datetime.now(UTC)).total_seconds() <= 3600
        found = client.chat("tiny", HI, options={"seed": 5, "num_predict": 30}).message.content
        assert found == taut.load(prepared).chat(HI, max_tokens=30, temperature=0.8, top_k=40, top_p=0.9, seed=5)
        options = {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 5}
        found = client.chat("tiny", HI, options=options | {"num_predict": 30, "repeat_penalty": 1.5}, keep_alive=0)
        assert found.message.content == taut.load(prepared).chat(HI, max_tokens=30, repetition_penalty=1.5, **options)
        wait_until(lambda: not client.ps().models)
        with pytest.raises(ollama.ResponseError, match="no model 'other'") as refusal:
            client.show("other")
        assert refusal.value.status_code == 404
