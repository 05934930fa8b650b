"""Turn messages into the tokens of a prompt, through the model's chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from taut.errors import InputError
from taut.lm.text import harmony
from taut.lm.text.escaping import map_strings, unescaped
from taut.lm.text.message_escaper import MessageEscaper
from taut.lm.text.reasoning import EFFORTS, FIELDS, SWITCHES, Reasoning, infer_reasoning
from taut.lm.text.templates import HELPERS, Template, read_template_texts
from taut.lm.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]
TOOLS_TEMPLATE = "tool_use"  # Some models have a second template of this name, for requests with tools.
_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message", *HELPERS)
_OPEN_END = "tautcontinueshere "  # The space shows whether the template trims a message.


@dataclass(frozen=True)
class ChatOptions:
    prompting: bool = True  # The text goes on to where the assistant's reply begins.
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.reasoning_effort not in (None, *EFFORTS):
            raise InputError(f"reasoning_effort is {self.reasoning_effort!r:.40}; give one of {', '.join(EFFORTS)}.")
        if not isinstance(self.continue_final_message, bool):
            raise InputError(f"continue_final_message is {self.continue_final_message!r:.40}; give True or False.")
        given = self.chat_template_kwargs
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise InputError(f"chat_template_kwargs is {given!r:.60}; give a dictionary of names and values.")
        if reserved := [key for key in given if key in _RESERVED]:
            raise InputError(f"chat_template_kwargs has {reserved[0]}, which taut sets itself. Take it out of there.")

    @property
    def asks_for_reasoning(self) -> bool:
        return bool(self.reasoning_effort) or any(map(self.chat_template_kwargs.get, SWITCHES))


@dataclass(frozen=True)
class Rendered:
    """A conversation as the chat template wrote it."""

    escaped: str  # Holds the text, with the special tokens in its messages escaped. See escaping.py.
    is_reasoning: bool  # The reply begins inside the model's reasoning.
    may_reason: bool  # The reply may open its reasoning itself.
    unused: list[str]  # Names the options that the template ignores.
    channel: str | None = None  # A reply in the Harmony format begins in this channel, or with a header if it is "".

    @property
    def text(self) -> str:
        return unescaped(self.escaped)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, default: Template, with_tools: Template) -> None:
        self._tokenizer, self._default, self._with_tools = tokenizer, default, with_tools

    @cached_property
    def is_harmony(self) -> bool:
        return harmony.is_written_by(self._default)

    @cached_property
    def reasoning(self) -> Reasoning | None:
        return harmony.REASONING if self.is_harmony else infer_reasoning(self._default, self._tokenizer)

    @cached_property
    def _escaper(self) -> MessageEscaper:
        kept = None if self.is_harmony else self.reasoning  # Harmony's markers also set the turns apart.
        return MessageEscaper(self._tokenizer, self._default, self._with_tools, kept)

    @property
    def has_reasoning_switch(self) -> bool:
        return not self._default.variables.isdisjoint(SWITCHES)

    def mentions(self, text: str) -> bool:
        return text in self._default.text or text in self._with_tools.text

    def escaped(self, value: Any) -> Any:
        """Prepare an assistant's text for a place inside `Verbatim` content."""
        return map_strings(value, self._escaper.own)

    def escaped_external(self, text: str) -> str:
        """Prepare a tool's text for a place inside `Verbatim` content."""
        return self._escaper.external(text)

    def render(self, messages: Messages, tools: Tools | None = None, *, prompting: bool = True) -> str:
        """Return the prompt as plain text, in which the template's tokens look like any that a message spells out."""
        return self.apply(messages, tools, ChatOptions(prompting)).text

    def encode(self, messages: Messages, tools: Tools | None = None, *, prompting: bool = True) -> list[int]:
        return self.tokens_of(self.apply(messages, tools, ChatOptions(prompting)))

    def tokens_of(self, rendered: Rendered) -> list[int]:
        return self._escaper.encoder.encode(rendered.escaped)

    def apply(
        self, messages: Messages, tools: Tools | None, options: ChatOptions, *, with_level: bool = True
    ) -> Rendered:
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise InputError(f"messages is {messages!r:.80}; give a list like [{{'role': 'user', 'content': 'Hi'}}].")
        template, plain = self._with_tools if tools else self._default, [*map(_plain_message, messages)]
        effort, continues = options.reasoning_effort, options.continue_final_message
        switches: dict[str, object] = dict.fromkeys(SWITCHES, effort != "none") if effort else {}
        if effort and with_level:
            switches["reasoning_effort"] = harmony.LEVELS.get(effort, effort) if self.is_harmony else effort
        if self.is_harmony:
            plain = [*map(harmony.with_reasoning_apart, plain)]
        variables = {**switches, **options.chat_template_kwargs, "tools": tools}
        variables["add_generation_prompt"] = options.prompting and not continues
        final = plain[-1]["content"]
        if continues:
            plain[-1]["content"] += _OPEN_END
        try:
            text = self._escaper.run(template, plain, variables)
        except RecursionError:
            raise InputError("The messages are nested too deeply for the chat template. Flatten them.") from None
        except InputError as problem:
            if effort and "reasoning_effort" in template.variables and with_level:  # The level may be the problem.
                return self.apply(messages, tools, options, with_level=False)
            raise InputError(unescaped(str(problem))[:1000]) from None
        text = _left_open(text) if continues else text

        unused = [
            f"chat_template_kwargs.{key}" for key in options.chat_template_kwargs if key not in template.variables
        ]
        obeys = not template.variables.isdisjoint(switches)
        is_open = may_open = False
        markers, channel = self.reasoning, None
        if self.is_harmony:
            channel, may_open = harmony.FINAL if continues else "", not continues
            if effort == "none" and may_open and options.prompting:
                text, may_open, obeys = text + harmony.REASONING.opening + harmony.REASONING.closing, False, True
        elif markers and continues:
            is_open, may_open = markers.is_open_in(final), not final.strip()
        elif markers and options.prompting:
            is_open, may_open = text.rstrip().endswith(markers.opening), not text.rstrip().endswith(markers.closing)
            # If the template cannot switch reasoning off, append the empty reasoning that other templates write.
            if effort == "none" and (is_open or (may_open and not obeys and self.mentions(markers.closing))):
                text += ("" if is_open else markers.opening + "\n") + "\n" + markers.closing + "\n\n"
                is_open, may_open, obeys = False, False, True
        unused += ["reasoning_effort"] if effort and not obeys and (markers or effort != "none") else []
        return Rendered(text, is_open, may_open and not is_open, unused, channel)


def _left_open(text: str) -> str:
    before, found, after = text.rpartition(_OPEN_END.strip())
    if not found:
        raise InputError("The chat template does not show the final message, so it cannot be continued. Change it.")
    return before if after.startswith(" ") else before.rstrip()


def _plain_message(message: object) -> dict[str, Any]:
    """Return the message with one string of content, and its reasoning under the names that templates read."""
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "\n".join(part["text"] for part in content)
        reasoning = next((message[key] for key in FIELDS if message.get(key) is not None), None)
        if isinstance(content, str) or (content is None and (message.get("tool_calls") or reasoning)):
            plain = {**message, "content": "" if content is None else content}
            return plain if reasoning is None else {"thinking": reasoning, **plain, "reasoning_content": reasoning}
    raise InputError(f"A message is {message!r:.80}; give each one a 'role' and a 'content' of text.")


def read_chat_template(tokenizer: Tokenizer) -> ChatTemplate | None:
    texts = read_template_texts(tokenizer)
    if "default" not in texts:
        return None
    default = Template(*texts["default"], tokenizer.special_tokens)
    with_tools = Template(*texts[TOOLS_TEMPLATE], tokenizer.special_tokens) if TOOLS_TEMPLATE in texts else default
    return ChatTemplate(tokenizer, default, with_tools)
