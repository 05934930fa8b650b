"""Tool calls are learnt from a template, found in a reply, and enforced by a grammar."""

import datetime
import json
from typing import Literal

import numpy as np
import pydantic
import pytest
import tiny
from dialects import FORMS, Dialect, template
from hypothesis import given
from hypothesis import strategies as st

from taut.lm.calls.form import COMMON
from taut.lm.calls.grammars import ReplyFormat
from taut.lm.calls.parsing import CallParser
from taut.lm.generate.grammar import SchemaError, Vocabulary

TYPES = {"code": "string", "days": "integer", "ports": "array", "note": ["string", "null"], "map": "object"}
FUNCTIONS = {"tide": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "tide.now": {}}
ARGUMENTS = {"code": "007", "days": -2, "ports": ["Oban", 1.5, True], "note": None, "map": {"é": {"a": []}}}


@pytest.fixture(scope="module", params=FORMS)
def dialect(request, tmp_path_factory):
    return Dialect(tmp_path_factory.mktemp("dialect"), request.param)


def find(forms, reply, cuts=(), functions=FUNCTIONS, **options):
    finder, cuts, items = CallParser(forms, functions, **options), sorted(cuts), []
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        items += finder.add(reply[start:stop], is_last=stop is None)
    stretches = [item for item in items if isinstance(item, tuple)]
    assert all(reply.startswith(text, offset) for offset, text in stretches)
    return "".join(text for _, text in stretches), [call for item in items if isinstance(item, list) for call in item]


@given(st.data())
def test_calls_are_found_wherever_they_stand_and_however_the_text_is_cut(dialect, data):
    note = data.draw(st.text("ab \n'\"\\{}[]<>=,é", min_size=1).map(lambda text: f"x{text}"))
    calls = [("tide", ARGUMENTS), ("tide.now", {}), ("tide", {"note": note})]
    together = dialect.written(*calls[:2]) if dialect.tool_template.form.separator is not None else None
    reply = (
        f"First <b>{together or dialect.written(calls[0]) + dialect.written(calls[1])} then{dialect.written(calls[2])}."
    )
    cuts = data.draw(st.lists(st.integers(0, len(reply))))
    assert find([dialect.tool_template.form, *COMMON], reply, cuts) == ("First <b> then.", calls)


def test_a_broken_or_unknown_call_stays_text_and_spares_the_others(dialect):
    good, unknown = dialect.written(("tide", {"days": 1})), dialect.written(("ebb", {}))
    cut = dialect.written(("tide", {"code": "a", "days": 123})).rpartition("3")[0]
    assert find([dialect.tool_template.form], f"{unknown} {good} {cut}") == (
        f"{unknown}  {cut}",
        [("tide", {"days": 1})],
    )


def test_a_value_may_quote_its_closing_tag(tmp_path):
    dialect, call = Dialect(tmp_path, "parameters"), ("tide", {"code": " a\n</parameter> b\n"})
    assert find([dialect.tool_template.form], dialect.written(call)) == ("", [call])


CALL = '{"name": "tide", "arguments": {"code": "</tool_call>"}}'


@pytest.mark.parametrize(
    ("reply", "content", "count"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}", "", 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        (f" [{CALL}]", " ", 1),
        (f"{CALL}; {CALL}", "", 2),
        (f"[TOOL_CALLS] [{CALL}]", "", 1),
        (f"<|python_start|>{CALL}<|python_end|>", "", 1),
        ('<|python_tag|>{"parameters": {"code": "</tool_call>"}, "type": "function", "name": "tide"}', "", 1),
        (json.dumps({"name": "tide", "arguments": '{"code": "</tool_call>"}'}), "", 1),
        *(
            (other, other, 0)
            for other in [
                "a <tool b ",
                f"You could send {CALL}",
                '{"name": "tide"}',
                "[1] y",
                '{"name": "tide", "arguments": {"days": 1e999}}',
                '{"a":' * 3000,
            ]
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_common_forms_are_read_from_any_model(reply, content, count):
    for cuts in ([], range(len(reply))):
        assert find(COMMON, reply, cuts) == (content, [("tide", {"code": "</tool_call>"})] * count)


class Place(pydantic.BaseModel, extra="forbid"):
    floor: int = pydantic.Field(ge=0, le=9)


class Booking(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(min_length=1, max_length=4)
    name_kind: Literal["12", "a b"] = "12"
    code: str | None = pydantic.Field(None, pattern=r"^[A-C]\d$")
    place: Place
    day: datetime.date | None = None
    late: bool = False


def constraint(dialect, **options):
    vocabulary = Vocabulary(dialect.tokenizer, tiny.VOCABULARY, frozenset([tiny.END_OF_TURN]))
    return vocabulary, vocabulary.constraint(
        vocabulary.grammar(ReplyFormat(form=dialect.tool_template.form, **options), "tools")
    )


def test_whatever_the_grammar_allows_is_read_as_a_valid_call(dialect):
    functions = {"book": Booking.model_json_schema(), "book_all": {"type": "object", "additionalProperties": False}}
    (vocabulary, start), keys = constraint(dialect, functions=functions), set()
    for seed in range(30):
        walk, random, reply = start.copy(), np.random.default_rng(seed), b""
        while (
            not walk.is_complete and (token := int(random.choice(np.flatnonzero(walk.allowed())))) != tiny.END_OF_TURN
        ):
            walk.take(token)
            reply += vocabulary.bytes_of(token)
        text, ((name, arguments),) = find([dialect.tool_template.form], reply.decode(), functions=functions)
        assert not text.strip() and (name == "book" or arguments == {})
        if name == "book":
            Booking.model_validate_json(json.dumps(arguments | {"day": None}), strict=True)
        keys |= {name, *arguments}
    assert keys == {*functions, *Booking.model_fields}


def accepts(dialect, start, text):
    walk = start.copy()
    for token in dialect.tokenizer.encode(text, add_special_tokens=False):
        if walk.is_complete or not walk.allowed()[token]:
            return False
        walk.take(token)
    return walk.is_complete or bool(walk.allowed()[tiny.END_OF_TURN])


@pytest.mark.parametrize("form", [form for form in FORMS if form != "python"])
def test_a_strict_call_may_follow_text_but_must_follow_its_schema(tmp_path, form):
    dialect = Dialect(tmp_path, form)
    schema = {"type": "object", "properties": {"code": {"type": "string"}, "days": {"type": "integer", "minimum": 0}}}
    functions = {"tide": schema | {"required": ["days"], "additionalProperties": False}, "other": {"type": "object"}}
    _, start = constraint(dialect, functions=functions, free_text=True, several_calls=True)
    good = [[("tide", {"code": "", "days": 3})], [("other", {"any": "x"})]]
    good += [[("tide", {"days": 3}), ("other", {})]] * (form != "bare")
    assert all(accepts(dialect, start, f"So <b>: {dialect.written(*calls)}") for calls in good)
    assert all(accepts(dialect, start, dialect.written(*calls)) for calls in good)
    assert accepts(dialect, start, '{"name": "Ada"}')
    assert accepts(dialect, start, "No call<s>.") and accepts(dialect, start, "")
    for bad in [{"days": -3}, {"code": "a"}, {"days": 3, "more": 1}]:
        assert not accepts(dialect, start, dialect.written(("tide", bad)))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": {"a": {"type": "string", "format": "ipv6"}}}, "ipv6"),
        ({"anyOf": [{"required": ["a"]}]}, "anyOf"),
        ({"properties": {"a": {"type": "string", "enum": 5}}}, "enum"),
    ],
)
def test_what_tags_cannot_enforce_is_refused_by_name(tmp_path, schema, named):
    with pytest.raises(SchemaError, match=f"tide use .*{named}"):
        constraint(Dialect(tmp_path, "parameters"), functions={"tide": schema})


@pytest.mark.parametrize(
    "call",
    ["I will use {{ call.function.name }}.", "{{ call.function.name }}: {{ call.function.arguments.values() | join }}"],
)
def test_a_form_that_cannot_be_read_back_is_not_guessed_at(tmp_path, call):
    tool_template = Dialect(tmp_path, text=template(calls=("", call, "", []))).tool_template
    assert tool_template.shows_tools and tool_template.form is None


def test_a_grammar_does_not_grow_with_the_square_of_a_schema(tmp_path):
    def size(referred):
        definitions = {f"d{n}": {"type": "integer", "description": "x" * 999} for n in range(200)}
        definitions["all"] = {"type": "array", "prefixItems": [{"$ref": f"#/$defs/d{n}"} for n in range(referred)]}
        properties = {f"p{n}": {"type": "array", "maxItems": n, "items": {"$ref": "#/$defs/all"}} for n in range(200)}
        options = ReplyFormat(
            form=dialect.tool_template.form, functions={"tide": {"$defs": definitions, "properties": properties}}
        )
        return len(Vocabulary(dialect.tokenizer, tiny.VOCABULARY, frozenset([1])).grammar(options, "tools").text)

    dialect = Dialect(tmp_path, "parameters")
    assert size(1) < 400_000
    with pytest.raises(SchemaError, match="over 8,000,000 characters"):
        size(200)


def history(*ids):
    calls = [{"id": name, "function": {"name": "tide", "arguments": {"code": name}}} for name in ids]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in reversed(ids)]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def test_several_calls_become_several_turns_where_a_template_takes_one(tmp_path):
    dialect = Dialect(tmp_path, "bare")
    turn = '[assistant]{"name": "tide", "parameters": {"code": "%s"}}<end>\n[tool]%s<end>\n'
    shown = dialect.template.render(dialect.tool_template.adapt(history("a", "b"), None), prompting=False)
    assert shown == turn % ("a", "A") + turn % ("b", "B")


def test_ids_are_shortened_only_where_a_template_insists(tmp_path):
    given = history("call_abc123def456", "call_2")
    turn, *results = Dialect(tmp_path, "listed").tool_template.adapt(given, None)
    ids = [call["id"] for call in turn["tool_calls"]]
    assert [len(name) for name in {*ids}] == [9, 9] and [result["tool_call_id"] for result in results] == ids[::-1]
    assert Dialect(tmp_path, "markers").tool_template.adapt(given, None) == given


def test_a_template_may_take_tools_in_its_system_message_and_show_no_calls(tmp_path):
    text = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tools }}<end>{% endfor %}"
    dialect = Dialect(tmp_path, text=text, special=["<|tool_call|>", "<|/tool_call|>"])
    tools = [{"type": "function", "function": {"name": "tide"}}]
    messages = dialect.tool_template.adapt(history("<end>")[:1], tools)
    made = '<|tool_call|>[{"name": "tide", "arguments": {"code": "<end>"}}]<|/tool_call|>'
    assert dialect.template.render(messages, tools) == f'[system][{{"name": "tide"}}]<end>[assistant]{made}<end>'
    ids = dialect.template.encode(messages, tools)
    assert [token for token in ids if token in dialect.tokenizer.hidden_tokens] == [2, 259, 260, 2]


def test_tools_are_described_in_the_system_message_where_a_template_only_writes_calls(tmp_path):
    """As DeepSeek V3's first does, it needs null content, and closes the list only after several calls."""
    text = (
        "{% for m in messages %}[{{ m.role }}]{% if m.content is none %}<calls>{% for call in m.tool_calls %}"
        "<call>{{ call.function.name + '<sep>' + call.function.arguments }}</call>{{ '</calls>' if not loop.first }}"
        "{% endfor %}{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
    )
    dialect = Dialect(tmp_path, text=text, special=["<calls>"])
    tools = [{"type": "function", "function": {"name": "tide", "description": "<calls>"}}]
    messages = dialect.tool_template.adapt([{"role": "system", "content": "Hi<end>"}, *history("a")], tools)
    shown = dialect.template.render(messages, tools)
    assert shown.startswith("[system]Hi<end>\n\n## Tools") and json.dumps([tools[0]["function"]]) in shown
    assert '<calls><call>FUNCTION_NAME<sep>{"PARAMETER": "VALUE"}</call></calls><end>' in shown
    assert '[assistant]<calls><call>tide<sep>{"code": "a"}</call><end>' in shown
    ids = dialect.template.encode(messages, tools)
    assert [token for token in ids if token in dialect.tokenizer.hidden_tokens] == [259, 2, 259, 2, 2]
    reply = "<calls><call>tide<sep>{}</call><call>tide.now<sep>{}</call></calls>"
    assert find([dialect.tool_template.form], reply) == ("", [("tide", {}), ("tide.now", {})])


def test_text_beside_a_call_joins_the_reasoning_where_a_template_would_take_it_for_the_answer(tmp_path):
    text = (
        "{{ tools }}{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.reasoning_content }}"
        "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
        "{{ messages[-1].content if messages[-1].role == 'tool' }}{% endfor %}"
        "{% if m.content %}{{ m.content }}<end>{% endif %}{% endfor %}"
    )
    dialect, (turn, result) = Dialect(tmp_path, text=text), history("a")
    messages = dialect.tool_template.adapt([turn | {"content": "Looking.", "reasoning_content": "Hm."}, result], None)
    call = '<tool_call>{"name": "tide", "arguments": {"code": "a"}}</tool_call>'
    assert dialect.template.render(messages) == f"None[assistant]Hm.\n\nLooking.{call}A"
