"""Run a chat on a terminal, and its commands."""

import difflib
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from taut.cli import chat_file
from taut.cli.chat_conversation import Conversation
from taut.cli.chat_input import Terminal, unquoted
from taut.cli.chat_options import SAMPLING, Settings, read_format
from taut.cli.chat_output import note_ending, note_stats, print_reply
from taut.errors import InputError, TautError
from taut.lm.model import Model
from taut.report.terminal import note
from taut.system.ctrl_c import calling_on_ctrl_c
from taut.system.streams import is_terminal

_HELP = '''\
/system [TEXT]   Show or set the system prompt. "" removes it.
/set SETTING     Change a setting: think, nothink, verbose, quiet, format json|FILE, noformat,
                 or a number, as in /set temperature 0.7.
/save FILE       Save the conversation.
/load FILE       Continue a saved conversation.
/clear           Forget the conversation. The system prompt stays.
/help            Show this.
/bye             Leave, as Ctrl-D does.

Enter sends a message, and pasted lines are one message. For a new line, press Alt-Enter or Ctrl-J,
or put """ before and after the text. Ctrl-C stops a reply. Up and Ctrl-R find earlier input,
and Tab completes a command.'''
_COMMAND = re.compile(r"(/[A-Za-z?]*)(?:\s+(.*))?", re.DOTALL)
_LEAVING = ("/bye", "/exit", "/quit")
_NUMBERS = ("max_tokens", *SAMPLING)
_SETTINGS = ("think", "nothink", "verbose", "quiet", "format", "noformat", "system", *_NUMBERS)
_OLLAMA_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_QUOTED_CHARACTERS = 300


class Chat:
    def __init__(self, model: Model, settings: Settings, options: dict[str, Any]) -> None:
        self._conversation, self._verbose = Conversation(model, settings.system, options), settings.verbose
        self._conversation.check(options)
        self._commands: dict[str, Callable[[str], None]] = {
            "/system": self._system,
            "/set": self._set,
            "/save": self._save,
            "/load": self._load,
            "/clear": self._clear,
            "/help": lambda _: note(_HELP),
            "/?": lambda _: note(_HELP),
        }
        completions = [*self._commands, "/bye"]
        self._terminal = Terminal(completions, _SETTINGS, keeps_history=not settings.no_history)
        self._is_replying = self._is_stopped = False

    def run(self) -> None:
        with calling_on_ctrl_c(self._on_ctrl_c):
            while True:
                try:
                    entry = self._terminal.read()
                    if entry is None or entry.rstrip() in _LEAVING:
                        return
                    self._obey(entry.rstrip())
                except TautError as problem:
                    note(f"Error: {problem}")
                except KeyboardInterrupt:
                    note("[Stopped.]")

    def _on_ctrl_c(self) -> None:
        """Stop a reply between two steps. An exception would cost the KV cache of the whole conversation."""
        if not self._is_replying:
            raise KeyboardInterrupt
        self._is_stopped = True

    def _obey(self, entry: str) -> None:
        match = _COMMAND.fullmatch(entry)
        if match and match[1] in self._commands:
            self._commands[match[1]](match[2] or "")
        elif match and match[1] in _LEAVING:
            raise InputError(f"{match[1]} takes nothing after it, and has {match[2]!r:.40}. Type it alone.")
        elif match and (match[1] == "/" or not os.path.lexists(match[1])):  # A path such as /etc starts a message.
            close = difflib.get_close_matches(match[1].lower(), [*self._commands, *_LEAVING], 1)
            advice = f"Did you mean {close[0]}?" if close else "/help lists them."
            note(f"{match[1]} is not a command. {advice} To send it to the model, put a space before it.")
        elif (text := unquoted(entry.removeprefix(" ") if entry.startswith(" /") else entry)).strip():
            self._answer(text)

    def _answer(self, text: str) -> None:
        conversation, self._is_stopped = self._conversation, False
        reply = conversation.ask(text, lambda: self._is_stopped)
        try:
            self._is_replying = True
            answer = print_reply(reply)
        finally:
            self._is_replying = False
        if answer or not self._is_stopped:
            conversation.add(text, answer)
        if self._is_stopped:
            note("[Stopped.]" if answer else "[Stopped before any answer, so your message is forgotten.]")
        note_ending(reply, conversation.options, conversation.model.context_length)
        if self._verbose:
            note_stats(reply)
        if is_terminal(sys.stdout):
            print()

    def _system(self, text: str) -> None:
        conversation = self._conversation
        if not text:
            note("There is no system prompt." if conversation.system is None else conversation.system)
            return
        earlier, conversation.system = conversation.system, None if text == '""' else unquoted(text) or None
        try:
            conversation.check(conversation.options)
        except TautError:
            conversation.system = earlier
            raise
        note("Removed the system prompt." if conversation.system is None else "Set the system prompt.")

    def _set(self, text: str) -> None:
        name, value = [*text.removeprefix("parameter ").split(maxsplit=1), "", ""][:2]
        name, options = _OLLAMA_NAMES.get(name, name), {**self._conversation.options}
        if name == "system":
            return self._system(value)
        if name in ("verbose", "quiet") and not value:
            self._verbose = name == "verbose"
        elif name in ("think", "nothink"):
            options["reasoning_effort"] = "none" if name == "nothink" else value or "medium"
        elif name == "format" and value:
            options["json_schema"] = read_format("The format", value)
        elif name == "noformat" and not value:
            options.pop("json_schema", None)
        elif name in _NUMBERS:
            options[name] = _number(name, value)
        else:
            raise InputError(f"/set cannot use {text!r:.60}. Give one of {', '.join(_SETTINGS)}; /help has examples.")
        self._conversation.check(options)
        self._conversation.options = options
        note(f"Set {name} {value}".rstrip() + ".")

    def _save(self, name: str) -> None:
        conversation, path = self._conversation, chat_file.path_of("/save", name)
        if not conversation.turns:
            raise InputError("There is no conversation to save yet. Send a message first.")
        if os.path.isfile(path) and not self._terminal.confirms(f"Replace {path}?"):  # noqa: PTH113
            note("Nothing was saved.")
            return
        chat_file.save(path, conversation.with_system(conversation.turns))
        note(f"Saved {len(conversation.turns)} messages to {path}.")

    def _load(self, name: str) -> None:
        conversation, path = self._conversation, chat_file.path_of("/load", name)
        if not os.path.lexists(path):  # In Ollama, /load takes a model.
            raise InputError(
                f"Cannot read {path}: there is no such file. Give one from /save. For another model, leave the chat."
            )
        messages = chat_file.load(path)
        has_system = messages[0]["role"] == "system"
        if conversation.system is not None and not has_system:
            note("The file has no system prompt, so the present one stays.")
        conversation.system = messages.pop(0)["content"] if has_system else conversation.system
        conversation.restart(messages)
        note(f"Loaded {len(messages)} messages from {path}.")
        for message in messages[-2:]:
            text = message["content"]
            note(f"{message['role']}: {text[:_QUOTED_CHARACTERS]}{' ...' * (len(text) > _QUOTED_CHARACTERS)}")

    def _clear(self, rest: str) -> None:
        if rest:
            raise InputError(f"/clear takes nothing after it, and has {rest!r:.40}. Type it alone.")
        self._conversation.restart([])
        note("Cleared the conversation.")


def _number(name: str, text: str) -> float:
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        raise InputError(f"{name} is {text!r:.40}; give a number.") from None
