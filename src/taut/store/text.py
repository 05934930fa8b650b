"""Read text and JSON files, with the encodings and line ends that people's editors use."""

import codecs
import html
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from taut.errors import InputError, ModelError, TautError

FETCH_AGAIN = "Download or copy the model again."
_MOST_MODEL_TEXT_BYTES = 250_000_000  # The largest tokenizers have 35 MB.
_PEEKED_CHARACTERS = 4_000_000  # This is enough for the first record of a data set.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_start(path: Path, advice: str) -> bytes:
    """Return a binary file's first bytes, and refuse a Git LFS pointer. `advice` ends the error of a failed read."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as problem:
        raise ModelError(f"Cannot read {path}: {problem.strerror}. {advice}") from None
    refuse_lfs_pointer(path, start)
    return start


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")


def read_text(path: Path, error: type[TautError] = InputError) -> str:
    """Read a text file in the encoding that its byte-order mark names, or UTF-8. Every line end becomes a newline."""
    advice = FETCH_AGAIN if error is ModelError else "Give a text file saved as UTF-8."
    try:
        if error is ModelError and (size := path.stat().st_size) > _MOST_MODEL_TEXT_BYTES:
            raise error(f"{path} has {size:,} bytes, and the limit is {_MOST_MODEL_TEXT_BYTES:,}. {advice}")
        data = path.read_bytes()
    except OSError as problem:
        raise error(f"Cannot read {path}: {problem.strerror}. {advice}") from None
    refuse_lfs_pointer(path, data)
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError as problem:
        raise error(f"{path} is not UTF-8 text: byte {problem.start} cannot be decoded. {advice}") from None
    if "\0" in text:
        raise error(f"{path} is not UTF-8 text: it holds zero bytes. {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(start: bytes) -> str:
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")


class TextStream:
    """A text file that is too large to hold, or a pipe. It decodes as `read_text` does, and errors name the line."""

    def __init__(self, file: io.BufferedReader, path: Path, advice: str) -> None:
        self.path, self._advice = path, advice
        self.lines_read = 0
        start = file.peek(64)
        refuse_lfs_pointer(path, start)
        self._file = io.TextIOWrapper(file, _encoding_of(start), errors="surrogateescape")
        self._start = self._decoded(self._file.read, _PEEKED_CHARACTERS)
        self._unread = io.StringIO(self._start, newline="\n")

    def close(self) -> None:
        self._file.close()

    def peek(self) -> str:
        """Return the start of the text, however much has been read."""
        return self._start

    def read(self, characters: int) -> str:
        return self._checked(self._unread.read(characters) or self._decoded(self._file.read, characters))

    def read_line(self, most_characters: int = -1) -> str:
        line = self._unread.readline(most_characters)
        if not line.endswith("\n") and len(line) != most_characters:
            line += self._decoded(self._file.readline, max(-1, most_characters - len(line)))
        return self._checked(line)

    def _decoded(self, read: Callable[[int], str], characters: int) -> str:
        try:
            return read(characters)
        except UnicodeError as problem:
            raise InputError(
                f"{self.path} is damaged after line {self.lines_read} ({problem}). {self._advice}"
            ) from None

    def _checked(self, text: str) -> str:
        place, reason = text.find("\0"), "it holds zero bytes"
        try:
            text.encode()
        except UnicodeEncodeError as problem:
            place, reason = problem.start, f"the byte {ord(text[problem.start]) & 0xFF:#x} cannot be decoded"
        if place >= 0:
            line = self.lines_read + text.count("\n", 0, place) + 1
            raise InputError(f"{self.path}, line {line}, is not UTF-8 text: {reason}. {self._advice}")
        self.lines_read += text.count("\n")
        return text


def parse_object(text: str | bytes, what: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise ModelError(f"{what} is not valid JSON ({problem}). {FETCH_AGAIN}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{what} holds a {type(value).__name__} where a JSON object belongs. {FETCH_AGAIN}")
    return value


def read_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read one of a model's JSON files. An optional one that does not exist reads as empty."""
    if optional and not path.exists() and not path.is_symlink():
        return {}
    return parse_object(read_text(path, ModelError), path)


def as_markdown_text(text: str) -> str:
    """Escape a name from the user, so that it cannot become Markdown or HTML."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"([\\`*_\[\]|!])", r"\\\1", html.escape(printable, quote=False))
