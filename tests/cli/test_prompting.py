"""What `run` and `chat` make of standard input, of the model's sampling settings and of its reasoning."""

import inspect
import json
import re
import subprocess
import sys

import dialects
import pytest
import tiny
from commands import command, output

import taut
from taut.cli import generate


def answer(folder, text, **options):
    return taut.load(folder).chat([{"role": "user", "content": text}], max_tokens=12, **options) + "\n"


def run(folder, stdin):
    line = [sys.executable, "-m", "taut", "run", folder, "Why?", "--max-tokens", "12"]
    return subprocess.Popen(line, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_piped_text_comes_before_the_prompt(original):
    """The prompt is too long on purpose, since the error counts its tokens."""
    tokens = taut.load(original).encode([{"role": "user", "content": "n" * 200 + "\n\nWhy?"}])
    assert f"has {len(tokens)} tokens" in command("run", original, "Why?", given="\ufeff" + "n" * 200 + "\n")[2]
    found = output("run", original, "Why?", "--max-tokens", 12, "--temperature", 1, "--seed", 0, given="Notes")
    expected, swapped = (answer(original, text, temperature=1, seed=0) for text in ("Notes\n\nWhy?", "Why?\n\nNotes"))
    assert found == expected != swapped


def test_an_open_pipe_with_nothing_in_it_is_not_waited_for(original):
    with run(original, subprocess.PIPE) as process:
        assert process.wait(100) == 0 and process.stdout.read().decode() == answer(original, "Why?")
        assert b"sent nothing" in process.stderr.read()


def test_a_file_is_read_unless_a_shell_loop_is_part_way_through_it(original, tmp_path):
    (path := tmp_path / "lines").write_text("a\nb\n")
    with path.open("rb", buffering=0) as file:
        assert run(original, file).communicate()[0].decode() == answer(original, "a\nb\n\nWhy?") and file.tell() == 4
        file.seek(2)
        assert run(original, file).communicate()[0].decode() == answer(original, "Why?") and file.tell() == 2


def test_chat_samples_as_the_model_says_and_run_only_when_asked(original, copy):
    tiny.edit_json((folder := copy(original)) / "generation_config.json", do_sample=True, temperature=1.5)
    options, sampled = ["--seed", 1, "--max-tokens", 12], answer(folder, "Hi", temperature=1.5, seed=1)
    assert output("chat", folder, *options, given="Hi\n") == sampled
    assert output("run", folder, "Hi", "--recommended-sampling", *options) == sampled
    assert output("run", folder, "Hi", *options) == answer(folder, "Hi") != sampled


def test_reasoning_can_be_turned_off(original, copy):
    dialects.save(folder := copy(original), dialects.template(prompt=dialects.THINKING))
    expected = answer(folder, "Hi", chat_template_kwargs={"enable_thinking": False})
    assert output("run", folder, "Hi", "--no-think", "--max-tokens", 12) == expected != answer(folder, "Hi")
    assert output("chat", folder, "--no-think", "--max-tokens", 12, given="Hi\n") == expected
    status, _, said = command("run", folder, "Hi", "--no-think", "--raw")
    assert status == 1 and "--no-think needs the chat template" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "Hi", "json_schema": "{'a': 1}"}, "--json-schema is not valid JSON"),
        ({"prompt": "Hi", "json_schema": "absent"}, "'absent', which is neither a file nor"),
        ({"prompt": "Hi", "json_schema": "null"}, "null holds null"),
        ({"prompts": "blank"}, "blank has no prompts"),
        ({"prompts": "long"}, "long, line 3: The prompt has"),
        ({"prompts": "absent"}, "Cannot read absent"),
        ({"prompts": "cut"}, "cut, line 2 is not valid JSON"),
        ({"prompts": "other.jsonl"}, 'other.jsonl, line 1 is .*question.* either a "prompt"'),
        ({"prompts": "turns", "raw": True}, "turns, line 1 has messages, which cannot be used with --raw"),
    ],
)
def test_a_bad_schema_or_file_of_prompts_is_named(original, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    files = {"null": "null", "blank": " \n", "long": "Hi\n\n" + "a" * 200, "cut": '{"prompt": "Hi"}\n{"prompt": "H'}
    files |= {"other.jsonl": '{"question": "Hi"}', "turns": '{"messages": [{"role": "user", "content": "Hi"}]}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    defaults = {name: each.default for name, each in inspect.signature(generate.run).parameters.items()}
    with pytest.raises(taut.InputError, match=message):
        generate.run(**defaults | {"folder": str(original)} | options)
    assert not capsys.readouterr().out


def test_prompts_may_be_json_lines_whose_fields_are_kept(original):
    asked = [{"id": 7, "prompt": "Two\nlines", "seed": 1}, {"messages": [{"role": "user", "content": "Hi"}]}]
    given = "".join(json.dumps(line) + "\r" for line in asked)
    status, printed, said = command("run", original, "--prompts", "-", "--max-tokens", 12, given=given)
    assert status == 0 and "sets seed, which taut only copies" in said
    for line, fields, text in zip(printed.splitlines(), asked, ["Two\nlines", "Hi"], strict=True):
        assert json.loads(line).items() > (fields | {"reply": answer(original, text)[:-1]}).items()


def test_piped_text_goes_before_each_prompt_of_a_file(original, tmp_path):
    (tmp_path / "questions").write_text("Who?\r\n\r\nWhy?\r\n", "utf-16")
    printed = output("run", original, "--prompts", tmp_path / "questions", "--max-tokens", 12, given="Notes\n")
    replies = [json.loads(line)["reply"] + "\n" for line in printed.splitlines()]
    assert replies == [answer(original, f"Notes\n\n{question}") for question in ("Who?", "Why?")]


def test_a_plain_run_imports_nothing_of_the_server_of_grammars_or_of_other_models(original):
    line = [sys.executable, "-X", "importtime", "-m", "taut", "run", original, "Hi", "--max-tokens", "1"]
    imported = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stderr
    assert "scheduler" in imported and not re.search("llguidance|prometheus|fastapi", imported)
    assert not re.search(r"ggml\.\w|recurrent|gguf\.(families|reader)|architectures\.(gemma|mamba2|deepseek)", imported)
