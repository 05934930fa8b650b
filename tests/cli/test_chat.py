"""The chat, as someone at a real terminal uses it, and the options that came with it."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import dialects
import pytest
import tiny
from commands import command, output
from scripted import script

import taut
from taut.cli import chat_file
from taut.cli.chat_conversation import Conversation
from taut.cli.chat_output import print_reply

GOLDEN = Path(__file__).parents[1] / "golden" / "chat-v1.jsonl"
READY = b"\x1b[?2004h"  # The prompt turns bracketed paste on.
# The terminal becomes the controlling one, so that Ctrl-C is a signal.
START = "import os, runpy; os.login_tty(os.dup(0)); runpy.run_module('taut', run_name='__main__')"
on_a_terminal = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals")


class Screen:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, b""

    def until(self, marker):
        while marker not in self.unread:
            assert select.select([self.descriptor], [], [], 100)[0], self.unread
            self.unread += os.read(self.descriptor, 4096)
        before, _, self.unread = self.unread.partition(marker)
        return before.decode(errors="replace")

    def press(self, keys, until=READY):
        os.write(self.descriptor, keys.encode())
        return self.until(until)


@contextlib.contextmanager
def chatting(home, *arguments, leave="\x04"):
    ours, theirs = os.openpty()
    environment = os.environ | {"TAUT_HOME": str(home), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    line = [sys.executable, "-c", START, *map(str, arguments), "--threads", "1"]
    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, cwd=home, env=environment) as process:
        os.close(theirs)
        try:
            screen = Screen(ours)
            screen.opening = screen.until(READY)
            yield screen
            screen.press(leave, until=b"\x1b[?2004l")
            with contextlib.suppress(OSError):
                while os.read(ours, 4096):
                    pass
            assert process.wait(200) == 0
        finally:
            process.kill()
            os.close(ours)


def said(path, role="user"):
    return [message["content"] for message in chat_file.load(path) if message["role"] == role]


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Save a model that never ends a reply, and has room to go on for minutes. It writes only visible ASCII."""
    folder = tiny.save(tiny.build(max_position_embeddings=1_000_000), tmp_path_factory.mktemp("endless"))
    tiny.edit_json(folder / "generation_config.json", suppress_tokens=[0, 1, 2, *range(97, tiny.VOCABULARY)])
    return folder


@on_a_terminal
def test_each_way_to_enter_several_lines_sends_one_message_and_the_history_keeps_it(endless, tmp_path):
    entries = {
        "\x1b[200~pasted\r/bye\rlines\x1b[201~\r": "pasted\n/bye\nlines",
        "not\rmarked\r": "not\nmarked",
        "alt\x1b\rcontrol\nend\r": "alt\ncontrol\nend",
        '\x1b[200~"""A docstring."""\rpass\x1b[201~\r': '"""A docstring."""\npass',
        "/usr/bin is?\r": "/usr/bin is?",
        " /clear\r": "/clear",
    }
    with chatting(tmp_path, "run", endless, "--max-tokens", 4, leave="/bye\r") as screen:
        screen.press("discarded", until=b"discarded")
        screen.press("\x03")
        for keys in entries:
            screen.press(keys)
        screen.press('"""quoted\r', until=b"...")
        screen.press('text"""\r')
        assert "Did you mean /save?" in screen.press("/sav first\r")
        assert "/bye takes nothing after it" in screen.press("/bye now\r")
        screen.press("/sa\t", until=b"ve")
        screen.press(" first\r")
    assert said(tmp_path / "first.jsonl") == [*entries.values(), "quoted\ntext"]
    assert (tmp_path / "history").stat().st_mode & 0o777 == 0o600
    with chatting(tmp_path, "chat", endless, "--max-tokens", 4) as screen:
        screen.press("\x12marked", until=b"not")  # Ctrl-R searches, and the first Enter takes what it found.
        screen.press("\r\r")
        screen.press("/save second\r")
    assert said(tmp_path / "second.jsonl") == ["not\nmarked"]


@on_a_terminal
def test_commands_change_what_the_model_is_given(endless, tmp_path):
    model, saved = taut.load(endless), tmp_path / "saved.jsonl"
    with chatting(tmp_path, "run", endless, "--no-history", "--max-tokens", 9) as screen:
        assert "/save FILE" in screen.press("/help\r")
        assert "Cannot read absent.jsonl: there is no such file. Give one from /save" in screen.press("/load absent\r")
        assert "Error: top_p is 2" in screen.press("/set top_p 2\r")
        assert "Loaded 4 messages" in screen.press(f"/load {GOLDEN}\r")
        screen.press("/set parameter num_predict 5\r")
        assert "Cut short by --max-tokens, which is 5" in screen.press("More\r")
        screen.press("/save saved\r")
        asked = [*chat_file.load(GOLDEN), {"role": "user", "content": "More"}]
        assert chat_file.load(saved) == [*asked, {"role": "assistant", "content": model.chat(asked, max_tokens=5)}]
        for keys in ("/clear\r", "/system Be kind.\r", "Hi\r"):
            screen.press(keys)
        for answer, expected in [("n", "Be brief."), ("y", "Be kind.")]:
            screen.press("/save saved\r")
            screen.press(f"{answer}\r")
            assert said(saved, "system") == [expected]
    assert said(saved) == ["Hi"] and not (tmp_path / "history").exists()


@on_a_terminal
def test_ctrl_c_stops_a_reply_and_keeps_its_cache(endless, tmp_path):
    (tmp_path / "history").mkdir()
    with chatting(tmp_path, "run", endless, "--verbose") as screen:
        assert "Load " in screen.opening
        screen.press("Go on\r", until=b"is not kept.\r\n")
        while len(screen.unread) <= 600:  # A chat has no limit of 512 tokens.
            screen.unread += os.read(screen.descriptor, 4096)
        assert "[Stopped.]" in screen.press("\x03")
        screen.press("/set max_tokens 1\r")
        assert int(re.search(r"([\d,]+) cached", screen.press("More\r"))[1].replace(",", "")) > 600


def test_the_oldest_turns_make_room_and_the_rest_keep_their_cache(original, capsys):
    conversation, lengths = Conversation(taut.load(original), "Rules", {"max_tokens": 10}), []
    for number in range(8):
        reply = conversation.ask(f"Q{number}", lambda: False)
        "".join(reply)
        conversation.add(f"Q{number}", "A")
        lengths.append(reply.stats.prompt_tokens)
        if lengths[-1] > min(lengths[-2:]):
            assert reply.stats.cached_tokens >= lengths[-2] and not capsys.readouterr().err
        elif number:
            seen = [{"role": "system", "content": "Rules"}, *conversation.turns[-3:-1][1:]]
            assert f"of its {2 * number + 1} messages" in capsys.readouterr().err
            assert len(conversation.model.encode(seen)) <= lengths[-1] <= 80
    assert max(lengths) <= 150 and lengths != sorted(lengths) and len(conversation.turns) == 16
    with pytest.raises(taut.InputError, match="leaves no room"):
        conversation.ask("long " * 40, lambda: False)


def test_reasoning_is_dimmed_and_is_no_part_of_the_answer(original, copy, capsys, monkeypatch):
    tokenizer = dialects.save(folder := copy(original), dialects.template(prompt=dialects.THINKING))
    model = taut.load(folder)
    script(model._engine, tokenizer.encode("<think>\nHm\x1b\n</think>\n\nYes", add_special_tokens=False))
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert print_reply(Conversation(model, None, {}).ask("Hi", lambda: False)) == "Yes"
    printed = capsys.readouterr().out
    assert "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[0m", printed)) == "[Reasoning]Hm\ufffd[End of reasoning]"
    assert printed.endswith("\n\nYes\n")


def test_a_saved_conversation_loads_and_is_a_file_of_prompts(endless, tmp_path):
    messages = chat_file.load(GOLDEN)
    assert [message["content"] for message in messages] == ["Be brief.", "Two\nlines", "Größe", "Why?", "Because."]
    chat_file.save(path := tmp_path / "again.jsonl", messages)
    assert json.loads(path.read_bytes()) == json.loads(GOLDEN.read_bytes())
    path.write_text(output("run", endless, "--prompts", GOLDEN, "--max-tokens", 5))
    answer = {"role": "assistant", "content": taut.load(endless).chat(messages[:-1], max_tokens=5)}
    assert chat_file.load(path) == [*messages[:-1], answer]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": "b"}', "is not one JSON object"),
        ('{"taut_chat": 2, "messages": []}', "has version 2"),
        ('{"messages": []}', "holds no messages"),
        ('{"messages": [{"role": "user"}]}', "Message 1 of"),
        ('[{"role": "System", "content": "a"}]', "has the role 'System'"),
        ('{"prompt": "a", "reply": 3}', "Message 2 of"),
    ],
)
def test_a_bad_conversation_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(taut.InputError, match=message):
        chat_file.load(path)


def test_piped_text_alone_is_one_prompt_and_verbose_counts_its_tokens(endless):
    model, asked = taut.load(endless, draft=endless), [{"role": "user", "content": "a\nb\n"}]
    reply = model.stream(asked, max_tokens=9)
    expected, stats = "".join(reply), reply.stats
    assert stats.reply_tokens == 9 and 0 < stats.accepted_tokens <= stats.draft_tokens
    status, printed, notes = command("run", endless, "--verbose", "--max-tokens", 9, "--draft", endless, given="a\nb\n")
    assert (status, printed) == (0, expected + "\n")
    assert re.search(
        rf"Load .*\nPrompt +{len(model.encode(asked))} tokens: 0 cached.*\nReply +9 tokens.*\nDraft", notes
    )
    status, _, notes = command("run", endless)
    assert status == 1 and "standard input is empty" in notes


def test_a_model_that_cannot_chat_asks_for_a_prompt(original, copy):
    (folder := copy(original)).joinpath("chat_template.jinja").unlink(missing_ok=True)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=None)
    status, _, notes = command("chat", folder)
    assert status == 1 and "Give `taut run` a PROMPT" in notes


def test_the_format_is_json_or_a_schema(original):
    assert output("run", original, "Hi", "--format", "json", "--max-tokens", 5).lstrip().startswith("{")
    assert output("run", original, "Hi", "--format", '{"const": [7]}').replace(" ", "") == "[7]\n"
    status, _, notes = command("run", original, "Hi", "--format", "json", "--json-schema", "{}")
    assert status == 1 and "Give only one" in notes
