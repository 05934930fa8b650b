"""The routes, through the real openai client."""

import contextlib
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import tiny
from commands import command, output
from scipy.special import log_softmax
from serving import served, wait_until

import taut

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"extra_body": {"ignore_eos": True}}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]


@pytest.fixture(scope="module")
def server(prepared):
    with served(prepared) as client:
        yield client


@pytest.fixture(scope="module")
def model(prepared):
    return taut.load(prepared)


def test_models_health_and_metrics(server):
    assert [card.id for card in server.openai.models.list()] == ["tiny"] == [server.openai.models.retrieve("tiny").id]
    assert server.send("/health") == (200, '{"status":"ok"}')
    before = server.metric("generated_tokens_total")
    server.complete("a", max_tokens=5, **ENDLESS)
    wait_until(lambda: server.metric("generated_tokens_total") == before + 5)
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("other")


def test_replies_are_those_of_the_library_streamed_or_not(server, model):
    whole, expected = server.chat(max_tokens=40), model.chat(HI, max_tokens=40)
    assert whole.choices[0].message.content == expected
    assert (
        whole.usage.prompt_tokens == len(model.encode(HI)) == whole.usage.total_tokens - whole.usage.completion_tokens
    )
    *chunks, last = server.chat(max_tokens=40, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant" and not last.choices
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [whole.choices[0].finish_reason]
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    for prompt in ("Once", model.encode("Once")):
        assert server.complete(prompt).choices[0].text == model.generate("Once", max_tokens=16)
    assert server.send("/v1/completions", {"prompt": "a", "stream": True})[1].endswith("\n\ndata: [DONE]\n\n")


def test_the_last_chunk_has_timings(server):
    whole = server.chat("Timed", **ENDLESS)
    timings = whole.timings
    assert timings["cache_n"] + timings["prompt_n"] == whole.usage.prompt_tokens and timings["predicted_n"] == 12
    assert timings["predicted_per_second"] == pytest.approx(11_000 / timings["predicted_ms"], rel=0.01)
    assert timings["prompt_per_second"] == pytest.approx(1000 * timings["prompt_n"] / timings["prompt_ms"], rel=0.01)
    for usage in (False, True):
        *others, last = server.chat("Timed", stream=True, stream_options={"include_usage": usage}, **ENDLESS)
        assert last.timings["prompt_n"] == 1 and not any(hasattr(chunk, "timings") for chunk in others)


def test_seeds_and_choices(server, model):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 7, "max_tokens": 20}
    found = server.complete(["a", "b"], n=2, **options)
    texts = [choice.text for choice in found.choices]
    assert [choice.index for choice in found.choices] == [0, 1, 2, 3] and len(set(texts)) == 4
    assert texts[::2] == [model.generate(prompt, **options) for prompt in "ab"] and found.usage.prompt_tokens == 2
    assert len({server.complete("a", temperature=1, seed=-1).choices[0].text for _ in range(2)}) == 1


def test_logprobs_are_the_models(server, model):
    found = server.complete("Hello", max_tokens=0, echo=True, logprobs=3).choices[0]
    tokens = model.encode("Hello")
    expected = log_softmax(model.logits(tokens), axis=1)
    assert (found.text, found.logprobs.tokens, found.logprobs.text_offset) == ("Hello", [*"Hello"], [0, 1, 2, 3, 4])
    assert found.logprobs.token_logprobs == pytest.approx([None, *expected[range(4), tokens[1:]]], abs=1e-5)
    assert max(found.logprobs.top_logprobs[1].values()) == pytest.approx(expected[0].max(), abs=1e-5)
    long = (
        server.complete(tiny.TOKENS, max_tokens=1, echo=True, logprobs=0, **ENDLESS).choices[0].logprobs.token_logprobs
    )
    assert long[1:-1] == pytest.approx(
        log_softmax(model.logits(tiny.TOKENS), axis=1)[range(399), tiny.TOKENS[1:]], abs=1e-5
    )

    listed = server.chat(logprobs=True, top_logprobs=4, **ENDLESS).choices[0].logprobs.content
    first = np.sort(log_softmax(model.logits(model.encode(HI))[-1]))[:-5:-1]
    assert [top.logprob for top in listed[0].top_logprobs] == pytest.approx(first, abs=1e-5) and len(listed) == 12
    chunks = server.chat(logprobs=True, top_logprobs=4, stream=True, **ENDLESS)
    assert [entry for c in chunks if c.choices[0].logprobs for entry in c.choices[0].logprobs.content] == listed


def constant(text):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": {"const": text}}}


def pieces(server, text, **options):
    """Of a reply that is forced, a byte to a token, to be the text in quotes."""
    options = {"response_format": constant(text), "max_tokens": 50, "logprobs": True} | options
    chunks = [chunk.choices[0] for chunk in server.chat(stream=True, **options)]
    whole = server.chat(**options).choices[0]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == whole.message.content
    assert chunks[-1].finish_reason == whole.finish_reason
    return [chunk.delta.content for chunk in chunks if chunk.delta.content], whole


def test_a_character_is_never_split(server):
    found, whole = pieces(server, "a🙂b")
    assert found == ['"', "a", "🙂", "b", '"']
    assert bytes(byte for entry in whole.logprobs.content for byte in entry.bytes) == '"a🙂b"'.encode()
    found, whole = pieces(server, "a🙂b", max_tokens=4)
    assert ("".join(found), whole.finish_reason) == ('"a\N{REPLACEMENT CHARACTER}', "length")


@pytest.mark.parametrize(
    ("stop", "most", "text", "reason"),
    [
        ("cde", 50, '"ab', "stop"),
        (["zz", "f", "bcd"], 50, '"a', "stop"),
        ("cdx", 50, '"abcdef"', "stop"),
        ("cde", 5, '"abcd', "length"),
        (None, 3, '"ab', "length"),
    ],
)
def test_stop_strings(server, stop, most, text, reason):
    found, whole = pieces(server, "abcdef", stop=stop, max_tokens=most)
    assert ("".join(found), whole.finish_reason) == (text, reason)
    assert "".join(entry.token for entry in whole.logprobs.content) == text


def test_bias_and_penalties(server, model):
    (a,), (b,) = model.encode("a"), model.encode("b")
    options = {"logit_bias": {a: 100, b: 80}, "max_tokens": 30}
    assert server.complete("x", **options).choices[0].text == "a" * 30
    assert {*server.complete("x", frequency_penalty=2, **options).choices[0].text} == {"a", "b"}


def test_other_legal_shapes(server):
    expected = server.chat("H\ni").choices[0].message.content
    parts = [{"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}]
    extras = {
        "stop": None,
        "user": "u",
        "extra_body": {"unheard_of": 1, "n": None},
        "response_format": {"type": "text"},
    }
    assert (
        server.chat(parts, max_tokens=None, max_completion_tokens=12, tools=[], **extras).choices[0].message.content
        == expected
    )
    system, developer = (
        server.chat([{"role": role, "content": "x"}, *HI]).choices[0] for role in ("system", "developer")
    )
    assert system == developer


class Answer(pydantic.BaseModel):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    place: Place
    count: int = pydantic.Field(ge=0, le=99)
    note: str = pydantic.Field(max_length=6)


def test_output_follows_a_schema(server):
    for seed in range(5):
        found = server.openai.chat.completions.parse(model="tiny", messages=HI, response_format=Answer, seed=seed)
        assert isinstance(found.choices[0].message.parsed, Answer) and found.choices[0].finish_reason == "stop"
    assert server.chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_python_the_command_line_and_the_server_give_the_same_replies(server, model, prepared, tmp_path):
    schema = {"type": "array", "items": CITY, "minItems": 4, "maxItems": 5}
    prompts, options = ["Hi", "Where to?"], {"temperature": 1.0, "seed": 4, "max_tokens": 150}
    response_format = {"type": "json_schema", "json_schema": {"name": "cities", "schema": schema}}
    expected = [server.chat(p, response_format=response_format, **options).choices[0].message.content for p in prompts]
    assert all(len(json.loads(text)) >= 4 for text in expected)
    assert model.batch([[{"role": "user", "content": p}] for p in prompts], json_schema=schema, **options) == expected

    (tmp_path / "schema").write_text(json.dumps(schema))
    flags = ["--temperature", 1, "--seed", 4, "--max-tokens", 150, "--json-schema"]
    lines = output(
        "run", prepared, "--prompts", "-", "--lookup", *flags, tmp_path / "schema", given="Hi\r\n\nWhere to?"
    )
    assert [*map(json.loads, lines.splitlines())] == [
        {"prompt": prompt, "reply": reply, "finish_reason": "stop"}
        for prompt, reply in zip(prompts, expected, strict=True)
    ]
    assert output("chat", prepared, "--draft", prepared, *flags, json.dumps(schema), given="Hi\n") == expected[0] + "\n"


def test_a_schema_that_would_overflow_the_stack_is_refused(server):
    def chain(length):
        links = {f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(length)}
        schema = {"$defs": links | {f"d{length}": {"type": "integer"}}, "$ref": "#/$defs/d0"}
        return server.chat(response_format={"type": "json_schema", "json_schema": {"name": "chain", "schema": schema}})

    with pytest.raises(openai.BadRequestError, match="too deep"):
        chain(5000)
    assert chain(50).choices[0].message.content.startswith("{")


def test_a_local_page_passes_its_preflight_and_another_does_not(server):
    for origin, status in [("http://localhost:3000", 200), ("http://localhost.example", 400)]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request(
                "OPTIONS", "/v1/completions", headers={"Origin": origin, "Access-Control-Request-Method": "POST"}
            )
            assert connection.getresponse().status == status


def test_tool_calls_go_there_and_back(server):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = server.chat(tools=TOOLS, tool_choice=named, max_tokens=99).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Zürich")
    with server.openai.chat.completions.stream(
        model="tiny", messages=HI, tools=TOOLS, tool_choice=named, temperature=0
    ) as stream:
        assert (
            stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        )
    called = {
        c.message.tool_calls[0].function.name
        for c in server.chat(tools=TOOLS, tool_choice="required", n=30, temperature=2, seed=0, max_tokens=99).choices
    }
    assert called == {"weather", "now"}
    history = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    made = f'{{"name": "weather", "arguments": {call.function.arguments}}}'
    shown = f"[tool]weather\n[tool]now\n[user]Hi_\n[assistant]{made}_\n[tool]rain_\n[assistant]"  # _ is <end>.
    assert server.chat(history, tools=TOOLS).usage.prompt_tokens == len(shown.encode())


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"messages": None}, "messages", "missing"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "king"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "missing"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
            "an image",
        ),
        ({"messages": [*HI, {"role": "system", "content": ""}]}, "messages", "must be first"),
        ({"temperature": -1}, "temperature", "-1"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"max_tokens": "9"}, "max_tokens", "integer"),
        ({"stop": ["a", ""]}, "stop[1]", "at least 1"),
        ({"n": 65}, "n", "64"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"logit_bias": {"270": 1}}, "logit_bias", "269"),
        ({"modalities": ["audio"]}, "modalities[0]", "audio"),
        ({"tool_choice": "required"}, "tool_choice", "does not list"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "missing"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "bird"}}}},
            "response_format",
            "bird",
        ),
        (b'{"messages": ', None, "JSON"),
        (b"[]", None, "JSON object"),
        (b'{"messages": "\\ud800"}', None, "JSON"),
        pytest.param(b'{"a":' * 5000, None, "recursion", id="deep"),
    ],
)
def test_a_bad_request_names_its_cause(server, body, param, cause):
    status, text = server.send(
        "/v1/chat/completions", body if isinstance(body, bytes) else {"messages": HI, "stream": True} | body
    )
    error = json.loads(text)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param) and cause in error[
        "message"
    ]


@pytest.mark.parametrize(
    "body",
    [{"prompt": [270]}, {"prompt": []}, {"prompt": [[-1]]}, {"suffix": "x"}, {"best_of": 3}, {"prompt": "a" * 300_000}],
)
def test_a_bad_completion(server, body):
    status, text = server.send("/v1/completions", {"prompt": "a"} | body)
    assert (status, json.loads(text)["error"]["param"]) == (400, *body)


def test_other_refusals(server):
    found = [
        server.send("/v1/completions", b" " * 4_000_001),
        server.send("/v1/completions"),
        server.send("/v1/embeddings", {}),
        server.send("/v1/models", Origin="https://example.org"),
    ]
    assert [status for status, _ in found] == [413, 405, 404, 403] and all(
        json.loads(text)["error"]["message"] for _, text in found
    )
    assert server.send("/v1/models", Origin="http://localhost:3000")[0] == 200


def test_a_batch_changes_no_reply(server, model):
    prompts = [tiny.PROSE[: 7 + 29 * number] for number in range(24)]
    with ThreadPoolExecutor(24) as pool:
        found = [*pool.map(lambda prompt: server.complete(prompt, max_tokens=30), prompts)]
    assert [reply.choices[0].text for reply in found] == [model.generate(prompt, max_tokens=30) for prompt in prompts]
    assert server.complete(prompts[-1] + "!").usage.prompt_tokens_details.cached_tokens == len(prompts[-1])


def test_a_small_context_with_a_key_and_no_template(tmp_path):
    folder = tiny.save(tiny.build(max_position_embeddings=64), tmp_path)
    tiny.save_tokenizer(folder, template=None)
    with served(folder, "--api-key", "s3cret", "--name", "tiny", key="s3cret") as server:
        found = server.complete("a" * 63, max_tokens=9, **ENDLESS)
        assert (found.usage.completion_tokens, found.choices[0].finish_reason) == (1, "length")
        for length in (64, 65):
            with pytest.raises(openai.BadRequestError, match=f"{length} tokens.*context of 64") as refusal:
                server.complete("a" * length, stream=True)
            assert refusal.value.code == "context_length_exceeded"
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.chat()
        with pytest.raises(openai.BadRequestError, match="no place for tools"):
            server.chat(tools=TOOLS)
        with pytest.raises(openai.NotFoundError, match="gpt"):
            server.complete("a", model="gpt")
        statuses = [
            server.send(path, Authorization="Bearer s3cre\xe9")[0] for path in ("/v1/models", "/metrics", "/health")
        ]
        assert statuses == [401, 401, 200] and server.send("/v1/completions", b"{", Authorization="")[0] == 401


def test_a_bad_start_is_one_message(prepared, original, copy):
    other = copy(original)
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"a":', '"aa":'))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "in use": ["--port", taken.getsockname()[1]],
            "64 tokens": ["--cache-memory", "1kB"],
            "other tokens": ["--draft", other],
        }
        for cause, options in cases.items():
            status, _, message = command("serve", prepared, "--port", 0, *options)
            assert status == 1 and cause in message and message.count("\n") == 1
