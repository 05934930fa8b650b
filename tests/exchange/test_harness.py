"""The `taut` model type of lm-evaluation-harness, against the harness's own `hf` type."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tiny
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from scheduling import FORGETFUL, save_forgetful

import taut
from taut.harness import TautLM

QUESTIONS = [
    {"text": f"Line {number} tells how", "choices": ["many ferries", "few", "few é"], "gold": number % 3}
    for number in range(6)
]


def ask(model, kind, *arguments):
    return getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments], disable_tqdm=True)


def test_it_answers_as_the_hf_type_does(original):
    assert get_model("taut") is TautLM
    ours, theirs = TautLM(str(original)), get_model("hf")(str(original), device="cpu", dtype="float32")
    greedy = taut.load(original).generate("abc", max_tokens=1)
    pairs = [(q["text"], f" {choice}") for q in QUESTIONS for choice in q["choices"]]
    pairs += [("", "No context"), (tiny.PROSE[:400], "cut from the left"), ("abc", greedy)]
    found, expected = (ask(model, "loglikelihood", *pairs) for model in (ours, theirs))
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    np.testing.assert_allclose(
        *(ask(m, "loglikelihood_rolling", (tiny.PROSE[:500],), ("a",)) for m in (ours, theirs)), rtol=1e-3
    )
    requests = [
        (tiny.PROSE[:300], {"until": ["\n"], "max_gen_toks": 5}),
        ("abc", {"until": "e", "do_sample": False, "max_gen_toks": 9, "num_beams": 1}),
    ]
    assert ask(ours, "generate_until", *requests) == ask(theirs, "generate_until", *requests)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    for messages, prompting in [(chat[:1], True), (chat, False)]:
        assert ours.apply_chat_template(messages, prompting) == theirs.apply_chat_template(messages, prompting)
    with pytest.raises(taut.InputError, match="the unknown dtype"):
        TautLM(str(original), dtype="float16")


@pytest.mark.slow
def test_the_command_runs_a_local_task(compressed, tmp_path):
    (tmp_path / "data.jsonl").write_text("".join(f"{json.dumps(question)}\n" for question in QUESTIONS))
    task = {
        "task": "ferries",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}},
    }
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "ferries.yaml").write_text(
        json.dumps(task | {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"})
    )
    line = [
        sys.executable,
        "-m",
        "taut.harness",
        "--model",
        "taut",
        "--model_args",
        f"pretrained={compressed},kv=q8,threads=1",
    ]
    line += ["--tasks", str(tmp_path / "ferries.yaml"), "--output_path", str(tmp_path / "results.json")]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | offline, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    scores = ask(
        TautLM(str(compressed), kv="q8"),
        "loglikelihood",
        *((q["text"], f" {c}") for q in QUESTIONS for c in q["choices"]),
    )
    right = np.array(scores)[:, 0].reshape(6, 3).argmax(axis=1) == [question["gold"] for question in QUESTIONS]
    (results,) = tmp_path.glob("results*.json")
    assert json.loads(results.read_text())["results"]["ferries"]["acc,none"] == pytest.approx(right.mean())


@pytest.mark.parametrize("name", FORGETFUL)
def test_choices_and_questions_share_their_context_through_snapshots(tmp_path, name):
    folder, examples = str(save_forgetful(name, tmp_path)), tiny.PROSE[:500]
    requests = [(examples + 60 * question, 150 * choice) for question in "abcd" for choice in "xyz"]
    model, fed = TautLM(folder), []
    forward = model._engine.forward
    model._engine.forward = lambda feed: fed.append(len(feed.tokens)) or forward(feed)
    assert ask(model, "loglikelihood", *requests)[-1:] == ask(TautLM(folder), "loglikelihood", requests[-1])
    assert sum(fed) <= 2 * 500 + 4 * 60 + 12 * 150
