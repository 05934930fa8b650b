"""Read the messages of a chat from a terminal, with editing, completion and a history."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from taut.report.terminal import note
from taut.system.data_folder import user_data_folder

QUOTES = '"""'
_OPENS_QUOTES = re.compile(rf"(/[\w ]+ )?{QUOTES}")


def unquoted(text: str) -> str:
    """Remove triple quotes that enclose the whole text. A pasted program that only starts with some keeps them."""
    is_enclosed = text.startswith(QUOTES) and text.endswith(QUOTES) and text.count(QUOTES) == 2
    return text[len(QUOTES) : -len(QUOTES)].strip("\n") if is_enclosed else text


class _PrivateHistory(FileHistory):
    """Only its owner can read this history. If it cannot be written, the chat says so and goes on."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self._is_written, self.problem = True, ""

    def load_history_strings(self) -> list[str]:
        try:
            return [*super().load_history_strings()]
        except OSError:  # The first attempt to write it reports the problem.
            return []

    def store_string(self, string: str) -> None:
        if self._is_written:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch(0o600)
                super().store_string(string.encode(errors="replace").decode())
            except OSError as problem:
                self._is_written = False
                self.problem = f"Cannot write {self._path}: {problem.strerror}. This chat's input is not kept."


class _Commands(Completer):
    def __init__(self, commands: Sequence[str], settings: Sequence[str]) -> None:
        self._commands, self._settings = commands, settings

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        command, space, name = typed.partition(" ")
        if space and command in ("/save", "/load"):
            yield from PathCompleter(expanduser=True).get_completions(Document(name), complete_event)
        elif space and command == "/set":
            yield from (Completion(word, -len(name)) for word in self._settings if word.startswith(name))
        elif typed.startswith("/"):
            yield from (Completion(word, -len(typed)) for word in self._commands if word.startswith(typed))


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        text = event.current_buffer.text
        # Where a terminal does not mark pasted text, more of it is already waiting behind each of its line ends.
        is_pasted = any(press.key != Keys.CPRResponse for press in event.app.key_processor.input_queue)
        if is_pasted or (_OPENS_QUOTES.match(text) and text.count(QUOTES) == 1):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    @keys.add("c-j")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class Terminal:
    def __init__(self, commands: Sequence[str], settings: Sequence[str], *, keeps_history: bool) -> None:
        self._file = _PrivateHistory(user_data_folder() / "history") if keeps_history else None
        self._output = create_output(always_prefer_tty=True)
        history: History = self._file or InMemoryHistory()
        self._session = PromptSession[str](
            ">>> ",
            multiline=True,
            prompt_continuation=lambda width, line, wraps: "" if wraps else "... ",
            placeholder=lambda: [] if is_searching() else [("fg:ansibrightblack", "Send a message, or /help")],
            history=history,
            completer=_Commands(commands, settings),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            key_bindings=_key_bindings(),
            enable_suspend=True,
            output=self._output,
        )

    def read(self) -> str | None:
        """Return the next entry, or None after Ctrl-D. Ctrl-C discards what was typed."""
        try:
            return self._session.prompt(handle_sigint=False)
        except EOFError:
            return None
        except KeyboardInterrupt:
            if not self._session.default_buffer.text:
                note("To leave, press Ctrl-D or type /bye.")
            return ""
        finally:
            if self._file and self._file.problem:
                note(self._file.problem)
                self._file.problem = ""

    def confirms(self, question: str) -> bool:
        try:
            answer = PromptSession[str](output=self._output).prompt(f"{question} [y/N] ", handle_sigint=False)
        except EOFError:
            return False
        return answer.strip().lower() in ("y", "yes")
