"""Prompt compression: what it keeps, what it spares, and when it is off."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import tiny
from commands import command
from serving import running

import taut
from taut.lm.generate.prompt_compression import Rates
from taut.lm.text.passages import GAP, Document

TEXT = f"Read this.\n\n{tiny.PROSE}\nWho crossed?"
PAYS = Rates(small=1000, large=100)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return tiny.save(tiny.build(max_position_embeddings=4096), tmp_path_factory.mktemp("large"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Save a model whose tokenizer is not the large one's, and whose context is shorter than a passage."""
    folder = tiny.save(tiny.build(), tmp_path_factory.mktemp("small"))
    tiny.save_tokenizer(folder, adds_bos=True)
    return folder


@pytest.fixture
def model(large, small):
    model = taut.load(large, compress_prompt=small)
    assert min(model._compressor.rates) > 0
    model._compressor.rates = PAYS
    return model


def user(text):
    return {"role": "user", "content": text}


def ask(model, messages):
    """Return the finished reply, what the user was told, and the messages that the model read."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        reply = model.stream(messages, max_tokens=3)
        reply.text = "".join(reply)
    return reply, " ".join(str(warning.message) for warning in told), model._compressed(messages, {})[0]


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "",
        "\n\n",
        "x" * 3000,
        "word " * 900,
        "文章です。" * 400,
        "def f():\r\n    return 1\r\n\r\n" * 90,
        "A. " * 900,
    ],
    ids=range(8),
)
def test_a_text_is_cut_without_loss_into_short_passages(text):
    document = Document.of(text)
    assert document.with_only([True] * len(document.passages)) == text
    assert max(map(len, [document.opening, *document.passages, document.ending])) <= 850


@pytest.mark.parametrize(
    ("opening", "ending", "question"),
    [
        ("", "Who crossed?\nAnswer briefly.", "Who crossed?"),
        ("Who crossed?\n\n", "The end.", "Who crossed?"),
        ("List the ferries:\n\n", "The end.", "List the ferries:"),
        ("A title\n\n", "Count the ferries.\nBe brief.", "Count the ferries.\nBe brief."),
    ],
)
def test_the_question_is_found_at_either_edge_and_is_spared(opening, ending, question):
    document = Document.of(f"{opening}{tiny.PROSE}\n{ending}")
    shortest = document.with_only([False] * len(document.passages))
    assert document.question == question and shortest.startswith(opening) and shortest.endswith(f"{GAP}\n\n{ending}")


def test_scores_are_the_questions_log_probabilities_in_transformers(model, small):
    scorer = model._compressor._scorer
    inputs, asked = scorer.inputs([*Document.of(TEXT).passages, "Short."], "Who crossed at dawn?")
    expected = []
    for tokens in inputs:
        logits = scipy.special.log_softmax(tiny.reference_logits(small, tokens)[-len(asked) :], -1)
        expected.append(logits[np.arange(len(asked)), asked].sum())
    assert all(tokens[0] == tiny.BOS and tokens[1 - len(asked) :] == asked[:-1] for tokens in inputs)
    np.testing.assert_allclose(scorer.scores(inputs, asked), expected, rtol=1e-3)


def test_the_best_passages_stay_in_order_within_the_share_and_the_rest_are_reported(model, large):
    spared = [{"role": "system", "content": tiny.PROSE[:600]}, user("Hi"), {"role": "assistant", "content": "Hello"}]
    reply, told, shown = ask(model, [*spared, user(TEXT)])
    document, scorer, text = Document.of(TEXT), model._compressor._scorer, shown[3]["content"]
    assert shown[:3] == spared and text.startswith("Read this.\n\n") and text.endswith("Who crossed?")
    assert 0.4 < len(text) / len(TEXT) <= 0.5 and f"from {len(TEXT):,} to {len(text):,} tokens" in told
    assert reply.dropped == {3: [passage for passage in document.passages if passage not in text]}
    assert (numbers := [*map(int, re.findall(r"Line (\d+)", text))]) == sorted(numbers)
    best = np.argsort(-scorer.scores(*scorer.inputs(document.passages, "Who crossed?")))[:3]
    assert all(document.passages[index] in text for index in best)
    assert reply.text == taut.load(large).chat(shown, max_tokens=3)


def test_an_earlier_turn_keeps_its_form_and_its_cache(model):
    first, _, shown = ask(model, [user(TEXT)])
    model._compressor.rates = Rates(1, 1)
    second, told, later = ask(model, [user(TEXT), {"role": "assistant", "content": "Ten"}, user("When?")])
    assert later[0] == shown[0] != user(TEXT) and not told
    assert second.stats.cached_tokens >= first.stats.prompt_tokens


def test_a_tools_result_is_scored_by_the_users_question_and_its_markers_stay_text(model):
    def compressed(question):
        result = {"role": "tool", "content": [{"type": "text", "text": tiny.PROSE.replace("dawn", "<end>")}]}
        model._compressor._choices.clear()
        with pytest.warns(taut.TautWarning, match="Message 3 was compressed"):
            return model._compressed([user(question), {"role": "assistant", "content": ""}, result], {})[0]

    shown = compressed("Who crossed?")
    assert shown[2] != compressed("7 ferries!")[2] and "<end>" in shown[2]["content"]
    assert model.encode(shown).count(tiny.END_OF_TURN) == 3


def test_it_is_off_where_the_small_model_is_too_slow_unless_the_prompt_would_not_fit(model):
    model._compressor.rates = Rates(small=110, large=100)
    reply, told, shown = ask(model, [user(TEXT)])
    assert shown == [user(TEXT)] and not reply.dropped and "small model reads 110 tokens a second" in told
    assert ask(model, [user(tiny.PROSE * 2)])[0].stats.prompt_tokens < len(tiny.PROSE) + 50
    for copies in (4, 400):
        with pytest.raises(taut.InputError, match="context of 4096"):
            model.stream([user(tiny.PROSE * copies)])


def test_it_is_off_where_the_prefix_cache_serves_better(model):
    outcomes = [ask(model, [user(TEXT.replace("Who", word))]) for word in ("Who", "What", "Which")]
    assert [bool(reply.dropped) for reply, _, _ in outcomes] == [True, False, False]
    assert "came before with another question" in outcomes[1][1] and "has most of it already" in outcomes[2][1]
    assert outcomes[2][0].stats.cached_tokens > len(tiny.PROSE)


def test_a_batch_leaves_a_shared_text_whole(model):
    with pytest.warns(taut.TautWarning) as told:
        model.batch([[user(text)] for text in (TEXT, TEXT.upper(), TEXT.replace("Who", "What"))], max_tokens=1)
    assert ["was compressed" in str(warning.message) for warning in told] == [False, True, False]


def test_threads_get_what_they_would_alone(model):
    def compress(text):
        return model._compressor.compress([user(text)], model._prompts.render, lambda _: 0).messages

    texts = [f"{number}{TEXT}" for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = [*pool.map(compress, texts)]
    model._compressor._choices.clear()
    assert together == [*map(compress, texts)] and all(GAP in shown[0]["content"] for shown in together)


def test_what_it_cannot_use_is_named(model, large, small):
    with pytest.warns(taut.TautWarning, match="plain text is left whole"):
        model.generate(TEXT, max_tokens=1)
    with pytest.raises(taut.InputError, match="A message is"):
        model.chat([{"content": TEXT}])
    with pytest.raises(taut.InputError, match="compress_keep is 50"):
        taut.load(large, compress_prompt=small, compress_keep=50)
    with pytest.raises(taut.InputError, match="no use without compress_prompt"):
        taut.load(large, compress_keep=0.3)


def test_the_command_lists_what_it_dropped(large, small):
    """The text does not fit whole, so the measured rates do not matter."""
    options = ["--compress-prompt", small, "--compress-keep", 0.25, "--verbose", "--max-tokens", 1]
    status, _, notes = command("run", large, "Who?", *options, given=tiny.PROSE * 2)
    before, after, dropped = map(int, re.search(r"from (\d+) to (\d+) .* see (\d+)", notes.replace(",", "")).groups())
    assert status == 0 and 0.2 < after / before <= 0.25 and notes.count("Dropped      Line") == dropped


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_compresses_as_python_does_and_says_so_in_a_header(model, large, small, stream):
    first, _, shown = ask(model, [user(TEXT)])
    with running(large, compress_prompt=str(small)) as server:
        server.service.compressor.rates = PAYS

        def chat(messages, **options):
            create = server.openai.chat.completions.with_raw_response.create
            response = create(model="tiny", messages=messages, temperature=0, max_tokens=3, **options)
            return response.headers.get("taut-compressed"), response.parse()

        expected = f"messages[0];tokens={len(TEXT)};kept={len(shown[0]['content'])}"
        header, answer = chat([user(TEXT)], stream=stream)
        text = "".join(each.choices[0].delta.content or "" for each in answer) if stream else first.text
        assert (header, text) == (expected, first.text)
        header, answer = chat([user(TEXT), {"role": "assistant", "content": "Ten"}, user("When?")])
        assert header == expected and answer.usage.prompt_tokens_details.cached_tokens >= first.stats.prompt_tokens
        assert chat([user(TEXT.replace("Who", "Why"))])[0].endswith(f"kept={len(TEXT)};whole=repeated")
        assert chat([user("Hi")])[0] is None
        status, error = server.send("/v1/chat/completions", {"messages": [user(tiny.PROSE * 100)]})
        assert status == 400 and "context_length_exceeded" in error
