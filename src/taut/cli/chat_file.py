"""Save and load a conversation. The file is one line of JSON, like those that `taut run --prompts` reads and prints.

Its "messages" end with the last question, and "reply" is the answer to that. So `--prompts` asks the question again.
"""

import json
import os
from pathlib import Path
from typing import Any

from taut.errors import InputError
from taut.lm.text.chat import Messages
from taut.store.hub import as_path
from taut.store.staging import check_file_destination, staged_file
from taut.store.text import read_text

VERSION = 1
_VERSION_KEY = "taut_chat"  # A file without it has the first version, which suits other programs' files.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXPECTED = 'Give a file from /save, or one JSON object with a list of "messages".'


def path_of(command: str, name: str) -> Path:
    """Return the file that a name means. It may be quoted, as a terminal does to a file that is dragged in."""
    if not (name := name.strip("\"'")):
        raise InputError(f"{command} needs the name of a file, as in {command} notes.jsonl.")
    path = as_path("The file's name", name)
    return path if path.suffix or os.path.lexists(path) else path.with_suffix(".jsonl")


def save(path: Path, messages: Messages) -> None:
    *asked, last = messages
    is_answered = asked and last.keys() == {"role", "content"} and last["role"] == "assistant"
    fields = {"messages": asked, "reply": last["content"]} if is_answered else {"messages": messages}
    check_file_destination(path, force=True)
    with staged_file(path) as staging:
        text = json.dumps({_VERSION_KEY: VERSION, **fields}, ensure_ascii=False)
        staging.write_bytes(text.encode(errors="backslashreplace") + b"\n")


def load(path: Path) -> list[dict[str, Any]]:
    text = read_text(path)
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise InputError(f"{path} is not one JSON object ({problem}). {_EXPECTED}") from None
    if isinstance(saved, dict) and (version := saved.get(_VERSION_KEY, VERSION)) != VERSION:
        raise InputError(f"{path} has version {version!r:.20}, and this release reads {VERSION}. Upgrade taut.")
    match saved:
        case {"messages": [_, *_] as messages} | ([_, *_] as messages):
            pass
        case {"prompt": str(prompt)}:
            messages = [{"role": "user", "content": prompt}]
        case _:
            raise InputError(f"{path} holds no messages. {_EXPECTED}")
    if isinstance(saved, dict) and "reply" in saved:
        messages = [*messages, {"role": "assistant", "content": saved["reply"]}]
    for number, message in enumerate(messages, 1):
        match message:
            case {"role": role, "content": str()} if role in _ROLES:
                continue
            case {"role": str(role), "content": str()}:  # A template would print it as it is, or skip the message.
                raise InputError(
                    f"Message {number} of {path} has the role {role!r:.40}. Give one of {', '.join(_ROLES)}."
                )
        raise InputError(f'Message {number} of {path} is {message!r:.60}. Give each a "role" and a "content" of text.')
    return [*messages]
