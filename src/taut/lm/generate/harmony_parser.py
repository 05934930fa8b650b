"""Split a reply in the Harmony format into reasoning, content and tool calls while it is generated."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from taut.lm.generate.reply_parser import Parts, ReplyParser, Trimmer
from taut.lm.text.escaping import any_of
from taut.lm.text.harmony import ANALYSIS, CHANNEL, CONSTRAIN, END, FINAL, FUNCTIONS, MESSAGE, REPLY_ENDS, START
from taut.lm.text.reasoning import THINK
from taut.lm.text.reply import ReplyText, partial_match

if TYPE_CHECKING:
    from taut.lm.calls.parsing import CallParser

_ENDS = (END, *REPLY_ENDS)
_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)
_MARKER = re.compile(any_of(_MARKERS))
_RECIPIENT = "to="
_HEADER_WORDS = re.compile(rf"(\s*({_MARKER.pattern})\s*\w*)*\s*")


class HarmonyParser(ReplyParser):
    """The analysis channel is reasoning, a message to a function is a call, and any other message is content."""

    def __init__(
        self,
        reply: ReplyText,
        channel: str = "",
        new_call_parser: Callable[..., "CallParser"] | None = None,
        most_calls: int | None = None,
        *,
        shows_reasoning: bool = False,
    ) -> None:
        """Start in a `channel` that the prompt has opened, or else in a header.

        With `shows_reasoning`, reasoning stays in the content, between the tags that most other models write.
        """
        super().__init__(reply, None, False, new_call_parser, most_calls)
        self._shows_reasoning = shows_reasoning
        self._channel, self._header, self._recipient = channel, "", ""
        self._arguments: list[str] = []
        self._trimmer, self._is_message_new = Trimmer(), True
        self._written: list[bool] = []  # For each message that has had text, this says whether it was reasoning.

    def add(self, text: str, *, is_last: bool = False) -> Parts:
        self._held += text
        parts = Parts()
        while found := _MARKER.search(self._held):
            self._read_text(parts, self._reply.shown(*self._take(found.start())))
            marker, offset = self._take(len(found[0]))
            if self._reply.is_spelt_out(marker, offset):
                self._read_text(parts, marker)
            else:
                self._read_marker(parts, marker)
        sure = len(self._held) if is_last else min(partial_match(self._held, marker) for marker in _MARKERS)
        self._read_text(parts, self._reply.shown(*self._take(sure)))
        if is_last:
            if self._channel not in ("", ANALYSIS) and not self._is_message_new:
                parts.content += self._trimmer.rest()
            self._end_message(parts, is_whole=self._reply.stopped and not self._reply.is_cut)
        return parts

    def _read_text(self, parts: Parts, text: str) -> None:
        if self._recipient:
            self._arguments.append(text)
        elif self._channel:
            self._write(parts, text)
        else:
            self._header += text
            start = self._header.lstrip()
            if not (start.startswith((*_MARKERS, _RECIPIENT)) or _RECIPIENT.startswith(start)):  # There is no header.
                self._channel, text, self._header = FINAL, self._header, ""
                self._write(parts, text)

    def _read_marker(self, parts: Parts, marker: str) -> None:
        if marker in _ENDS or (self._channel and marker in (START, CHANNEL)):
            self._end_message(parts, is_whole=True)
        if self._channel or marker in _ENDS:
            return
        if marker != MESSAGE:
            self._header += marker
            return
        # The recipient may stand before the channel or after it.
        channel = re.search(rf"{re.escape(CHANNEL)}\s*(\w+)", self._header)
        recipient = re.search(rf"\b{_RECIPIENT}([^\s<]+)", self._header)
        self._channel, self._header = channel[1] if channel else FINAL, ""
        self._recipient = recipient[1] if recipient and self._channel != FINAL else ""
        self._trimmer.mark()

    def _end_message(self, parts: Parts, *, is_whole: bool) -> None:
        if self._recipient and not self._read_call(parts):
            self._write(parts, f"{_RECIPIENT}{self._recipient} {''.join(self._arguments)}")
        elif is_whole and self._header:  # The model wrote its text into a header that it never closed.
            self._write(parts, _MARKER.sub("", _HEADER_WORDS.sub("", self._header, count=1)))
        self._channel = self._header = self._recipient = ""
        self._arguments, self._trimmer, self._is_message_new = [], Trimmer(), True

    def _read_call(self, parts: Parts) -> bool:
        """Return whether the message is a call of a function on offer, and holds nothing else."""
        if not self._new_call_parser:
            return False
        from taut.lm.calls.form import HARMONY

        call = HARMONY.spell(self._recipient.removeprefix(FUNCTIONS), "".join(self._arguments))
        items = [*self._new_call_parser(is_enforced=True).add(call, is_last=True)]
        if any(item[1].strip() for item in items if isinstance(item, tuple)):
            return False
        parts.calls += self._counted([call for item in items if isinstance(item, list) for call in item])
        return True

    def _write(self, parts: Parts, text: str) -> None:
        if self.has_all_calls or not (text := self._trimmer.add(text)):
            return
        is_reasoning = self._channel == ANALYSIS
        if self._is_message_new:
            text, self._is_message_new = self._lead(is_reasoning) + text, False
            self._written.append(is_reasoning)
        if is_reasoning and not self._shows_reasoning:
            parts.reasoning += text
        else:
            parts.content += text

    def _lead(self, is_reasoning: bool) -> str:
        """Return what sets a new message apart from the text before it."""
        if not self._shows_reasoning:
            return "\n\n" if is_reasoning in self._written else ""
        was_reasoning = self._written[-1:] == [True]
        closing = f"\n{THINK.closing}" if was_reasoning and not is_reasoning else ""
        opening = f"{THINK.opening}\n" if is_reasoning and not was_reasoning else ""
        return closing + ("\n\n" if self._written else "") + opening
