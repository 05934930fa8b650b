import pytest
import tiny
import transformers

import taut

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "{{ 7 * 7 }} é"},
    {"role": "assistant", "content": "No."},
    {"role": "user", "content": "Why?"},
]
FANCY = """{% for message in messages %}
    {% if tools is not none or message.role == 'tool' %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ strftime_now('%C') }}
"""


def with_template(folder, template, adds_bos=False):
    tiny.save_tokenizer(folder, adds_bos=adds_bos, template=template)
    return taut.load(folder)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("template", [tiny.TEMPLATE, "{{ bos_token }}" + tiny.TEMPLATE, FANCY])
def test_prompt_ids_equal_apply_chat_template(original, copy, template, adds_bos):
    folder = copy(original)
    model, theirs = with_template(folder, template, adds_bos), transformers.AutoTokenizer.from_pretrained(folder)
    assert model.encode(MESSAGES) == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert model.encode("plain") == theirs("plain")["input_ids"]


@pytest.mark.parametrize("place", ["file", "settings", "named"])
@pytest.mark.usefixtures("short_sampled_text")
def test_the_template_is_carried_into_the_output(original, copy, tmp_path, place):
    folder = copy(original)
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]
    tiny.save_tokenizer(folder, template={"file": None, "settings": "yes", "named": named}[place])
    if place == "file":
        (folder / "chat_template.jinja").write_text("yes")
    taut.compress(folder, tmp_path / "out")
    model = taut.load(tmp_path / "out")
    assert model.encode(MESSAGES) == model.encode("yes")


def test_chat_answers_the_rendered_prompt(compressed):
    model, parts = taut.load(compressed), [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    expected = model.generate("[user]H\ni<end>\n[assistant]", max_tokens=20)
    for content in ("H\ni", parts):
        assert model.chat([{"role": "user", "content": content}], max_tokens=20) == expected


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('System role not supported') }}", "System role not supported"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for %}", r"tokenizer_config\.json is not valid Jinja"),
    ],
)
def test_a_template_that_cannot_serve_says_why(original, copy, template, complaint):
    with pytest.raises(taut.TautError, match=complaint):
        with_template(copy(original), template).chat(MESSAGES)


@pytest.mark.parametrize("messages", ["Hi", [], ["Hi"], [{"role": "user"}], {"role": "user", "content": "Hi"}, None])
def test_malformed_messages(compressed, messages):
    with pytest.raises(taut.InputError, match="role"):
        taut.load(compressed).chat(messages)


def test_a_token_declared_only_in_the_settings(original, copy):
    folder = copy(original)
    tiny.edit_json(
        folder / "tokenizer_config.json", added_tokens_decoder={"259": {"content": "<new>", "special": True}}
    )
    assert taut.load(folder).encode("<new>") == [259]


def test_tools_take_their_own_template_and_thinking_can_be_turned_off(original, copy):
    (folder := copy(original)).joinpath("chat_template.jinja").unlink(missing_ok=True)
    named = {"default": "plain {{ enable_thinking }}", "tool_use": "{{ tools | length }} tools"}
    tiny.edit_json(
        folder / "tokenizer_config.json", chat_template=[{"name": n, "template": t} for n, t in named.items()]
    )
    model = taut.load(folder)
    assert model.encode(MESSAGES) == model.encode("plain ")
    assert model.encode(MESSAGES, reasoning_effort="none") == model.encode("plain False")
    assert model._prompts.render(MESSAGES, [{}]).text == "1 tools"
