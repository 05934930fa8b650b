"""Find a model's chat templates, and run one as transformers does, in Jinja's sandbox."""

import json
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from taut.errors import InputError, ModelError
from taut.lm.models.source import PROCESSOR_FILES
from taut.lm.text.tokenizer import Tokenizer
from taut.store.text import FETCH_AGAIN, read_object, read_text

_REPLACE_IT = "Download the model again, or put a working template in its folder, as chat_template.jinja."
_MOST_SECONDS = 10
_MOST_CHARACTERS = 200_000_000


class _GenerationTag(jinja2.ext.Extension):
    """The {% generation %} tag, which marks text for training and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML.


HELPERS = {"raise_exception": _reject, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}


class Template:
    def __init__(self, path: Path, text: str, named_tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        try:
            tree = environment.parse(text)
            self.variables = {node.name for node in tree.find_all(jinja2.nodes.Name) if node.ctx == "load"}
            self._program = environment.from_string(tree, {**named_tokens, **HELPERS, "documents": None})
        except (jinja2.TemplateError, RecursionError) as problem:
            raise ModelError(f"The chat template in {path} is not valid Jinja ({problem}). {_REPLACE_IT}") from None
        self.text = text

    def run(self, variables: Mapping[str, Any]) -> str:
        pieces, length, deadline = [], 0, time.thread_time() + _MOST_SECONDS
        try:
            for piece in self._program.generate(variables):
                pieces.append(piece)
                if (length := length + len(piece)) > _MOST_CHARACTERS or time.thread_time() > deadline:
                    _reject(f"they take it over {_MOST_SECONDS} seconds or {_MOST_CHARACTERS:,} characters")
        except Exception as problem:  # A template is a program, and can fail in any way.
            reason = str(problem).rstrip(".") or type(problem).__name__
            raise InputError(f"The model's chat template rejects these messages: {reason}. Change them.") from None
        return "".join(pieces)


def read_template_texts(tokenizer: Tokenizer) -> dict[str, tuple[Path, str]]:
    """Return each template's file and text, by name. A file takes the place of an entry in tokenizer_config.json."""
    folder, listed = tokenizer.folder, tokenizer.settings.get("chat_template")
    if isinstance(listed, list):
        listed = {str(entry.get("name")): entry.get("template") for entry in listed if isinstance(entry, dict)}
    named = listed if isinstance(listed, dict) else {"default": listed}
    found = {name: (folder / "tokenizer_config.json", text) for name, text in named.items() if text}
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files |= {"default": path} if (path := folder / "chat_template.jinja").exists() else {}
    found |= {name: (path, read_text(path, ModelError)) for name, path in files.items()}
    for path in (folder / name for name in PROCESSOR_FILES if "default" not in found):
        if text := read_object(path, optional=True).get("chat_template"):
            found["default"] = path, text
    for path, text in found.values():
        if not isinstance(text, str) or not text.strip():
            raise ModelError(f"{path} holds no text where the chat template belongs. {FETCH_AGAIN}")
    return found
