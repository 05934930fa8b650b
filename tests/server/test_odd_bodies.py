"""Whatever value stands in a field of any API, the answer is a reply or a refusal, and never a failure."""

import contextlib
import http.client
import json

import pytest
from scripted import agent_server

ODD = [None, -1, "", [None], {}]
TEXT = [{"type": "text", "text": "a"}]
CALL = {"name": "f", "arguments": {}}
BODIES = {
    "/v1/messages": {
        "max_tokens": 1,
        "system": TEXT,
        "thinking": {"type": "adaptive"},
        "tools": [{"name": "f", "input_schema": {"properties": {}}}],
        "tool_choice": {"type": "auto"},
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
        ],
    },
    "/v1/responses": {
        "text": {"format": {"type": "text"}},
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "n.f"}]},
        "input": [
            {"role": "user", "content": TEXT},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "a"},
        ],
    },
    "/api/chat": {
        "options": {"num_predict": 1, "seed": 1, "stop": ["a"]},
        "keep_alive": -1,
        "think": True,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}],
        "messages": [{"role": "assistant", "tool_calls": [{"function": CALL}]}, {"role": "tool", "tool_name": "f"}],
    },
    "/api/generate": {"prompt": "a", "system": "a", "raw": True, "logprobs": True, "top_logprobs": 1},
    "/api/show": {"model": "tiny"},
    "/tokenize": {"content": "a", "with_pieces": True, "parse_special": False},
    "/detokenize": {"tokens": [1]},
}


def variants(value):
    """Yield copies of the value, each with one part replaced."""
    if isinstance(value, dict):
        yield from (value | {key: own} for key in value for own in [*ODD, *variants(value[key])])
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], own, *value[at + 1 :]] for own in [*ODD, *variants(item)])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("odd")) as server:
        yield server


@pytest.mark.parametrize("path", BODIES)
def test_no_value_makes_the_server_fail(server, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:

        def status_of(body):
            connection.request("POST", path, json.dumps(body | {"temperature": 0}))
            response = connection.getresponse()
            response.read()
            return response.status

        assert status_of(BODIES[path]) == 200
        for body in variants(BODIES[path]):
            assert status_of(body) in (200, 400), body
