"""Text and JSON files, as people's editors save them."""

import codecs
import html
import json
import re
from pathlib import Path
from typing import Any

from taut.errors import InputError, ModelError, TautError

FETCH_AGAIN = "Download or copy the model again."
_MOST_MODEL_TEXT_BYTES = 250_000_000  # The largest tokenizers have 35 MB.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")


def read_text(path: Path, error: type[TautError] = InputError) -> str:
    """Follows a byte-order mark, and turns every line end into a newline."""
    advice = FETCH_AGAIN if error is ModelError else "Give a text file saved as UTF-8."
    try:
        if error is ModelError and (size := path.stat().st_size) > _MOST_MODEL_TEXT_BYTES:
            raise error(f"{path} has {size:,} bytes, and the limit is {_MOST_MODEL_TEXT_BYTES:,}. {advice}")
        data = path.read_bytes()
    except OSError as problem:
        raise error(f"Cannot read {path}: {problem.strerror}. {advice}") from None
    refuse_lfs_pointer(path, data)
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as problem:
        raise error(f"{path} is not UTF-8 text: byte {problem.start} cannot be decoded. {advice}") from None
    if "\0" in text:
        raise error(f"{path} is not UTF-8 text: it holds zero bytes. {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_object(text: str | bytes, what: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise ModelError(f"{what} is not valid JSON ({problem}). {FETCH_AGAIN}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{what} holds a {type(value).__name__} where a JSON object belongs. {FETCH_AGAIN}")
    return value


def read_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """A model's JSON file; an optional one that does not exist reads as empty."""
    if optional and not path.exists() and not path.is_symlink():
        return {}
    return parse_object(read_text(path, ModelError), path)


def as_markdown_text(text: str) -> str:
    """A name from the user must not become Markdown or HTML."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"([\\`*_\[\]|!])", r"\\\1", html.escape(printable, quote=False))
