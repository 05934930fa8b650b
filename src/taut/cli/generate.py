"""Define `taut run` and `taut chat`."""

import functools
import inspect
import json
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

import typer

import taut
from taut.cli import options
from taut.cli.prompt_file import Line, read_prompts
from taut.cli.standard_input import is_standard_input, read_input, with_piped_input
from taut.errors import InputError
from taut.lm.model import DEFAULT_MAX_TOKENS, Model
from taut.lm.text.chat import Messages
from taut.lm.text.reply import Reply
from taut.report.terminal import note, printable
from taut.store.hub import as_path
from taut.store.text import read_text
from taut.system.streams import enable_line_editing

_REPLY_OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop")
_LOAD_OPTIONS = ("draft", "lookup", "kv", "kv_budget", "kv_policy", "kv_store", "threads", "device")


@dataclass(frozen=True)
class _Shared:
    """These are the options that `run` and `chat` both take."""

    system: options.System = None
    max_tokens: options.MaxTokens = DEFAULT_MAX_TOKENS
    temperature: options.Temperature = None
    top_k: options.TopK = None
    top_p: options.TopP = None
    min_p: options.MinP = None
    repetition_penalty: options.Penalty = None
    seed: options.Seed = None
    stop: options.Stop = None
    think: options.Think = None
    json_schema: options.JsonSchema = None
    draft: options.Draft = None
    lookup: options.Lookup = False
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
        if self.json_schema is not None:
            values["json_schema"] = _read_schema(self.json_schema)
        return {name: value for name, value in values.items() if value is not None}

    def opening(self) -> list[dict[str, str]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `_Shared` in place of the command's first parameter, since it has no option groups."""
    _, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(_Shared).parameters

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        command(_Shared(**{name: values.pop(name) for name in shared}), **values)

    expanded.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return expanded


def _read_schema(given: str) -> object:
    is_inline = given.lstrip().startswith("{") or given == "true"
    if not is_inline and not as_path("--json-schema", given).exists():
        raise InputError(
            f"--json-schema is {given!r:.200}, which is neither a file nor a JSON object. "
            "Give a schema in either form, or {} for any JSON."
        )
    text = given if is_inline else read_text(as_path("--json-schema", given))
    name = "--json-schema" if is_inline else given
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise InputError(f"{name} is not valid JSON ({problem}). Correct it.") from None
    if schema is None:
        raise InputError(f"{name} holds null; give a JSON schema as an object, or {{}} for any JSON.")
    return schema


def _show(reply: Reply, shared: _Shared) -> str:
    pieces = []
    try:
        for piece in reply:
            pieces.append(piece)
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print(flush=True)
    if reply.finish_reason == "length" and (sys.stderr.isatty() or shared.json_schema is not None):
        note("[Cut short by --max-tokens or by the model's context.]")
    return "".join(pieces)


@_with_shared_options
def run(
    shared: _Shared,
    folder: options.Folder,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT", help="The prompt. Piped text is put before it. Give - to use only the piped text."
        ),
    ] = None,
    prompts: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Answer many prompts in batches, and print JSON Lines. Each line of FILE is a prompt, or a JSON "
            "object with a prompt or messages. - is standard input.",
        ),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, even if the model can chat.")] = False,
    recommended_sampling: Annotated[
        bool,
        typer.Option("--recommended-sampling", help="Sample as generation_config.json says, instead of greedily."),
    ] = False,
) -> None:
    """Answer a prompt, or continue it if the model has no chat template."""
    if (prompt is None) == (prompts is None):
        raise typer.BadParameter("Give either a PROMPT or --prompts FILE.")
    if raw and (shared.system is not None or shared.think is not None):
        flag = "--system" if shared.system is not None else "--think" if shared.think else "--no-think"
        raise InputError(f"{flag} needs the chat template, and --raw turns that off. Give only one of them.")
    started = time.monotonic()
    chosen = shared.reply_options(recommended_sampling=recommended_sampling)
    lines = [] if prompts is None else read_prompts(prompts)
    model = shared.load(folder)
    plain = raw or (shared.system is None and not shared.think and not model.has_chat_template)
    if plain:
        chosen.pop("reasoning_effort", None)

    def request(text: str) -> str | Messages:
        return text if plain else [*shared.opening(), {"role": "user", "content": text}]

    if prompt is not None:
        text = read_input() if prompt == "-" else with_piped_input(prompt, started)
        _show(model.stream(request(text), **chosen), shared)
        return
    piped = "" if is_standard_input(str(prompts)) else with_piped_input("", started)

    def request_of(line: Line) -> str | Messages:
        if isinstance(line.prompt, str):
            return request(f"{piped}\n\n{line.prompt}" if piped else line.prompt)
        if raw or piped or shared.system is not None:
            other = "--raw" if raw else "piped text" if piped else "--system"
            raise InputError(f"{line.name} has messages, which cannot be used with {other}. Give only one of them.")
        return line.prompt

    with closing(model._complete_all({line.name: request_of(line) for line in lines}, chosen)) as replies:
        for line, whole in zip(lines, replies, strict=True):
            print(line.answered(whole.parts.content, whole.finish), flush=True)


@_with_shared_options
def chat(shared: _Shared, folder: options.Folder) -> None:
    """Chat with a model. /clear forgets the conversation; /exit or Ctrl-D leaves; Ctrl-C stops a reply.

    Sampling settings that are not given come from the model's generation_config.json.
    """
    chosen = shared.reply_options(recommended_sampling=True)
    model, messages = shared.load(folder), shared.opening()
    model.stream([*messages, {"role": "user", "content": ""}], **chosen).close()  # This refuses bad options now.
    if interactive := sys.stdin.isatty():
        enable_line_editing()
        note("/clear forgets the conversation; /exit or Ctrl-D leaves.")

    while (line := _read_line("> " if interactive else "")) not in (None, "/exit", "/quit", "/bye"):
        if line == "/clear":
            messages = shared.opening()
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = _show(model.stream(asked, **chosen), shared)
                messages = [*asked, {"role": "assistant", "content": answer}]
            except (InputError, KeyboardInterrupt) as problem:
                if not interactive:
                    raise
                note(f"Error: {problem} /clear starts afresh." if isinstance(problem, InputError) else "[Stopped.]")


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InputError("The input is not valid text in this terminal's encoding. Give it as UTF-8.") from None
