"""Hold a chat's messages, and show the model as many of the latest as fit in its context."""

import contextlib
from collections.abc import Callable
from typing import Any

from taut.lm.model import Model
from taut.lm.text.prompts import ContextError
from taut.lm.text.reply import Reply
from taut.report.terminal import note


class Conversation:
    def __init__(self, model: Model, system: str | None, options: dict[str, Any]) -> None:
        self.model, self.system, self.options = model, system, options
        self.restart([])

    def restart(self, turns: list[dict[str, Any]]) -> None:
        self.turns = turns
        self._first = 0  # The model no longer sees the turns before this one.

    def with_system(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return turns if self.system is None else [{"role": "system", "content": self.system}, *turns]

    def check(self, options: dict[str, Any]) -> None:
        """Refuse these options, or the system prompt, before a message is typed."""
        self.model.stream(self.with_system([{"role": "user", "content": ""}]), **options).close()

    def ask(self, text: str, is_stopped: Callable[[], bool]) -> Reply:
        """Start the reply to a new message. If it would have too little room, leave out the oldest turns.

        What stays fills at most half of the context. So it is read again only now, and not for each later message.
        """
        turns, context = [*self.turns, {"role": "user", "content": text}], self.model.context_length
        options = {"max_tokens": context} | self.options

        def reply_from(first: int) -> Reply:
            return self.model._stream(self.with_system(turns[first:]), options, is_stopped, thoughts=True)

        def within(most: int, first: int) -> Reply | None:
            with contextlib.suppress(ContextError):
                if (reply := reply_from(first)).stats.prompt_tokens <= most:
                    return reply
            return None

        if reply := within(context - min(options["max_tokens"], context // 4), self._first):
            return reply
        first = len(self.turns)
        reply = reply_from(first)
        for start in reversed(range(self._first + 1, first)):
            if turns[start]["role"] == "user":
                if not (longer := within(context // 2, start)):
                    break
                first, reply = start, longer
        if first > self._first:
            note(
                f"[The conversation has outgrown the model's context of {context:,} tokens, so the model no longer "
                f"sees the first {first} of its {len(turns)} messages. /save still writes them all.]"
            )
        self._first = first
        return reply

    def add(self, question: str, answer: str) -> None:
        self.turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
