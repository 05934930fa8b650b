"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from taut.errors import InputError, ModelError
from taut.lm.tokenizer import Tokenizer
from taut.store.text import FETCH_AGAIN, read_text

Messages = Sequence[Mapping[str, Any]]
TOOLS_TEMPLATE = "tool_use"  # The name of a second template, which some models have for requests with tools.


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML.


class ChatTemplate:
    def __init__(self, text: str, special_tokens: dict[str, str], text_with_tools: str | None = None) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _reject, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        known = helpers | special_tokens | {"documents": None}
        self._template = environment.from_string(text, known)
        self._with_tools = environment.from_string(text_with_tools, known) if text_with_tools else self._template

    def render(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        prompting: bool = True,
        thinking: bool | None = None,
    ) -> str:
        """The text up to where the assistant's reply begins. It holds its own special tokens."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise InputError(f"messages is {messages!r:.80}; give a list like [{{'role': 'user', 'content': 'Hi'}}].")
        plain = [_plain_message(message) for message in messages]
        template, switches = (
            self._with_tools if tools else self._template,
            {} if thinking is None else {"enable_thinking": thinking},
        )
        try:
            return template.render(switches, messages=plain, tools=tools, add_generation_prompt=prompting)
        except Exception as problem:  # A template is a program, and can fail in any way.
            reason = str(problem).rstrip(".") or type(problem).__name__
            raise InputError(f"The model's chat template rejects these messages: {reason}. Change them.") from None


def _plain_message(message: object) -> dict[str, Any]:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        parts = message.get("content")
        if isinstance(parts, str):
            return dict(message)
        if isinstance(parts, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
            return {**message, "content": "".join(part["text"] for part in parts)}
    raise InputError(f"A message is {message!r:.80}; give each one a 'role' and a 'content' of text.")


def read_template_text(tokenizer: Tokenizer, name: str = "default") -> tuple[Path, str] | None:
    """With the file that holds it."""
    path = tokenizer.folder / "chat_template.jinja"
    if path.exists() and name == "default":
        text: object = read_text(path, ModelError)
    else:
        path, text = tokenizer.folder / "tokenizer_config.json", tokenizer.settings.get("chat_template")
        if isinstance(text, list):
            named = {str(entry.get("name")): entry.get("template") for entry in text if isinstance(entry, dict)}
            text = named.get(name)
        elif name != "default":
            text = None
        if not text:
            return None
    if not isinstance(text, str) or not text.strip():
        raise ModelError(f"{path} holds no text where the chat template belongs. {FETCH_AGAIN}")
    return path, text


def read_chat_template(tokenizer: Tokenizer) -> ChatTemplate | None:
    if not (found := read_template_text(tokenizer)):
        return None
    (path, text), with_tools = found, read_template_text(tokenizer, TOOLS_TEMPLATE)
    try:
        return ChatTemplate(text, tokenizer.special_tokens, with_tools[1] if with_tools else None)
    except (jinja2.TemplateError, RecursionError) as problem:
        raise ModelError(f"The chat template in {path} is not valid Jinja ({problem}). {FETCH_AGAIN}") from None
