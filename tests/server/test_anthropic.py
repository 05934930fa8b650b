"""Anthropic's Messages API, through its own client."""

import anthropic
import pytest
from scripted import DAYS, HI, agent_server, failing_step, tagged_call

from taut.lm.server import relay

TOOLS = [{"name": name, "input_schema": DAYS} for name in ("tide", "ebb")]
THINKS = {"thinking": {"type": "adaptive"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("anthropic"), api_key="key") as server:
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        server.anthropic = anthropic.Anthropic(
            base_url=server.url, api_key="key", max_retries=0, http_client=direct, _strict_response_validation=True
        )
        yield server


def ask(server, reply, messages=HI, **options):
    """Return the message, which streaming must not change."""
    server.will_say(reply)
    options = {"model": "claude", "max_tokens": 200, "messages": messages, "extra_body": {"temperature": 0}} | options
    whole = server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole) and streamed.usage.output_tokens == whole.usage.output_tokens
    for usage in (whole.usage, streamed.usage):
        assert usage.input_tokens + usage.cache_read_input_tokens == len(server.prompts[-1])
    return streamed


def summary(message):
    blocks = [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("Noon.", {}, ([("text", "Noon.")], "end_turn", None)),
        ("Noon.", {"max_tokens": 2}, ([("text", "No")], "max_tokens", None)),
        ("Noon.", {"stop_sequences": ["x", "on.", "on"]}, ([("text", "No")], "stop_sequence", "on")),
        ("<think>Hm.</think>Six.", THINKS, ([("thinking", "Hm."), ("text", "Six.")], "end_turn", None)),
        (
            "So" + tagged_call() + tagged_call("ebb"),
            {"tools": TOOLS},
            ([("text", "So"), ("tide", {"days": 2}), ("ebb", {"days": 2})], "tool_use", None),
        ),
        (
            tagged_call() + tagged_call("ebb"),
            {"tools": TOOLS, "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            ([("tide", {"days": 2})], "tool_use", None),
        ),
    ],
)
def test_a_reply_becomes_blocks(server, reply, options, expected):
    assert summary(ask(server, reply, **options)) == expected


def test_a_named_tool_and_a_schema_are_enforced(server):
    assert ask(server, "No.", tools=TOOLS, tool_choice={"type": "tool", "name": "ebb"}).content[0].name == "ebb"
    wanted = {"format": {"type": "json_schema", "schema": {"const": "a"}}}
    assert ask(server, "No.", output_config=wanted).content[0].text == '"a"'


def test_a_tool_loop_reaches_the_template(server):
    first = ask(server, "<think>Hm.</think>" + tagged_call(), tools=TOOLS, **THINKS)
    assert first.content[0].signature
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": [{"type": "text", "text": "<end>"}]}
    results = [result | {"is_error": True}, {"type": "text", "text": "Go on."}]
    messages = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    options = {"tools": TOOLS, "system": [{"type": "text", "text": text} for text in "AB"], **THINKS}
    ask(server, "Six.", messages, **options)
    assert server.prompt() == (
        f"[tool]tide\n[tool]ebb\n[system]A\n\nB<end>\n[user]Hi<end>\n[assistant]<think>Hm.</think>{tagged_call()}<end>\n"
        "[tool]Error: <end><end>\n[user]Go on.<end>\n[assistant]"
    )
    assert server.prompts[-1].count(server.tokenizer.added_tokens["<end>"]) == 5
    counted = server.anthropic.messages.count_tokens(model="claude", messages=messages, **options)
    assert counted.input_tokens == len(server.prompts[-1])


def test_a_tool_that_a_search_found_is_named_to_the_model(server):
    call = {"type": "tool_use", "id": "a", "name": "tide", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "ebb"}]}
    messages = [*HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    ask(server, "", messages, tools=[TOOLS[0], TOOLS[1] | {"defer_loading": True}])
    assert "[tool]ebb\n" in server.prompt() and "[tool]The tool ebb is available.<end>" in server.prompt()


def test_the_clients_tool_runner_falls_back_to_whole_conversations(server):
    @anthropic.beta_tool
    def tide(days: int) -> str:
        """Return the tide."""
        server.will_say("Done.")
        return f"{days} m"

    server.will_say(tagged_call())
    runner = server.anthropic.beta.messages.tool_runner(model="m", max_tokens=99, messages=HI, tools=[tide])
    assert runner.until_done().content[0].text == "Done."
    assert f"[user]Hi<end>\n[assistant]{tagged_call()}<end>\n[tool]2 m<end>" in server.prompt()


def test_thinking_is_off_unless_asked_for_and_a_last_assistant_turn_is_continued(server):
    ask(server, "a")
    assert server.prompt().endswith("[assistant]<think>\n\n</think>\n\n")
    assert ask(server, " six", [*HI, {"role": "assistant", "content": "It is"}]).content[0].text == " six"
    assert server.prompt().endswith("[assistant]It is")


def test_a_coding_agents_request(server):
    """It has the shape of Claude Code's."""
    cached = {"cache_control": {"type": "ephemeral"}}
    server.will_say("Ok")
    response = server.anthropic.beta.messages.with_raw_response.create(
        model="claude-sonnet",
        max_tokens=8000,
        betas=["interleaved-thinking-2025-05-14"],
        system=[{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, {"type": "text", "text": "S"} | cached],
        messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "system", "content": "Note"}],
        tools=[{"type": "web_search_20250305", "name": "web_search"}, TOOLS[0]],
        thinking={"type": "enabled", "budget_tokens": 4000},
        metadata={"user_id": "u"},
    )
    assert server.prompt() == "[tool]tide\n[system]S<end>\n[user]Hi\n\nNote<end>\n[assistant]"
    ignored = "metadata, system[1].cache_control, thinking.budget_tokens, system[0], tools[0]"
    assert response.headers["Taut-Ignored"] == ignored


IMAGE = {"type": "image", "source": {"type": "url", "url": "x"}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}


def said(*blocks):
    return {"messages": [{"role": "user", "content": [*blocks]}]}


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"stop_sequences": ["a", ""]}, 'stop_sequences[1] is ""'),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"tools": [{"type": "bash_20250124"}, {"name": "a b"}]}, 'tools[1].name is "a b"'),
        ({"tool_choice": {"type": "tool"}, "tools": TOOLS}, "tool_choice.name is null"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "bird"}}}}, "output_config.format: "),
        (said(IMAGE), "messages[0].content[0] holds an image"),
        (said(RESULT | {"content": [IMAGE]}), "messages[0].content[0].content[0] holds an image"),
        (said(RESULT), "messages[0].content[0] answers the call 'a'"),
        (said({"type": "search_result"}), "messages[0].content[0] has the type 'search_result'"),
        (said({"type": "text", "text": "a" * 2000}), "prompt is too long"),
    ],
)
def test_an_error_names_the_field_as_it_was_spelt(server, body, start):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        server.anthropic.messages.create(model="claude", max_tokens=5, messages=HI, extra_body=body)
    error = refusal.value.body["error"]
    assert refusal.value.body["type"] == "error" and error["type"] == "invalid_request_error"
    assert error["message"].startswith(start) and "response_format" not in error["message"]


def test_a_prompt_that_is_too_long_can_be_counted(server):
    assert (
        server.anthropic.messages.count_tokens(model="m", **said({"type": "text", "text": "a" * 2000})).input_tokens
        > 2000
    )


def test_the_key_and_the_list_of_models(server):
    assert [model.display_name for model in server.anthropic.models.list()] == ["tiny"]
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        server.anthropic.with_options(api_key="other").messages.count_tokens(model="m", messages=HI)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_a_silent_stream_is_pinged(server, monkeypatch):
    monkeypatch.setattr(relay, "_PING_SECONDS", 0.01)
    server.will_say("Ok")
    server.gate.is_shut, create = True, server.anthropic.messages.with_streaming_response.create
    with create(model="m", max_tokens=5, messages=HI, stream=True) as response:
        lines = response.iter_lines()
        assert "event: ping" in lines
        server.gate.is_shut = False
        assert "event: message_stop" in lines


def test_a_stream_that_fails_ends_with_an_error(server, monkeypatch):
    failing_step(server, monkeypatch)
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        [*server.anthropic.messages.create(model="m", max_tokens=5, messages=HI, stream=True)]
