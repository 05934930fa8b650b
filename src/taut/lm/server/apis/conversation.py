"""Gather the items or blocks of an API into the turns that chat templates expect."""

from dataclasses import dataclass, field

from taut.lm.server.bodies import Json
from taut.lm.server.errors import ApiError


@dataclass
class Conversation:
    """Items of one role that follow each other become one message.

    Most templates take a system message only at the start, so a later one becomes the user's.
    """

    _turns: list[Json] = field(default_factory=list)  # Each text is still a list of pieces.
    _origins: list[str] = field(default_factory=list)  # Each message begins with this item of the client's.
    _called: dict[str, str] = field(default_factory=dict)  # Maps a call's id to its tool's name.

    @property
    def messages(self) -> list[Json]:
        return [
            turn
            | {key: "\n\n".join(filter(None, turn[key])) for key in ("content", "reasoning_content") if key in turn}
            for turn in self._turns
        ]

    def _turn(self, role: str, origin: str) -> Json:
        if role == "tool" or not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
            self._origins.append(origin)
        return self._turns[-1]

    def add_text(self, role: str, text: str, origin: str) -> None:
        if role in ("system", "developer"):
            role = "user" if self._turns and self._turns[-1]["role"] != "system" else "system"
        self._turn(role, origin)["content"].append(text)

    def add_reasoning(self, text: str, origin: str) -> None:
        if text:
            self._turn("assistant", origin).setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: object, origin: str) -> None:
        self._called[call_id] = name
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant", origin).setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str, origin: str) -> None:
        if call_id not in self._called:
            raise ApiError(f"{origin} answers the call {call_id!r:.60}, which no earlier turn makes. Add it.", origin)
        self._turn("tool", origin).update(content=[text], tool_call_id=call_id, name=self._called[call_id])

    def spellings(self) -> dict[str, str]:
        parts = ("", ".content", ".tool_calls")
        return {f"messages[{number}]{part}": origin for number, origin in enumerate(self._origins) for part in parts}
