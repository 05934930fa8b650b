"""Finding tool calls in a reply: JSON between <tool_call> tags, or a reply that is nothing but such JSON."""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
# Mistral's and Llama's markers are special tokens, which usually leave no text.
_BETWEEN = re.compile(rf"(?:\s|;|{_OPEN}|{_CLOSE}|\[TOOL_CALLS\]|<\|python_tag\|>)*")
_BARE_STARTS = ("{", "[", "<|python_tag|>")


def parse_calls(text: str, names: Collection[str]) -> list[dict[str, Any]]:
    """None unless all of the text is calls of these functions."""
    found: list[object] = []
    decoder, at = json.JSONDecoder(), 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            return []
        found += value if isinstance(value, list) else [value]
    calls = []
    for value in found:
        match value:
            case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)} if (
                name in names
            ):
                try:
                    function = {"name": name, "arguments": json.dumps(given, ensure_ascii=False, allow_nan=False)}
                except ValueError:
                    return []
                # Mistral's templates insist on nine letters and digits when the call comes back.
                calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
            case _:
                return []
    return calls


class CallFinder:
    """Passes text on as soon as it cannot be part of a call."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held, self._has_passed, self._is_in_call = names, "", False, False

    def add(self, text: str) -> str:
        if not self._names:
            return text
        self._held += text
        start = self._held.lstrip()
        self._is_in_call |= not self._has_passed and start.startswith(_BARE_STARTS)
        if self._is_in_call or (not self._has_passed and _BARE_STARTS[-1].startswith(start)):
            return ""
        if (cut := self._held.find(_OPEN)) >= 0:
            self._is_in_call = True
        else:
            ends = range(max(0, len(self._held) - len(_OPEN)), len(self._held) + 1)
            cut = next(at for at in ends if _OPEN.startswith(self._held[at:]))
        cut = len(self._held[:cut].rstrip())
        passed, self._held = self._held[:cut], self._held[cut:]
        self._has_passed |= bool(passed)
        return passed

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The text that was held back, or the calls that it was."""
        calls = parse_calls(self._held, self._names)
        return "" if calls else self._held, calls
