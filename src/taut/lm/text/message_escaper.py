"""Decide which special tokens to escape in which messages, so that no message can forge a turn."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from taut.errors import InputError
from taut.lm.text.escaping import EscapedEncoder, any_of, escaper, map_strings
from taut.lm.text.reasoning import Reasoning
from taut.lm.text.templates import Template
from taut.lm.text.tokenizer import Tokenizer

_AUTHORED_ROLES = ("system", "developer", "user")


class Verbatim(str):
    """Content that taut has written for the model, whose markers are meant as tokens."""


NO_CONTENT = Verbatim()  # The template gets None for this.


class MessageEscaper:
    """A runner of chat templates that first escapes the special tokens in the messages."""

    def __init__(
        self, tokenizer: Tokenizer, default: Template, with_tools: Template, reasoning: Reasoning | None
    ) -> None:
        # Words and runs of spaces are ordinary text, even where a tokenizer lists them as added tokens.
        added = [token for token in tokenizer.added_tokens if len(token) > 2 and re.search(r"[^\w\s]", token)]
        thinking = {token for token in added if reasoning and token in (reasoning.opening + reasoning.closing)}
        # Some tokenizers do not flag their turn markers as special, so those are taken from a sample conversation.
        sample = _sample_turns(default)
        turns = {token for token in added if token in sample} - thinking
        turns |= {*added} & {*tokenizer.special_tokens.values(), *tokenizer.hidden_tokens.values()}
        written = {token for token in added if token in default.text or token in with_tools.text}
        everything = turns | written | thinking
        # `_authored` escapes a user's text, `own` the assistant's, and `external` that of a tool or a document.
        # People do write tags such as <think> in their prompts. Text from a tool or a document may use no such tag.
        self._authored, self.own, self.external = escaper(turns), escaper(turns - thinking), escaper(everything)
        self._turn = re.compile(any_of(turns - thinking))
        firsts = {token[0] for token in turns if not token[0].isalnum()}
        self._neutralized, self._thorough = dict.fromkeys(map(ord, firsts), "_"), escaper(everything | firsts)
        self.encoder = EscapedEncoder(tokenizer, everything)

    def run(self, template: Template, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        def escape_for(role: str) -> Callable[[str], str]:
            return self.own if role == "assistant" else self._authored if role in _AUTHORED_ROLES else self.external

        def run(escape: Callable[[str], Callable[[str], str]]) -> str:
            shown = [map_strings(message, _unless_verbatim(escape(message["role"]))) for message in messages]
            shown = [own | {"content": None} if own["content"] is NO_CONTENT else own for own in shown]
            return template.run(map_strings(variables, escape("")) | {"messages": shown})

        text = run(escape_for)
        # A template that joins or edits messages could make a token out of harmless pieces.
        with contextlib.suppress(InputError):
            harmless = run(lambda _: lambda string: string.translate(self._neutralized))
            if len(self._turn.findall(text)) > len(self._turn.findall(harmless)):
                return run(lambda _: self._thorough)
        return text


def _unless_verbatim(escape: Callable[[str], str]) -> Callable[[str], str]:
    return lambda text: text if isinstance(text, Verbatim) else escape(text)


def _sample_turns(template: Template) -> str:
    samples = []
    for roles in (["system", "user"], ["user", "assistant", "user"]):
        with contextlib.suppress(InputError):
            messages = [{"role": role, "content": "a"} for role in roles]
            samples.append(template.run({"messages": messages, "tools": None, "add_generation_prompt": True}))
    return "\n".join(samples)
