"""Define `taut run` and `taut chat`."""

import sys
import time
from contextlib import closing
from typing import Annotated, Any

import typer

from taut.cli import options
from taut.cli.chat_options import Settings, with_settings
from taut.cli.chat_output import note_ending, note_row, note_stats, print_reply
from taut.cli.prompt_file import Line, read_prompts
from taut.cli.standard_input import is_standard_input, read_input, with_piped_input
from taut.errors import InputError
from taut.lm.model import Model
from taut.lm.text.chat import Messages
from taut.system.streams import is_terminal


def _load(shared: Settings, folder: str) -> Model:
    start = time.monotonic()
    model = shared.load(folder)
    if shared.verbose:
        note_row("Load", f"{time.monotonic() - start:.2f} s")
    return model


def _answer(model: Model, request: str | Messages, chosen: dict[str, Any], shared: Settings, *, watched: bool) -> str:
    """Print one reply. If someone watches it, its reasoning is dimmed, and gets the room that it needs."""
    if watched and shared.think is not False and model._can_reason:
        chosen = {"max_tokens": model.context_length} | chosen
    reply = model._stream(request, chosen, thoughts=watched)
    answer = print_reply(reply)
    note_ending(reply, chosen, model.context_length)
    if shared.verbose:
        note_stats(reply)
    return answer


@with_settings
def run(
    shared: Settings,
    folder: options.Folder,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="[PROMPT]",
            help="The prompt. Piped text is put before it. Without one, piped text is the prompt, or a chat opens.",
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
    """Chat with a model, or answer one prompt. A model that has no chat template continues the prompt."""
    if prompt is not None and prompts is not None:
        raise typer.BadParameter("Give either a PROMPT or --prompts FILE.")
    if prompt is None and prompts is None and is_terminal(sys.stdin):
        if raw:
            raise InputError("--raw needs a PROMPT or piped text to continue. To open a chat, leave it out.")
        _chat(shared, folder)
        return
    if raw and shared.compress_prompt is not None:
        raise InputError("--compress-prompt shortens messages, and --raw sends none. Give only one of them.")
    if raw and (shared.system is not None or shared.think is not None):
        flag = "--system" if shared.system is not None else "--think" if shared.think else "--no-think"
        raise InputError(f"{flag} needs the chat template, and --raw turns that off. Give only one of them.")
    started = time.monotonic()
    chosen = shared.reply_options(recommended_sampling=recommended_sampling)
    lines = [] if prompts is None else read_prompts(prompts)
    text = read_input() if prompt is None and prompts is None else None
    if text is not None and not text.strip():
        raise InputError("There is no PROMPT, and standard input is empty. Give a prompt, or run this in a terminal.")
    model = _load(shared, folder)
    plain = raw or (shared.system is None and not shared.think and not model.has_chat_template)
    if plain:
        chosen.pop("reasoning_effort", None)

    def request(text: str) -> str | Messages:
        return text if plain else [*shared.opening(), {"role": "user", "content": text}]

    if prompt is not None:
        text = read_input() if prompt == "-" else with_piped_input(prompt, started)
    if text is not None:
        _answer(model, request(text), chosen, shared, watched=not plain and is_terminal(sys.stdout))
        return
    piped = "" if is_standard_input(str(prompts)) else with_piped_input("", started)

    def request_of(line: Line) -> str | Messages:
        if isinstance(line.prompt, str):
            return request(f"{piped}\n\n{line.prompt}" if piped else line.prompt)
        if raw or piped or shared.system is not None:
            other = "--raw" if raw else "piped text" if piped else "--system"
            raise InputError(f"{line.name} has messages, which cannot be used with {other}. Give only one of them.")
        return line.prompt

    started = time.monotonic()
    with closing(model._complete_all({line.name: request_of(line) for line in lines}, chosen)) as replies:
        for line, whole in zip(lines, replies, strict=True):
            print(line.answered(whole.parts.content, whole.finish), flush=True)
    if shared.verbose:
        note_row("Replies", f"{len(lines):,} in {time.monotonic() - started:.2f} s")


@with_settings
def chat(shared: Settings, folder: options.Folder) -> None:
    """Chat with a model, as `taut run` does without a prompt. Each line of piped input is one message.

    Sampling settings that are not given come from the model's generation_config.json.
    """
    _chat(shared, folder)


def _chat(shared: Settings, folder: str) -> None:
    chosen = shared.reply_options(recommended_sampling=True)
    model, messages = _load(shared, folder), shared.opening()
    if not model.has_chat_template:
        raise InputError(f"{folder} has no chat template, so it cannot chat. Give `taut run` a PROMPT to continue.")
    if is_terminal(sys.stdin):
        from taut.cli.chat import Chat

        Chat(model, shared, chosen).run()
        return
    model.stream([*messages, {"role": "user", "content": ""}], **chosen).close()  # This refuses bad options now.
    while (line := _read_line()) not in (None, "/exit", "/quit", "/bye"):
        if line == "/clear":
            messages = shared.opening()
        elif line:
            messages.append({"role": "user", "content": line})
            messages.append({"role": "assistant", "content": _answer(model, messages, chosen, shared, watched=False)})


def _read_line() -> str | None:
    try:
        return input().strip() if sys.stdin else None
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InputError("The input is not valid text in this terminal's encoding. Give it as UTF-8.") from None
