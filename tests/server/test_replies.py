"""What a client receives when the model writes a given text."""

import json

import dialects
import openai
import pytest
import tiny
from scripted import DAYS, HI, SCHEMA, STRICT, TOOLS, script, scripted_server
from serving import running

import taut
from taut.lm.text.tokenizer import Tokenizer


def call(name="tide", days=2):
    return f"<tool_call>\n<function={name}>\n<parameter=days>\n{days}\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture(
    scope="module", params=[[], ["<think>", "</think>", "<tool_call>", "</parameter>"]], ids=["text", "special"]
)
def server(request, tmp_path_factory):
    opened = "{% if opened %}<think>\n{% endif %}{{ documents[0].text if documents }}{{ messages[0].mood }}"
    text = dialects.template("parameters", dialects.THINKING + opened)
    with scripted_server(tmp_path_factory.mktemp("scripted"), text, request.param) as server:
        yield server


OPENED = {"extra_body": {"chat_template_kwargs": {"opened": True}}}
TIDE = [("tide", {"days": 2})]


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("\n<think>\nSix.\n</think>\n\nNoon. ", {}, ("Six.", "Noon. ", [], "stop")),
        ("Six.</think>Noon.", OPENED, ("Six.", "Noon.", [], "stop")),
        ("Six and", OPENED | {"max_tokens": 3}, ("Six", "", [], "length")),
        (" <thin ice> ", {}, ("", " <thin ice> ", [], "stop")),
        ("Noon.", {"reasoning_effort": "none"}, ("", "Noon.", [], "stop")),
        ("a<s>b<end>c", {"stop": "<end>"}, ("", "ab", [], "stop")),
        ("a<s>b", {"stop": "<s>c"}, ("", "ab", [], "stop")),
        (f"<think>\n\n</think>\n\n{call()}", {"tools": TOOLS}, ("", "", TIDE, "tool_calls")),
        (
            f"So: {call()}\n{call('ebb', 1)} ok",
            {"tools": TOOLS},
            ("", "So:  ok", [*TIDE, ("ebb", {"days": 1})], "tool_calls"),
        ),
        (f"{call()}\n{call('ebb')}", {"tools": TOOLS, "parallel_tool_calls": False}, ("", "", TIDE, "tool_calls")),
        (f"{call()} and", {"tools": TOOLS, "stop": "and"}, ("", "", TIDE, "tool_calls")),
        # The grammars leave room for the model's own markers.
        (f"<think>Hm.</think>\n{call()}", {"tools": TOOLS, "tool_choice": "required"}, ("Hm.", "", TIDE, "tool_calls")),
        (f"Hm.</think>{call()}", OPENED | {"tools": STRICT}, ("Hm.", "", TIDE, "tool_calls")),
        ("\n<think>Hm.</think>\n\n  x = 1", {"tools": STRICT, "max_tokens": 99}, ("Hm.", "  x = 1", [], "stop")),
        ("No need.", {"tools": STRICT}, ("", "No need.", [], "stop")),
        (call(), {"tools": TOOLS, "response_format": SCHEMA}, ("", "", TIDE, "tool_calls")),
        ('{"days": 1}', {"tools": TOOLS, "response_format": SCHEMA}, ("", '{"days": 1}', [], "stop")),
        ('Hm.</think>\n{"days": 1}', OPENED | {"response_format": SCHEMA}, ("Hm.", '{"days": 1}', [], "stop")),
    ],
)
def test_a_reply_is_sorted_into_its_parts(server, reply, options, expected):
    assert server.answer(reply, **options) == expected


def test_a_call_inside_reasoning_counts_only_if_the_reasoning_is_never_closed(server):
    for options in (OPENED | {"tools": TOOLS}, OPENED | {"tools": STRICT, "parallel_tool_calls": False}):
        assert server.answer(f"Try {call()}</think>No.", **options)[1:] == ("No.", [], "stop")
        assert server.answer(f"Try {call()}", **options)[1:] == ("", TIDE, "tool_calls")
        assert server.answer("Use <tool_call> tags?</think>No.", **options)[1:] == ("No.", [], "stop")
    assert server.answer(call(days=7), tools=STRICT, **OPENED)[2] == []


def strict(**properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return [{"type": "function", "function": {"name": "tide", "strict": True, "parameters": parameters}}]


def test_a_strict_call_in_another_form_counts_if_it_follows_the_schema(server):
    tools = strict(port={"type": "string"}, days={"enum": [1, 2]})
    for days, is_valid in [(2, True), (7, False)]:
        reply = json.dumps([{"arguments": {"days": days, "port": "é"}, "name": "tide"}])
        expected = ("", [("tide", {"days": 2, "port": "é"})]) if is_valid else (reply, [])
        assert server.answer(reply, tools=tools)[1:3] == expected


def test_a_strict_value_between_tags_gets_a_type_that_its_schema_allows(server):
    tools = strict(days={"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]})
    assert [server.answer(call(days=days), tools=tools)[2][0][1]["days"] for days in (3, 7)] == ["3", 7]


def test_a_strict_value_between_tags_may_have_a_long_limit(server):
    found = server.answer(call(days="a<b\n" * 40), tools=strict(days={"type": "string", "maxLength": 5000}))
    assert found[2] == [("tide", {"days": "a<b\n" * 40})]


def test_only_a_strict_call_is_held_to_its_schema(server):
    assert server.answer(call(days=7), tools=TOOLS)[2] == [("tide", {"days": 7})]
    assert server.answer(call(days=7), tools=STRICT)[2] in ([("tide", {"days": days})] for days in (1, 2))


def test_limited_json_is_not_spent_on_reasoning_unless_that_is_asked_for(server):
    reply, options = '<think>Hm.</think>{"days": 1}', {"response_format": SCHEMA, "max_tokens": 40}
    assert server.answer(reply, **options)[0] == ""
    assert server.answer(reply, reasoning_effort="low", **options)[:2] == ("Hm.", '{"days": 1}')


def test_text_that_spells_a_special_token_is_kept(server):
    spelt = [token for letter in "a<end>b" for token in server.tokenizer.encode(letter, add_special_tokens=False)]
    assert server.answer(spelt)[1] == "a<end>b"


def test_allowed_and_custom_tools(server):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "ebb"}}]}
    assert (
        server.answer(call(), tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})[2][0][0]
        == "ebb"
    )
    server.answer(call("shell", "ls -l").replace("days", "input"))
    tools = [{"type": "custom", "custom": {"name": "shell"}}]
    message = server.chat(tools=tools, max_tokens=None).choices[0].message
    assert [(made.type, made.custom.name, made.custom.input) for made in message.tool_calls] == [
        ("custom", "shell", "ls -l")
    ]
    lengths = [server.chat(messages, tools=tools).usage.prompt_tokens for messages in (HI, [*HI, message])]
    turn = "[assistant]" + call("shell", "ls -l").replace("days", "input") + "<end>\n"
    assert lengths[1] - lengths[0] == len(server.tokenizer.encode(turn, add_special_tokens=False))


def test_the_template_gets_all_that_a_request_gives(server):
    def length(messages=HI, **body):
        return server.chat(messages, max_tokens=0, extra_body=body).usage.prompt_tokens

    plain, documents = length(), [{"text": "<end>"}]
    assert length(documents=documents) == length(chat_template_kwargs={"documents": documents}) == plain + 5
    assert length([HI[0] | {"mood": "calm"}]) == plain + 4
    assert length(add_generation_prompt=False) == plain - len("[assistant]")
    for begun in ({"content": "It is"}, {"refusal": "It is"}, {"content": [{"type": "refusal", "refusal": "It is"}]}):
        assert length([*HI, {"role": "assistant"} | begun], continue_final_message=True) == plain + 5
    with pytest.raises(openai.BadRequestError, match="chat_template_kwargs has tools"):
        length(chat_template_kwargs={"tools": []})


def test_fields_without_effect_are_named_in_a_header(server):
    def named(**body):
        ask = server.openai.chat.completions.with_raw_response.create
        return ask(model="tiny", messages=HI, max_tokens=0, extra_body=body).headers.get("Taut-Ignored")

    assert named(temperature=1, reasoning_effort="none") is None
    given = {"typical_p": 1, "a\r\nb": 1, "chat_template_kwargs": {"opened": False, "shut": 1}}
    assert named(**given) == "typical_p, a%0D%0Ab, chat_template_kwargs.shut"


def test_a_schema_may_be_left_out_of_json_schema(server):
    found = server.answer('{"a": 1}', response_format={"type": "json_schema", "json_schema": {"name": "any"}})
    assert found[1] == '{"a": 1}'


def test_tools_are_refused_if_their_calls_cannot_be_read(tmp_path):
    text = dialects.template(calls=("", "I will use {{ call.function.name }}.", "", []))
    with scripted_server(tmp_path, text, []) as server, pytest.raises(openai.BadRequestError, match="cannot read"):
        server.chat(tools=TOOLS)


def test_a_message_that_the_template_drops_is_named(tmp_path):
    text = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    with scripted_server(tmp_path, text, []) as server:
        ask = server.openai.chat.completions.with_raw_response.create
        found = ask(model="tiny", messages=[{"role": "system", "content": "Be brief."}, *HI], max_tokens=0)
        assert found.headers["Taut-Ignored"] == "messages[0].content"


def test_python_keeps_reasoning_markers_and_stops_at_special_tokens(original, copy):
    dialects.save(folder := copy(original), tiny.TEMPLATE, ["[THINK]", "[/THINK]"])
    model = taut.load(folder)
    tokens = Tokenizer(folder, tiny.VOCABULARY).encode("[THINK]a[/THINK]b<s>c<end>d", add_special_tokens=False)
    script(model._engine, tokens)
    assert (model.chat(HI), model.chat(HI, stop="<end>")) == ("[THINK]a[/THINK]bcd", "[THINK]a[/THINK]bc")


@pytest.mark.parametrize("opening", ["", "[THINK]"], ids=["asked for", "opened by the template"])
def test_python_returns_only_the_json_after_reasoning(original, copy, opening):
    prompt = "{% if enable_thinking %}" + opening + "{% endif %}"
    dialects.save(folder := copy(original), dialects.template(prompt=prompt), ["[THINK]", "[/THINK]"])
    model, options = taut.load(folder), {"reasoning_effort": "low"}
    written = '[THINK]hm[/THINK]\n{"days": 2}'.removeprefix(opening)
    tokens = Tokenizer(folder, tiny.VOCABULARY).encode(written, add_special_tokens=False)
    script(model._engine, tokens)
    assert model.chat(HI, **options) == written
    assert model.chat(HI, json_schema=DAYS, **options) == '{"days": 2}'


def test_limited_json_switches_off_reasoning_that_the_template_opens_by_default(original, copy):
    prompt = "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
    dialects.save(folder := copy(original), dialects.template(prompt=prompt), ["<think>", "</think>"])
    schema, model = {"enum": ["a"]}, taut.load(folder)
    assert model.chat(HI, json_schema=schema, max_tokens=20) == '"a"'
    with running(folder) as server:
        limited = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
        assert server.chat(**limited).choices[0].message.content == '"a"'
        assert server.chat(**limited, reasoning_effort="low").choices[0].message.reasoning_content


def test_a_schema_beside_json_object_is_applied(server):
    as_for_llama_cpp = {"type": "json_object", "schema": DAYS}
    assert server.answer('{"days": 7}', response_format=as_for_llama_cpp, max_tokens=40)[1][-2:] in ("1}", "2}")


def test_the_models_sampling_settings_fill_in_for_a_request(original, copy):
    settings = {"temperature": 1.7, "top_k": 5, "repetition_penalty": 1.2}
    tiny.edit_json((folder := copy(original)) / "generation_config.json", do_sample=True, **settings)
    with running(folder) as server:
        for given in ({"temperature": None}, {"temperature": 0.5}):
            expected = taut.load(original).chat(
                HI, seed=3, max_tokens=12, **settings | {k: v for k, v in given.items() if v}
            )
            assert server.chat(seed=3, **given).choices[0].message.content == expected
