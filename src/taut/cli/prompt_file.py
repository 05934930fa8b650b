"""Read the file of `taut run --prompts`, which has a prompt on each line, as plain text or as JSON."""

import json
import warnings
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taut.errors import InputError, TautWarning
from taut.lm.model import Options
from taut.lm.text.chat import Messages
from taut.lm.text.media import attachments
from taut.store.hub import as_path
from taut.store.text import TextStream

_MOST_CHARACTERS = 64_000_000
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PROMPT_KEYS = {"prompt", "messages"}
_OPTION_KEYS = {*Options.__annotations__, "system", "tools", "response_format", "max_completion_tokens", "model", "n"}
_ADVICE = "Give a text file saved as UTF-8."
_EXPECTED = 'Give one JSON object on each line, with either a "prompt" of text or a list of "messages".'


@dataclass(frozen=True)
class Line:
    name: str  # An error refers to the line by this.
    fields: dict[str, Any]

    @property
    def prompt(self) -> str | Messages:
        return self.fields["prompt" if "prompt" in self.fields else "messages"]  # type: ignore[no-any-return]

    def answered(self, reply: str, finish_reason: str | None) -> str:
        """Return the line of output."""
        return json.dumps(self.fields | {"reply": reply, "finish_reason": finish_reason})


def read_prompts(path: str) -> list[Line]:
    """Return the lines that are not blank. The file's name or its first line says whether they are JSON."""
    name = "Standard input" if path == "-" else path
    numbered = enumerate(_read(path, name).split("\n"), 1)
    texts = {f"{name}, line {number}": text for number, text in numbered if text.strip()}
    if not texts:
        raise InputError(f"{name} has no prompts. Give one on each line.")
    if not (path.lower().endswith(_JSON_SUFFIXES) or _is_request(next(iter(texts.values())))):
        return [Line(place, {"prompt": text}) for place, text in texts.items()]
    lines = [_parse(place, text) for place, text in texts.items()]
    keys = {key for line in lines for key in line.fields}
    if unused := ", ".join(sorted(keys & _OPTION_KEYS)):
        message = f"{name} sets {unused}, which taut only copies to the output. Give options on the command line."
        warnings.warn(message, TautWarning, stacklevel=1)
    if media := ", ".join(sorted({key for line in lines for key in attachments(line.fields)})):
        message = f"{name} has {media}, which taut only copies to the output, since it takes only text."
        warnings.warn(message, TautWarning, stacklevel=1)
    if replaced := " and ".join(sorted(keys & {"reply", "finish_reason"})):
        warnings.warn(f"{name} already has {replaced}, which the output replaces.", TautWarning, stacklevel=1)
    return lines


def _read(path: str, name: str) -> str:
    try:
        with (
            open(0, "rb", closefd=False) if path == "-" else as_path("--prompts", path).open("rb") as file,
            closing(TextStream(file, Path(name), _ADVICE)) as stream,
        ):
            text = stream.read(_MOST_CHARACTERS)  # This returns only the start, which the stream has read ahead.
            text += stream.read(_MOST_CHARACTERS + 1 - len(text))
    except OSError as problem:
        raise InputError(f"Cannot read {name}: {problem.strerror}. {_ADVICE}") from None
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"{name} has more than the limit of {_MOST_CHARACTERS:,} characters. Split it.")
    return text


def _is_request(text: str) -> bool:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and bool(value.keys() & _PROMPT_KEYS)


def _parse(name: str, text: str) -> Line:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as problem:
        reason = f"{problem.msg}, column {problem.colno}" if isinstance(problem, json.JSONDecodeError) else problem
        raise InputError(f"{name} is not valid JSON ({reason}). {_EXPECTED}") from None
    match value:
        case {"prompt": str()} if "messages" not in value:
            return Line(name, value)
        case {"messages": list()} if "prompt" not in value:
            return Line(name, value)
    raise InputError(f"{name} is {text.strip()!r:.60}. {_EXPECTED}")
