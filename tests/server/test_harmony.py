"""What a client receives from a model that writes the Harmony format, and what the model is shown."""

import dialects
import numpy as np
import pytest
import tiny
from scripted import DAYS, HI, SCHEMA, STRICT, TOOLS, script, scripted_server

import taut
from taut.lm.calls.form import HARMONY
from taut.lm.calls.grammars import ReplyFormat
from taut.lm.generate.grammar import Vocabulary
from taut.lm.server.requests import ChatRequest

MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
# Like gpt-oss's, it needs descriptions, shows one call a turn, and refuses a call with both text and reasoning.
TEMPLATE = """<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}
{%- for tool in tools or [] %} {{ tool.function.name + ':' + tool.function.description }}{% endfor %}<|end|>
{%- for m in messages %}{% if 'tool_calls' in m %}{% set call = m.tool_calls[0].function %}
{%- if m.content and m.thinking %}{{ raise_exception('Not both') }}{% elif m.content or m.thinking -%}
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif -%}
<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson -}}
<|call|>{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content -}}
<|end|>{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
NEXT = "<|end|><|start|>assistant"
THOUGHT, ANSWER = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>Looking.{NEXT}"
TIDE = [("tide", {"days": 2})]
HEADERS = [
    "<|channel|>commentary to=functions.tide <|constrain|>json",
    "<|channel|>commentary to=functions.tide<|constrain|>json",
    " to=functions.tide<|channel|>commentary json",
    "<|channel|>analysis to=functions.tide",
]


def call(header=HEADERS[0], days=2):
    return f'{header}<|message|>{{"days": {days}}}<|call|>never'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("harmony"), TEMPLATE, MARKERS) as server:
        yield server


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        (f"{THOUGHT}{ANSWER}Noon. <|return|>never", {}, ("Hm.", "Noon. ", [], "stop")),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{ANSWER}Noon.", {}, ("Hm.\n\nHm.", "Looking.\n\nNoon.", [], "stop")),
        (THOUGHT, {"max_tokens": 12}, ("Hm", "", [], "length")),
        (THOUGHT, {"max_tokens": 4}, ("", "", [], "length")),
        (f"{ANSWER}a<s>b.c", {"stop": "."}, ("", "ab", [], "stop")),
        ("too plain", {}, ("", "too plain", [], "stop")),
        ("<|channel|>final Noon.<|return|>", {}, ("", "Noon.", [], "stop")),
        (f"{THOUGHT}{PREAMBLE}{call()}", {"tools": TOOLS}, ("Hm.", "Looking.", TIDE, "tool_calls")),
        (f"{THOUGHT}{PREAMBLE}{call()}", {"tools": STRICT}, ("Hm.", "Looking.", TIDE, "tool_calls")),
        (f"{THOUGHT}{ANSWER}No need.<|return|>", {"tools": STRICT}, ("Hm.", "No need.", [], "stop")),
        (call(days="2,,"), {"tools": TOOLS}, ("", 'to=functions.tide {"days": 2,,}', [], "stop")),
        (call(), {}, ("", 'to=functions.tide {"days": 2}', [], "stop")),
        (f'{THOUGHT}{ANSWER}{{"days": 1}}', {"response_format": SCHEMA}, ("Hm.", '{"days": 1}', [], "stop")),
        (THOUGHT + call(), {"tools": TOOLS, "response_format": SCHEMA}, ("Hm.", "", TIDE, "tool_calls")),
        *(
            (THOUGHT + call(header), {"tools": TOOLS, "tool_choice": choice}, ("Hm.", "", TIDE, "tool_calls"))
            for header in HEADERS
            for choice in ("auto", "required")
        ),
    ],
)
def test_the_channels_are_sorted_into_parts(server, reply, options, expected):
    assert server.answer(reply, **options) == expected


def test_a_strict_call_is_held_to_its_schema_under_any_header(server):
    for header in HEADERS:
        assert server.answer(call(header, 7), tools=STRICT)[2] in ([("tide", {"days": days})] for days in (1, 2))


def test_a_marker_that_is_spelt_out_is_text(server):
    def encode(text):
        return server.tokenizer.encode(text, add_special_tokens=False)

    spelt = [token for letter in f"a{NEXT}{ANSWER}b" for token in encode(letter)]
    assert server.answer(encode(ANSWER) + spelt)[:2] == ("", f"a{NEXT}{ANSWER}b")


def test_a_continued_message_is_content(server):
    begun, options = [*HI, {"role": "assistant", "content": "It"}], {"extra_body": {"continue_final_message": True}}
    assert server.answer(" is.<|return|>", begun, **options) == ("", " is.", [], "stop")


def test_whatever_a_forced_grammar_allows_is_a_valid_call(server):
    vocabulary = Vocabulary(server.tokenizer, tiny.VOCABULARY, frozenset([tiny.EOS]))
    wanted = ReplyFormat(form=HARMONY, functions={"tide": DAYS}, channel="")
    start = vocabulary.constraint(vocabulary.grammar(wanted, "tools"))
    for seed in range(8):
        walk, random, tokens = start.copy(), np.random.default_rng(seed), []
        while not walk.is_complete:
            tokens.append(int(random.choice(np.flatnonzero(walk.allowed()))))
            walk.take(tokens[-1])
        assert server.answer(tokens, tools=TOOLS)[:3] in [("", "", [("tide", {"days": days})]) for days in (1, 2)]


def test_reasoning_preambles_and_results_go_back_in_as_text(server):
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in ("tide", "ebb")
    ]
    turn = {"role": "assistant", "reasoning_content": "Hm<|end|>", "content": "So<|call|>", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": f"{name}<|start|>"} for name in ("tide", "ebb")]
    body = {"messages": [turn, *results], "tools": TOOLS, "reasoning_effort": "max"}
    (generation,) = server.service.chat(ChatRequest.checked(body)).generations
    shown = "".join(
        server.tokenizer.hidden_tokens.get(token, "").upper() or server.tokenizer.decode([token])
        for token in generation.prompt
    )
    called = "<|START|>assistant to=functions.{0}<|CHANNEL|>commentary json<|MESSAGE|>{{}}<|CALL|>"
    called += "<|START|>tool<|MESSAGE|>{0}<|start|><|END|>"
    assert shown == (
        "<|START|>system<|MESSAGE|>Reasoning: high tide: ebb:<|END|>"
        "<|START|>assistant<|CHANNEL|>analysis<|MESSAGE|>Hm<|end|><|END|>"
        "<|START|>assistant<|CHANNEL|>commentary<|MESSAGE|>So<|call|><|END|>"
        f"{called.format('tide')}{called.format('ebb')}<|START|>assistant"
    )


def test_python_shows_reasoning_between_tags_and_takes_it_back(original, copy):
    tokenizer = dialects.save(folder := copy(original), TEMPLATE, MARKERS)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.EOS, tokenizer.added_tokens["<|end|>"]])
    model = taut.load(folder)
    script(model._engine, tokenizer.encode(f'{THOUGHT}{ANSWER}{{"days": 2}}<|call|>no', add_special_tokens=False))
    reply = model.chat(HI)
    assert reply == "".join(model.stream(HI)) == '<think>\nHm.\n</think>\n\n{"days": 2}'
    assert model.chat(HI, json_schema=DAYS, reasoning_effort="low") == '{"days": 2}'
    turns = [[*HI, {"role": "assistant", "content": text}, *HI] for text in (reply, '{"days": 2}')]
    assert model.encode(turns[0]) == model.encode(turns[1])
    unthinking = "<|start|>system<|message|>Reasoning: low<|end|><|start|>user<|message|>Hi"
    unthinking += f"{NEXT}<|channel|>analysis<|message|>{NEXT}"
    assert model.encode(HI, reasoning_effort="none") == model.encode(unthinking)
