"""Read a record of a data set: a text, or a conversation in one of the usual layouts."""

import contextlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from taut.errors import InputError

EXPECTED = '"text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_CHAT_EXTRAS = ("system", "tools")
_PROMPT_FIELDS = ("instruction", "prompt", "question")
_PROMPT_EXTRAS = ("input", "context")  # These are added to the user's turn.
_REPLY_FIELDS = ("output", "completion", "response", "answer")
_MESSAGES_AS_TEXT = re.compile(r'\[\s*\{\s*"role"')
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


@dataclass(frozen=True)
class Chat:
    place: str  # Names its file and line, for error messages.
    packed: str  # Holds the messages and the tools as JSON, which takes far less memory than their objects.

    def __len__(self) -> int:
        return len(self.packed)

    def unpack(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]] | None]:
        messages, tools = json.loads(self.packed)
        return messages, tools

    def as_text(self) -> str:
        """Return the messages' contents as one text, for a model that has no chat template."""
        return "\n\n".join(message["content"] for message in self.unpack()[0] if message["content"])


Document = str | Chat


def fields_to_read(names: Collection[str]) -> list[str]:
    """Return the fields that make a record's document, with the main one first, or none for an unknown layout."""

    def present(known: tuple[str, ...]) -> list[str]:
        return [name for name in known if name in names]

    if "text" in names:
        return ["text"]
    if chats := present(_CHAT_FIELDS):
        return chats[:1] + present(_CHAT_EXTRAS)
    prompts, replies = present(_PROMPT_FIELDS)[:1], present(_REPLY_FIELDS)[:1]
    if prompts or (replies and "input" in names):
        return prompts + present(_PROMPT_EXTRAS) + replies + present(_CHAT_EXTRAS)
    return []


def read_record(record: Mapping[str, Any], fields: list[str], place: str) -> Document | None:
    """Return the record's document, or None if its `fields` are empty."""
    values = {name: record[name] for name in fields if record.get(name) is not None}
    if fields == ["text"]:
        return checked_text(values["text"], place) if values else None
    tools, system = _parsed(values.pop("tools", None)) or None, values.pop("system", None)
    messages: list[dict[str, Any]] = []
    for name, value in values.items():
        if name in _CHAT_FIELDS or isinstance(value, list) or _holds_messages(value):
            messages += _read_messages(_parsed(value) or [], name, place)
        elif text := checked_text(str(value) if isinstance(value, int | float) else value, place, name):
            role = "assistant" if name in _REPLY_FIELDS else "user"
            earlier = f"{messages.pop()['content']}\n\n" if messages and messages[-1]["role"] == role else ""
            messages.append({"role": role, "content": earlier + text})
    if not messages:
        return None
    if system:
        messages.insert(0, {"role": "system", "content": checked_text(system, place, "system")})
    if tools is not None and not isinstance(tools, list):
        raise InputError(f'{place}, has {tools!r:.60} as its "tools"; expected a list. Correct it.')
    tools = tools and [_parsed(tool) for tool in tools]
    return Chat(place, checked_text(json.dumps([messages, tools], ensure_ascii=False, default=str), place))


def checked_text(value: object, place: str, name: str = "text") -> str:
    if not isinstance(value, str):
        raise InputError(f'{place}, has {value!r:.60} as its "{name}"; expected a string. Correct it.')
    try:
        value.encode()
    except UnicodeEncodeError as problem:
        raise InputError(
            f"{place}, is not valid Unicode: {value[problem.start]!r} is half of a surrogate pair, as when an emoji "
            "is cut in two. Remove it."
        ) from None
    return value


def _parsed(value: object) -> object:
    """Parse a string that holds JSON, as a table's cell or an item of a Parquet list may. Keep anything else."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _holds_messages(cell: object) -> bool:
    return isinstance(cell, str) and bool(_MESSAGES_AS_TEXT.match(cell)) and isinstance(_parsed(cell), list)


def _read_messages(turns: object, name: str, place: str) -> list[dict[str, Any]]:
    if not isinstance(turns, list):
        raise InputError(f'{place}, has {turns!r:.60} as its "{name}"; expected a JSON list of messages. Correct it.')
    return [_read_message(_parsed(turn), place) for turn in turns]


def _read_message(turn: object, place: str) -> dict[str, Any]:
    # In Parquet, every message has every field that any has.
    message = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    is_complete = any(key in message for key in ("content", "value", "tool_calls"))
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content", ""))
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not (is_complete and isinstance(role, str) and isinstance(content, str)):
        raise InputError(
            f'{place}, has the message {turn!r:.80}; expected a "role" and a "content" of text, or a "from" and a '
            '"value". Correct it.'
        )
    if isinstance(calls := _parsed(message.get("tool_calls")), list):
        message["tool_calls"] = [*map(_parsed, calls)]
        for call in message["tool_calls"]:
            match call:
                case {"function": {"arguments": str(arguments)} as function}:  # Templates take them as an object.
                    function["arguments"] = _parsed(arguments)
    role = role.strip().lower()  # Some templates silently drop a turn whose role is "User".
    return message | {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
