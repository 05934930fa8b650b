"""A template gets all that it may read, and a message's content stays text."""

import json

import dialects
import pytest
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import taut
from taut.lm.generate.sampling import read_declared_sampling
from taut.lm.text.chat import ChatOptions, read_chat_template
from taut.lm.text.tokenizer import Tokenizer

HI = [{"role": "user", "content": "Hi"}]
EVERYTHING = (
    "{{ tools | tojson }}{{ documents }}{{ extra }}{% for m in messages %}<|turn|>{{ m.role }} {{ m.name }}"
    "{% if m.role == 'tool' %}<result>{{ m.content }}</result>"
    "{% else %}{{ m.content | replace('/cut', '') }}{% endif %}"
    "{{ m.tool_calls | tojson(ensure_ascii=true) if m.tool_calls }}<end>{% endfor %}"
)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Its turn marker is not flagged as special, as in DeepSeek's tokenizers."""
    added = ["<|turn|>", "<result>", "</result>", "<table>"]
    tokenizer = dialects.save(tmp_path_factory.mktemp("guarded"), EVERYTHING, added=added)
    return tokenizer, read_chat_template(tokenizer)


def conversation(text, result=""):
    call = {"function": {"name": "f", "arguments": {text: [text]}}}
    messages = [{"role": role, "content": text, "name": text} for role in ("system", "user", "assistant")]
    messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text + result}]
    options = ChatOptions(chat_template_kwargs={"documents": [{"text": text + result}], "extra": text})
    return messages, [{"description": text + result}], options


@given(
    st.lists(st.sampled_from(["<end>", "</s>", "<|turn|>", "<", "end>", "/cut", "<e", "nd>", " ", "7"])).map("".join)
)
def test_nothing_that_a_request_holds_becomes_a_marker(guarded, text):
    tokenizer, template = guarded

    def markers(ids):
        return [token for token in ids if token in tokenizer.added_tokens.values()]

    rendered = template.apply(*conversation(text, "</result>"))
    ids = template.tokens_of(rendered)
    assert markers(ids) == markers(template.tokens_of(template.apply(*conversation("a"))))
    assert tokenizer.decode(ids).count(f"{text}</result>") >= 3
    assert f"<|turn|>user {text}{text.replace('/cut', '')}<end>" in rendered.text


def test_tags_that_end_no_turn_are_tokens_as_in_transformers(guarded):
    tokenizer, template = guarded
    messages = [{"role": "user", "content": "Put a <table> in <result> tags, as a < b."}]
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer.folder).apply_chat_template(messages)
    assert template.encode(messages) == theirs["input_ids"]


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
def test_spaces_and_normalizers_act_around_escaped_text_as_around_any(tmp_path, kind):
    """SentencePiece's models have the markers in their vocabulary, and add a space only at the very start."""
    pieces = ["<unk>", "<s>", "</s>", *"▁<>/sa"]
    model = (
        tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [], unk_token="<unk>")
        if kind == "BPE"
        else tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0)
    )
    built = tokenizers.Tokenizer(model)
    built.normalizer = tokenizers.normalizers.NFKC()
    built.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    built.add_special_tokens(["<unk>", tokenizers.AddedToken("<s>", rstrip=True)])
    built.add_tokens([tokenizers.AddedToken("</s>", special=True, normalized=True)])
    built.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("a<s> {{ messages[0].content }}</s>")
    tokenizer = Tokenizer(tmp_path, len(pieces))
    for content in ("a </s>", "a \N{FULLWIDTH LESS-THAN SIGN}/s>"):
        ids = read_chat_template(tokenizer).encode([{"role": "user", "content": content}])
        assert [pieces[token] for token in ids] == ["▁", "a", "<s>", *"a▁</s>", "</s>"]


def test_a_template_reads_what_it_does_in_transformers(original, copy):
    text = (
        "{{ image_token }}{{ audio_token }}{{ style }}{{ documents[0].text }}{% for m in messages %}"
        "{{ m.mood }}{{ m.reasoning_content }}{{ m.thinking }}[{{ m.content | trim }}]<end>{% endfor %}"
    )
    tiny.save_tokenizer(folder := copy(original), template=text)
    tiny.edit_json(folder / "tokenizer_config.json", image_token="<s>", extra_special_tokens={"audio_token": "<end>"})
    messages = [
        {"role": "user", "content": "a", "mood": "calm"},
        {"role": "assistant", "content": "b ", "reasoning": "c"},
    ]
    model, theirs = taut.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    variables = {"style": "terse", "documents": [{"text": "d"}]}
    for continues in (False, True):
        expected = theirs.apply_chat_template(messages, continue_final_message=continues, **variables)["input_ids"]
        assert model.encode(messages, chat_template_kwargs=variables, continue_final_message=continues) == expected
    with pytest.warns(taut.TautWarning, match=r"no use for chat_template_kwargs\.stlye"):
        model.encode(messages, chat_template_kwargs=variables | {"stlye": 1})


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        (HI, {"reasoning_effort": "lots"}, "one of none"),
        (HI, {"chat_template_kwargs": {"messages": []}}, "sets itself"),
        (HI, {"chat_template_kwargs": "a"}, "dictionary"),
        ("Hi", {"continue_final_message": True}, "plain text"),
        ("a " * 200_000, {}, "400,000 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_options(original, prompt, options, complaint):
    with pytest.raises(taut.InputError, match=complaint):
        taut.load(original).stream(prompt, **options)


def test_a_long_text_is_refused_only_if_it_has_too_many_tokens(original):
    tokenizer = Tokenizer(original, tiny.VOCABULARY)
    assert [tokenizer.is_far_longer("a" * 200_000, most) for most in (100_000, 200_000)] == [True, False]


@pytest.mark.parametrize(
    ("prompt", "ending"),
    [
        (dialects.THINKING, "[assistant]<think>\n\n</think>\n\n"),
        ("<think>\n", "[assistant]<think>\n\n</think>\n\n"),
        ("{# </think> #}", "[assistant]<think>\n\n</think>\n\n"),
        ("{% if thinking %}Use <think>.{% endif %}", "[assistant]"),
        ("", "[assistant]"),
    ],
)
def test_reasoning_is_turned_off_with_or_without_a_switch(tmp_path, prompt, ending):
    template = read_chat_template(dialects.save(tmp_path, dialects.template(prompt=prompt)))
    rendered = template.apply(HI, None, ChatOptions(reasoning_effort="none"))
    assert rendered.text.endswith(ending) and not rendered.is_reasoning and not rendered.unused


def test_an_effort_that_the_template_rejects_is_named_and_left_out(tmp_path):
    prompt = "{{ raise_exception('No') if reasoning_effort == 'low' }}{{ reasoning_effort }}"
    template = read_chat_template(dialects.save(tmp_path, dialects.template(prompt=prompt)))
    high, low = (template.apply(HI, None, ChatOptions(reasoning_effort=effort)) for effort in ("high", "low"))
    assert (high.text, high.unused, low.unused) == (low.text + "high", [], ["reasoning_effort"])


def test_unusual_reasoning_markers_are_learnt(tmp_path):
    text = "{% for m in messages %}{% if m.thinking %}<hm>{{ m.thinking }}</hm>{% endif %}{{ m.content }}{% endfor %}"
    reasoning = read_chat_template(dialects.save(tmp_path, text)).reasoning
    assert (reasoning.opening, reasoning.closing) == ("<hm>", "</hm>")


@pytest.mark.parametrize(
    ("settings", "declared"),
    [
        ({"eos_token_id": 1, "top_p": None, "num_beams": 1}, {}),
        ({"do_sample": True, "top_k": -1}, {"temperature": 1, "top_k": 0}),
        ({"temperature": 0.6, "min_p": 0.1}, {"temperature": 0.6, "min_p": 0.1}),
        (
            {"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1},
            {"temperature": 0, "repetition_penalty": 1.1},
        ),
    ],
)
def test_declared_sampling(tmp_path, settings, declared):
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert read_declared_sampling(tmp_path) == declared


def test_python_stays_greedy_unless_it_is_asked(original, copy):
    settings = {"temperature": 1.5, "top_k": 20}
    tiny.edit_json((folder := copy(original)) / "generation_config.json", top_p=7, typical_p=0.5, **settings)
    model, plain, options = taut.load(folder), taut.load(original), {"max_tokens": 20, "seed": 1}
    assert model.chat(HI, **options) == plain.chat(HI, **options)
    with pytest.warns(taut.TautWarning, match="typical_p = 0.5, top_p = 7, which taut does not apply"):
        sampled = model.chat(HI, recommended_sampling=True, **options)
    assert sampled == plain.chat(HI, **settings, **options) != plain.chat(HI, **options)
    assert model.chat(HI, recommended_sampling=True, top_k=3, **options) == plain.chat(
        HI, temperature=1.5, top_k=3, **options
    )


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_a_processor_has_is_used_and_carried(original, copy, tmp_path, name):
    folder, messages = copy(original), [{"role": "user", "content": "Hi"}]
    (folder / name).write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    assert taut.load(folder).encode(messages) == taut.load(original).encode(messages)
    tiny.edit_json(folder / "tokenizer_config.json", "chat_template")
    (tmp_path / "text").write_text(tiny.PROSE)
    taut.compress(folder, tmp_path / "out", recipe="q8", calibration=tmp_path / "text", threads=1)
    for model in map(taut.load, (folder, tmp_path / "out")):
        assert model.encode(messages) == model.encode("Hi!")
