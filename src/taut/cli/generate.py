"""taut run and taut chat."""

import sys
import time
from typing import Annotated, Any

import typer

import taut
from taut.cli import options
from taut.cli.output import note, printable
from taut.cli.standard_input import read_input, with_piped_input
from taut.errors import InputError
from taut.lm.model import DEFAULT_MAX_TOKENS
from taut.lm.text.reply import Reply
from taut.system.streams import enable_line_editing


def _show(reply: Reply) -> str:
    pieces = []
    try:
        for piece in reply:
            pieces.append(piece)
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print(flush=True)
    if reply.finish_reason == "length" and sys.stderr.isatty():
        note("[Cut short by --max-tokens or by the model's context.]")
    return "".join(pieces)


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _given(think: bool | None, **values: object) -> dict[str, Any]:
    values["reasoning_effort"] = None if think is None else "medium" if think else "none"
    return {name: value for name, value in values.items() if value is not None}


def run(
    folder: options.Folder,
    prompt: Annotated[
        str,
        typer.Argument(
            metavar="PROMPT", help="The prompt. Piped text is put before it. Give - to use only the piped text."
        ),
    ],
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, even if the model can chat.")] = False,
    recommended_sampling: Annotated[
        bool,
        typer.Option("--recommended-sampling", help="Sample as generation_config.json says, instead of greedily."),
    ] = False,
    system: options.System = None,
    max_tokens: options.MaxTokens = DEFAULT_MAX_TOKENS,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.Penalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    think: options.Think = None,
    kv: options.Kv = "f16",
    kv_budget: options.KvBudget = None,
    kv_policy: options.KvPolicy = None,
    kv_store: options.KvStore = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
) -> None:
    """Answer one prompt, or continue it if the model has no chat template."""
    if raw and (system is not None or think is not None):
        flag = "--system" if system is not None else "--think" if think else "--no-think"
        raise InputError(f"{flag} needs the chat template, and --raw turns that off. Give only one of them.")
    started = time.monotonic()
    model = taut.load(
        folder, threads=threads, device=device, kv=kv, kv_budget=kv_budget, kv_policy=kv_policy, kv_store=kv_store
    )
    prompt = read_input() if prompt == "-" else with_piped_input(prompt, started)
    plain = raw or (system is None and not think and not model.has_chat_template)
    request = prompt if plain else [*_opening(system), {"role": "user", "content": prompt}]
    chosen = _given(
        None if plain else think,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
    )
    _show(model.stream(request, recommended_sampling=recommended_sampling, **chosen))


def chat(
    folder: options.Folder,
    system: options.System = None,
    max_tokens: options.MaxTokens = DEFAULT_MAX_TOKENS,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.Penalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    think: options.Think = None,
    kv: options.Kv = "f16",
    kv_budget: options.KvBudget = None,
    kv_policy: options.KvPolicy = None,
    kv_store: options.KvStore = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
) -> None:
    """Talk with a model. /clear forgets the conversation; /exit or Ctrl-D leaves; Ctrl-C stops a reply.

    Sampling settings that are not given come from the model's generation_config.json.
    """
    model = taut.load(
        folder, threads=threads, device=device, kv=kv, kv_budget=kv_budget, kv_policy=kv_policy, kv_store=kv_store
    )
    sampling = _given(
        think,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        recommended_sampling=True,
    )
    messages = _opening(system)
    model.stream([*messages, {"role": "user", "content": ""}], **sampling).close()  # Refuses a bad set-up now.
    if interactive := sys.stdin.isatty():
        enable_line_editing()
        note("/clear forgets the conversation; /exit or Ctrl-D leaves.")

    while (line := _read_line("> " if interactive else "")) not in (None, "/exit", "/quit"):
        if line == "/clear":
            messages = _opening(system)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _show(model.stream(asked, **sampling))}]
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
