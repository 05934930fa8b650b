"""`taut eval --questions`: reading the usual layouts, and answering as transformers would."""

import gzip
import json

import numpy as np
import pyarrow.parquet
import pytest
import tiny
import tiny_hybrids
from commands import command, output
from scipy.special import log_softmax

import taut
from taut.kernels.cpu import choose_cpu
from taut.lm.generate.engine import Engine
from taut.lm.measure.answers import Answer, answer_questions, encode_for_both, encode_questions, summarize
from taut.lm.measure.questions import Question, read_questions
from taut.lm.models.source import open_source

CHOICES = ["red", "a deep blue", "green", "no"]
RECORDS = [
    {"question": f"What colour is ferry {n * 7}?", "choices": CHOICES[n % 2 :], "answer": n % 3} for n in range(24)
]


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_usual_layouts_give_the_same_question(tmp_path):
    layouts = [
        {"question": "Why?", "choices": ["a", "b"], "answer": 1},
        {"question": "Why? ", "choices": ["a", " b"], "answer": "B"},
        {"query": "Question: Why?", "choices": ["a", "b"], "gold": 1},
        {"question": "Why?", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "2"},
        {"question": "Why?", "choices": {"text": ["a", "b"], "label": [1, 2]}, "answerKey": 2},
        {"question": "Why?", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "gold": 1},
        {"question": {"stem": "Why?", "choices": [{"text": x, "label": x.upper()} for x in "ab"]}, "answerKey": "B"},
        {"query": "Question: Why?\nAnswer: ", "choices": ["a", "b"], "gold": 1.0},
        {"Question": "Why?", "Options": ["a", "b"], "Answer": "b"},
        {"question": "Why?", "A": "a", "B": "b", "answer": "1"},
    ]
    (tmp_path / "q.json.gz").write_bytes(gzip.compress(json.dumps(layouts, indent=2).encode("utf-8-sig")))
    for path in (written(tmp_path / "q.jsonl", layouts), tmp_path / "q.json.gz"):
        found = [(own.prompt, own.choices, own.right) for own in read_questions(path, None)]
        assert found == [("Question: Why?\nAnswer:", (" a", " b"), 1)] * len(layouts)
    assert len(read_questions(path, 3)) == 3
    with pytest.warns(taut.TautWarning, match="not used: hint"):
        read_questions(written(tmp_path / "more.jsonl", [layouts[0] | {"hint": "Once", "id": 7}]), None)


@pytest.mark.parametrize(
    ("record", "prompt", "choices"),
    [
        ({"ctx": "He sits. He", "endings": ["runs.", "naps."], "label": "0"}, "He sits. He", (" runs.", " naps.")),
        ({"query": "He sits. He", "choices": ["runs.", "naps."], "gold": 0}, "He sits. He", (" runs.", " naps.")),
        ({"passage": "A.", "question": "B?", "choices": [1, 2], "gold": 0}, "A.\nQuestion: B?\nAnswer:", (" 1", " 2")),
        ({"text": "I care about signs\n"}, "I care about", (" signs",)),
        ({"prompt": "np.", "completion": "array"}, "np.", ("array",)),
    ],
)
def test_other_kinds_of_question_in_parquet(tmp_path, record, prompt, choices):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path := tmp_path / "q.parquet")
    assert read_questions(path, None) == [Question(f"{path}, row 1", prompt, choices, 0)]


def test_a_table_and_answers_that_count_from_one_are_named(tmp_path):
    with pytest.raises(taut.InputError, match="is a table in text"):
        read_questions(written(tmp_path / "q.csv", RECORDS), None)
    with pytest.warns(taut.TautWarning, match="count from 1"):
        read_questions(written(tmp_path / "q", [own | {"answer": 1 + own["answer"] % 2} for own in RECORDS]), None)


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"title": "Why?"}, r"fields \['title'\]; expected an object like"),
        ({"question": " ", "choices": ["a", "b"], "answer": 0}, "empty"),
        ({"ctx": "He", "endings": ["a", "b"], "label": ""}, "test split"),
        ({"question": "Why?", "choices": {"text": ["a", "b"], "label": [1, 2]}, "answer": 1}, "a label or a place"),
        ({"question": "Why?", "choices": ["a"], "answer": 0}, "two or more"),
        ({"question": "Why?", "choices": "ab", "answer": 0}, "two or more"),
        ({"question": "Why?", "choices": ["a", "b"]}, "no answer"),
        ({"question": "Why?", "choices": ["a", "b"], "answer": 2}, "the answer 2; expected a number from 0 to 1"),
        ({"question": "Why?", "choices": ["a", "b"], "answer": True}, "the answer True"),
        ({"question": "Why?", "choices": ["a", " "], "answer": 0}, "empty"),
        ({"context": "far " * 200, "continuation": "away"}, "at most 160"),
    ],
)
def test_a_bad_question_is_named_by_its_line(original, tmp_path, record, problem):
    with pytest.raises(taut.InputError, match=f"line 2.*{problem}"):
        encode_questions(read_questions(written(tmp_path / "q", [RECORDS[0], record]), None), open_source(original))


@pytest.mark.parametrize("recurrent", [False, True])
def test_the_choices_are_ranked_as_transformers_ranks_them(original, tmp_path, recurrent):
    folder = tiny.save(tiny_hybrids.build("qwen3_5_text"), tmp_path / "hybrid") if recurrent else original
    source = open_source(folder)
    encoded = encode_questions(read_questions(written(tmp_path / "q", RECORDS[:8]), None), source)
    answers = answer_questions(Engine(source.plan, source.weights, choose_cpu()), encoded, lambda _: None)
    for each, answer in zip(encoded, answers, strict=True):
        scores = []
        for tokens, text in zip(each.choices, each.question.choices, strict=True):
            rows = log_softmax(tiny.reference_logits(folder, each.prompt + tokens)[len(each.prompt) - 1 :], axis=1)
            scores.append(rows[np.arange(len(tokens)), tokens].sum() / len(text.strip()))
        assert answer == Answer((np.argmax(scores),), np.argmax(scores) == each.question.right)


def test_a_continuation_is_right_only_if_every_token_is_the_top_one(original):
    source = open_source(original)
    (each,) = encode_questions([Question("here", "Ferries", (" x",))], source)
    each.choices[0].clear()
    for _ in range(3):
        each.choices[0].append(int(tiny.reference_logits(original, each.prompt + each.choices[0])[-1].argmax()))
    top, engine = tuple(each.choices[0]), Engine(source.plan, source.weights, choose_cpu())
    assert answer_questions(engine, [each], lambda _: None) == [Answer(top, True)]
    each.choices[0][1] ^= 1
    assert answer_questions(engine, [each], lambda _: None) == [Answer(top[:2], False)]


@pytest.mark.parametrize(
    ("context", "ending", "whole"),
    [
        ("He said,", "no", "He said, no"),
        ("a ", "b", "a b"),
        ("我喜欢", "你", "我喜欢你"),
        ("f(", "x)", "f(x)"),
        ("don", "'t", "don't"),
        ("well-", "known", "well-known"),
        ("if x:\n", "  y", "if x:\n  y"),
    ],
)
def test_a_continuation_gets_a_space_only_between_words(tmp_path, context, ending, whole):
    (question,) = read_questions(written(tmp_path / "q", [{"context": context, "continuation": ending}]), None)
    assert question.prompt + question.choices[0] == whole


def test_a_reference_with_other_tokens_is_refused(original, copy):
    other = copy(original)
    described = json.loads((other / "tokenizer.json").read_text())
    described["model"]["vocab"] |= {"x": described["model"]["vocab"]["y"], "y": described["model"]["vocab"]["x"]}
    (other / "tokenizer.json").write_text(json.dumps(described))
    with pytest.raises(taut.InputError, match="different tokens"):
        encode_for_both([Question("here", "a", (" x",))], open_source(original), open_source(other))


def test_changed_answers_are_counted_in_both_directions():
    right, wrong, other = Answer((0,), True), Answer((1,), False), Answer((2,), False)
    assert summarize([right, wrong, wrong, right, other, wrong], [right, right, right, wrong, wrong, wrong]) == {
        "questions": 6,
        "accuracy": 2 / 6,
        "reference_accuracy": 3 / 6,
        "changed_answers": 4,
        "now_wrong": 2,
        "now_right": 1,
    }


def test_the_command(original, compressed, tmp_path):
    asked, text = ["--questions", written(tmp_path / "q.jsonl", RECORDS)], tmp_path / "text"
    text.write_text(tiny.PROSE)
    same = json.loads(output("eval", original, "--reference", original, *asked, "--limit", 20, "--json"))
    assert (same["questions"], same["changed_answers"]) == (20, 0) and "kl" not in same
    printed = output("eval", compressed, "--reference", original, *asked, "--text", text)
    assert all(label in printed for label in ("KL divergence", "In words", "of 24 questions", "Changed answers"))
    assert "reference" not in output("eval", compressed, *asked)
    for options, problem in [([], "nothing to score"), ([*asked, "--chunks", 2], "--chunks applies to --text")]:
        status, _, errors = command("eval", compressed, *options)
        assert status and problem in errors


@pytest.mark.parametrize(("length", "warns"), [(128, True), (129, False)])
def test_questions_too_short_to_meet_a_quantized_cache_get_a_warning(prepared, tmp_path, length, warns):
    source = open_source(prepared)
    records = ({"prompt": "~" * count, "completion": "~"} for count in range(120, 135))
    questions = read_questions(written(tmp_path / "all.jsonl", [*records]), None)
    (each,) = (each for each in encode_questions(questions, source) if each.length == length)
    path = written(tmp_path / "q.jsonl", [{"prompt": each.question.prompt, "completion": "~"}])
    status, _, errors = command("eval", prepared, "--questions", path, "--kv", "q4")
    assert (status, "do not show what --kv q4 loses" in " ".join(errors.split())) == (0, warns)
    logits = (taut.load(prepared, kv=kv).logits([*each.prompt, *each.choices[0][:-1]]) for kv in ("f16", "q4"))
    assert np.array_equal(*logits) == warns
