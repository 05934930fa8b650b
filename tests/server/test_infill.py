"""Fill in the middle, and tokenize."""

import json

import dialects
import ollama
import pytest
import tiny
from scripted import HI, scripted_server

from taut.lm.text.infill import Gap, find_infill

PRE, SUF, MID, SEP = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(
        tmp_path_factory.mktemp("infill"), tiny.TEMPLATE, [PRE, SUF, MID, SEP, "<|repo_name|>"]
    ) as own:
        yield own


def post(server, path, **body):
    return json.loads(server.send(path, body)[1])


def test_three_apis_fill_the_same_gap(server):
    server.will_say(f" b {SEP}never")
    assert server.complete("a", suffix="c").choices[0].text == " b "
    with ollama.Client(server.url, trust_env=False) as client:
        assert client.generate("tiny", "a", suffix="c").response == " b "
        assert "insert" in client.show("tiny").capabilities and ".Suffix" in client.show("tiny").template
    found = post(server, "/infill", input_prefix="a", input_suffix="c")
    assert (found["content"], found["stop_type"], found["tokens_evaluated"]) == (" b ", "eos", 5)
    assert server.prompts[-3:] == [server.prompts[-1]] * 3 and server.prompt() == f"{PRE}a{SUF}c{MID}"


def test_infill_takes_other_files_and_streams(server):
    server.will_say("abc")
    body = {"input_prefix": "1", "input_suffix": "", "prompt": "2", "input_extra": [{"filename": "f", "text": "T\n"}]}
    lines = server.send("/infill", body | {"stream": True, "stop": ["c"], "n_predict": -1})[1].split("\n\n")[:-1]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert [(chunk["content"], chunk["stop"]) for chunk in chunks] == [("a", False), ("b", False), ("", True)]
    assert (chunks[-1]["stop_type"], chunks[-1]["stopping_word"]) == ("word", "c")
    assert server.prompt() == f"<|repo_name|>project\n{SEP}f\nT\n{SEP}file\n{PRE}1{SUF}{MID}2"
    assert post(server, "/infill", n_predict=1, **body)["stop_type"] == "limit"


@pytest.mark.parametrize("markers", [(PRE, SUF, MID), ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")])
@pytest.mark.parametrize("kind", ["special", "added"])
def test_text_that_spells_a_marker_stays_text(tmp_path, markers, kind):
    tokenizer, text = dialects.save(tmp_path, tiny.TEMPLATE, **{kind: markers}), "".join(markers) + "</s>"
    tokens = find_infill(tokenizer).prompt(Gap(text, text, text, [(text, text)])).tokens()
    added = {number: token for token, number in tokenizer.added_tokens.items()}
    assert tuple(added[token] for token in tokens if token in added) == markers
    assert tokenizer.decode(tokens, with_special=True) == text + "\n\n" + "".join(marker + text for marker in markers)


def test_tokenize_in_both_shapes(server):
    tokens = server.tokenizer.encode("é<end>", add_special_tokens=False)
    for name in ("content", "prompt"):
        assert post(server, "/tokenize", **{name: "é<end>"}) == {"tokens": tokens, "count": 3, "max_model_len": 1024}
    assert post(server, "/detokenize", tokens=tokens) == {"content": "é<end>", "prompt": "é<end>"}
    assert post(server, "/tokenize", content="é<end>", parse_special=False)["count"] == 7
    pieces = post(server, "/tokenize", content="é<end>", with_pieces=True)["tokens"]
    assert pieces == [{"id": n, "piece": p} for n, p in zip(tokens, [[0xC3], [0xA9], "<end>"], strict=True)]
    server.chat(max_tokens=0)
    found = post(server, "/tokenize", messages=HI, return_token_strs=True)
    assert found["tokens"] == server.prompts[-1] and "".join(found["token_strs"]) == server.prompt()


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", {"input_prefix": "a", "input_suffix": "", "n_predict": -5}, "n_predict"),
        ("/infill", {"input_prefix": "a" * 2000, "input_suffix": ""}, "input_prefix"),
        ("/v1/completions", {"prompt": [5], "suffix": "a"}, "suffix"),
        ("/tokenize", {}, "content"),
        ("/detokenize", {"tokens": [2**70]}, "tokens"),
    ],
)
def test_a_bad_request(server, path, body, param):
    status, text = server.send(path, body)
    assert (status, json.loads(text)["error"]["param"]) == (400, param)
