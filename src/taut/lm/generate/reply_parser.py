"""Split a reply's text into reasoning, content and tool calls while it is generated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from taut.lm.text.reasoning import Reasoning
from taut.lm.text.reply import ReplyText, partial_match

if TYPE_CHECKING:
    from taut.lm.calls.form import Call
    from taut.lm.calls.parsing import CallParser


@dataclass(slots=True)
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list["Call"] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)


def _after_marker(text: str) -> str:
    """Drop the white space after a marker, but not the indentation of a line of its own."""
    words = text.lstrip()
    _, newline, indentation = text.removesuffix(words).rpartition("\n")
    return indentation + words if newline else words


class Trimmer:
    """A trimmer holds white space back until it is known not to border on a marker."""

    def __init__(self) -> None:
        self.space, self._has_text, self._follows_marker = "", False, False

    def mark(self) -> None:
        self._follows_marker = True

    def add(self, text: str) -> str:
        if not (words := text.rstrip()):
            self.space += text
            return ""
        passed = self.space + words if self._has_text or not self._follows_marker else _after_marker(self.space + words)
        self.space, self._has_text, self._follows_marker = text[len(words) :], True, False
        return passed

    def rest(self) -> str:
        return "" if self._follows_marker else self.space


class ReplyParser:
    """Without reasoning markers or a parser of calls, this passes all text on as content."""

    def __init__(
        self,
        reply: ReplyText,
        reasoning: Reasoning | None = None,
        is_reasoning: bool = False,
        new_call_parser: Callable[..., "CallParser"] | None = None,
        most_calls: int | None = None,
    ) -> None:
        self._reply, self._new_call_parser, self._most_calls = reply, new_call_parser, most_calls
        self._markers = reasoning  # This becomes None once reasoning can no longer occur.
        self._is_reasoning = is_reasoning
        self._call_parser = new_call_parser(is_enforced=True) if new_call_parser else None
        self._held, self._offset = "", 0
        self._thoughts: list[str] = []
        self._content, self._thought = Trimmer(), Trimmer()
        self._thought.mark()
        self._trims = new_call_parser is not None
        self.calls = 0

    @property
    def limits_calls(self) -> bool:
        return self._most_calls is not None

    @property
    def has_all_calls(self) -> bool:
        return self.calls == self._most_calls

    def add(self, text: str, *, is_last: bool = False) -> Parts:
        if not (self._markers or self._trims):  # Most replies have nothing to split, and this runs for every token.
            self._offset += len(text)
            return Parts(self._reply.shown(text, self._offset - len(text)))
        self._held += text
        parts = Parts()
        if self._markers and not self._is_reasoning:
            self._look_for_opening(self._markers, is_last)
        if self._markers and self._is_reasoning:
            parts.reasoning = self._read_reasoning(self._markers, is_last)
        if not self._markers:
            self._read_answer(parts, is_last)
        elif is_last and self._reply.stopped and self._new_call_parser:
            # Some models call a tool without closing their reasoning. A call inside closed reasoning is only a plan.
            for item in self._new_call_parser(is_enforced=False).add("".join(self._thoughts), is_last=True):
                parts.calls += self._counted(item) if isinstance(item, list) else []
        return parts

    def _take(self, count: int) -> tuple[str, int]:
        taken = self._held[:count], self._offset
        self._held, self._offset = self._held[count:], self._offset + count
        return taken

    def _look_for_opening(self, markers: Reasoning, is_last: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(markers.opening):
            self._take(self._held.index(markers.opening) + len(markers.opening))
            self._is_reasoning = True
        elif is_last or not markers.opening.startswith(start):
            self._markers = None

    def _read_reasoning(self, markers: Reasoning, is_last: bool) -> str:
        end = self._held.find(markers.closing)
        unsure = len(self._held) if is_last else partial_match(self._held, markers.closing)
        text, offset = self._take(unsure if end < 0 else end)
        self._thoughts.append(text)
        if end >= 0:
            self._take(len(markers.closing))
            self._markers, self._thoughts, self._trims = None, [], True
            self._content.mark()
        return self._thought.add(self._reply.shown(text, offset))

    def _read_answer(self, parts: Parts, is_last: bool) -> None:
        """Pass on the held text. The call parser counts from the start of the answer, so the offset stays there."""
        items = self._call_parser.add(self._held, is_last=is_last) if self._call_parser else [(0, self._held)]
        for item in items:
            if isinstance(item, list):
                parts.calls += self._counted(item)
                self._content.mark()
            elif not self.has_all_calls:
                shown = self._reply.shown(item[1], self._offset + item[0])
                parts.content += self._content.add(shown) if self._trims else shown
        self._offset += 0 if self._call_parser else len(self._held)
        self._held = ""
        parts.content += self._content.rest() if is_last else ""

    def _counted(self, calls: list["Call"]) -> list["Call"]:
        calls = calls if self._most_calls is None else calls[: self._most_calls - self.calls]
        self.calls += len(calls)
        return calls
