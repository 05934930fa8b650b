"""OpenAI's Responses API, through its own client."""

import json

import openai
import pydantic
import pytest
from scripted import DAYS, HI, agent_server, failing_step, tagged_call

from taut.lm.server.apis import response_store

TOOLS = [{"type": "function", "name": name, "parameters": DAYS} for name in ("tide", "ebb")]
CALL = ("function_call", "tide", '{"days": 2}')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("responses")) as server:
        server.openai._strict_response_validation = True
        server.responses = server.openai.responses
        yield server


def summary(response):
    return [
        (item.type, item.name, getattr(item, "arguments", None) or item.input)
        if item.type.endswith("_call")
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def ask(server, reply, given="Hi", **options):
    """Return the response. Its stream must add up to the same."""
    server.will_say(reply)
    options = {"model": "tiny", "input": given, "temperature": 0} | options
    whole = server.responses.create(**options)
    events = [*server.responses.create(stream=True, **options)]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    streamed = events[-1].response
    assert summary(streamed) == summary(whole) and whole.usage.input_tokens == len(server.prompts[-1])
    assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
    for index, (item, expected) in enumerate(zip(streamed.output, summary(whole), strict=True)):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert own[0].type == "response.output_item.added" and {event.item_id for event in own[1:-1]} == {item.id}
        assert "".join(getattr(event, "delta", "") for event in own) == expected[-1]
    return whole


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("", {}, [("message", "")]),
        ("<think>Hm.</think>Six.", {}, [("reasoning", "Hm."), ("message", "Six.")]),
        ("So" + tagged_call() * 2, {"tools": TOOLS}, [("message", "So"), CALL, CALL]),
        (tagged_call() * 2, {"tools": TOOLS, "parallel_tool_calls": False}, [CALL]),
        (
            tagged_call("sh", input="ls"),
            {"tools": [{"type": "custom", "name": "sh"}]},
            [("custom_tool_call", "sh", "ls")],
        ),
        ("No", {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"const": 1}}}}, [("message", "1")]),
    ],
)
def test_a_reply_becomes_items(server, reply, options, expected):
    assert summary(ask(server, reply, **options)) == expected


def test_a_reply_that_is_cut_short_is_incomplete(server):
    found = ask(server, "<think>Hm.</think>Noon.", max_output_tokens=7)
    assert (found.status, found.incomplete_details.reason, found.output_text) == (
        "incomplete",
        "max_output_tokens",
        "No",
    )
    assert (found.usage.output_tokens, found.usage.output_tokens_details.reasoning_tokens) == (7, 4)


def test_tool_choices_and_namespaces(server):
    named = {"type": "function", "name": "ebb"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        assert ask(server, tagged_call(), tools=TOOLS, tool_choice=choice).output[0].name == "ebb"
    tools = [{"type": "namespace", "name": "sea", "description": "", "tools": TOOLS}]
    (call,) = ask(server, tagged_call("sea.tide"), tools=tools).output
    assert (call.namespace, call.name) == ("sea", "tide")
    ask(server, "", [*HI, call], tools=tools)
    assert tagged_call("sea.tide") in server.prompt()


def test_the_clients_helpers_parse_a_stream(server):
    class Days(pydantic.BaseModel):
        days: int

    server.will_say('{"days": 3}')
    with server.responses.stream(model="tiny", input="Hi", text_format=Days) as stream:
        assert stream.get_final_response().output_parsed == Days(days=3)


def test_every_way_to_continue_gives_the_same_prompt(server):
    first = ask(server, "<think>Hm.</think>So" + tagged_call(), tools=TOOLS, instructions="Forgotten")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "high"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for options in (
        {"input": [*HI, *first.output, result]},
        {"input": [*HI, *references, result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        options |= {"model": "tiny", "tools": TOOLS[:1], "instructions": "Be brief"}
        server.responses.create(max_output_tokens=1, **options)
        assert server.prompt() == (
            "[tool]tide\n[system]Be brief<end>\n[user]Hi<end>\n"
            f"[assistant]<think>Hm.</think>So{tagged_call()}<end>\n[tool]high<end>\n[assistant]"
        )
        assert server.responses.input_tokens.count(**options).input_tokens == len(server.prompts[-1])


def test_responses_are_kept_until_deleted_or_crowded_out(server, monkeypatch):
    server.will_say("A")
    create = server.responses.create
    first, unkept = create(model="tiny", input="1", metadata={"a": "b"}), create(model="tiny", input="1", store=False)
    assert server.responses.retrieve(first.id) == first and first.metadata == {"a": "b"}
    second = create(model="tiny", input="2", previous_response_id=first.id)
    server.responses.delete(first.id)
    monkeypatch.setattr(response_store, "MOST_STORED_BYTES", len(second.to_json(indent=None)) + 900)
    third = create(model="tiny", input="3", previous_response_id=second.id)
    assert (
        server.prompt() == "[user]1<end>\n[assistant]A<end>\n[user]2<end>\n[assistant]A<end>\n[user]3<end>\n[assistant]"
    )
    assert server.responses.retrieve(third.id) == third
    for gone in (first, unkept, second):
        with pytest.raises(openai.NotFoundError) as refusal:
            create(model="tiny", input="4", previous_response_id=gone.id)
        assert refusal.value.param == "previous_response_id"


def test_fields_without_effect_are_named(server):
    server.will_say("A")
    grammar = {"type": "custom", "name": "sh", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
    response = server.responses.with_raw_response.create(
        model="tiny",
        input=[
            {"role": "developer", "content": "B"},
            {"role": "user", "content": [{"type": "input_text", "text": "C"}]},
        ],
        instructions="A",
        tools=[{"type": "web_search"}, grammar],
        reasoning={"effort": "none", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
    )
    assert response.headers["Taut-Ignored"] == "prompt_cache_key, reasoning.summary, include, tools[0], tools[1].format"
    assert server.prompt() == "[tool]sh\n[system]A\n\nB<end>\n[user]C<end>\n[assistant]<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"input": []}, "input", "empty"),
        ({"input": "a" * 2000}, "input", "no room"),
        ({"input": [*HI, {"type": "computer_call"}]}, "input[1]", "'computer_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]", "an image"),
        ({"input": [{"type": "function_call", "name": "a", "call_id": "c", "arguments": "{"}]}, "input[0]", "JSON"),
        ({"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id", "missing"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens is -1"),
        ({"reasoning": {"effort": "much"}}, "reasoning.effort", 'reasoning.effort is "much"'),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name", "pattern"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "bird"}}}}, "text.format", "in text.format"),
        ({"input": [{"id": "msg_1_0"}] * 2}, "input[1]", "same item"),
        ({"background": True}, "background", "not supported"),
    ],
)
def test_an_error_names_the_field_as_it_was_spelt(server, body, param, cause):
    status, text = server.send("/v1/responses", {"input": "Hi", "stream": True} | body)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param) and cause in error["message"]


def test_a_stream_that_fails_says_so(server, monkeypatch):
    failing_step(server, monkeypatch)
    last = [*server.responses.create(model="tiny", input="Hi", stream=True)][-1]
    assert (last.type, last.response.error.message) == ("response.failed", "It broke.")
