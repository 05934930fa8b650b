"""Define the options that `taut run` and `taut chat` share."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

import taut
from taut.cli import options
from taut.errors import InputError
from taut.lm.model import DEFAULT_MAX_TOKENS, Model
from taut.store.hub import as_path
from taut.store.text import read_text

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
_REPLY_OPTIONS = ("max_tokens", *SAMPLING, "stop")
_LOAD_OPTIONS = (
    *("draft", "lookup", "compress_prompt", "compress_keep"),
    *("kv", "kv_budget", "kv_policy", "kv_store", "threads", "device"),
)

_MaxTokens = Annotated[
    int | None,
    typer.Option(
        help=f"The maximum number of tokens to generate.  [default: {DEFAULT_MAX_TOKENS}, but on a terminal, no limit "
        "in a chat or for a reasoning model]"
    ),
]
_Format = Annotated[
    str | None,
    typer.Option(
        metavar="json|FILE|JSON", help="Give json for any JSON object, or a JSON schema as with --json-schema."
    ),
]
_Verbose = Annotated[bool, typer.Option("--verbose", help="Print each reply's token counts and speeds.")]
_History = Annotated[
    bool,
    typer.Option("--no-history", envvar="TAUT_NO_HISTORY", help="Neither read nor write the chat's input history."),
]
CompressPrompt = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="A small model that drops the passages of a long message that matter least to its question, where that "
        "saves time.",
    ),
]
CompressKeep = Annotated[
    float | None, typer.Option(metavar="SHARE", help="The share that --compress-prompt keeps.  [default: 0.5]")
]


@dataclass(frozen=True)
class Settings:
    system: options.System = None
    max_tokens: _MaxTokens = None
    temperature: options.Temperature = None
    top_k: options.TopK = None
    top_p: options.TopP = None
    min_p: options.MinP = None
    repetition_penalty: options.Penalty = None
    seed: options.Seed = None
    stop: options.Stop = None
    think: options.Think = None
    json_schema: options.JsonSchema = None
    format: _Format = None
    verbose: _Verbose = False
    no_history: _History = False
    draft: options.Draft = None
    lookup: options.Lookup = False
    compress_prompt: CompressPrompt = None
    compress_keep: CompressKeep = None
    kv: options.Kv = "f16"
    kv_budget: options.KvBudget = None
    kv_policy: options.KvPolicy = None
    kv_store: options.KvStore = None
    threads: options.Threads = None
    device: options.Device = "cpu"

    def load(self, folder: str) -> Model:
        return taut.load(folder, **{name: getattr(self, name) for name in _LOAD_OPTIONS})

    def reply_options(self, *, recommended_sampling: bool) -> dict[str, Any]:
        """Return the options for `Model.stream` that were given."""
        values = {name: getattr(self, name) for name in _REPLY_OPTIONS}
        values["recommended_sampling"] = recommended_sampling
        if self.think is not None:
            values["reasoning_effort"] = "medium" if self.think else "none"
        if self.json_schema is not None and self.format is not None:
            raise InputError("--format and --json-schema both set the reply's format. Give only one of them.")
        if self.json_schema is not None:
            values["json_schema"] = _read_schema("--json-schema", self.json_schema, "or {} for any JSON")
        if self.format is not None:
            values["json_schema"] = read_format("--format", self.format)
        return {name: value for name, value in values.items() if value is not None}

    def opening(self) -> list[dict[str, str]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `Settings` in place of the command's first parameter, since it has no option groups."""
    _, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(Settings).parameters

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        command(Settings(**{name: values.pop(name) for name in shared}), **values)

    expanded.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return expanded


def read_format(flag: str, given: str) -> object:
    return {"type": "object"} if given == "json" else _read_schema(flag, given, "or the word json for any JSON object")


def _read_schema(flag: str, given: str, otherwise: str) -> object:
    is_inline = given.lstrip().startswith("{") or given == "true"
    if not is_inline and not as_path(flag, given).exists():
        raise InputError(
            f"{flag} is {given!r:.200}, which is neither a file nor a JSON object. "
            f"Give a schema in either form, {otherwise}."
        )
    text = given if is_inline else read_text(as_path(flag, given))
    name = flag if is_inline else given
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise InputError(f"{name} is not valid JSON ({problem}). Correct it.") from None
    if schema is None:
        raise InputError(f"{name} holds null; give a JSON schema as an object, {otherwise}.")
    return schema
