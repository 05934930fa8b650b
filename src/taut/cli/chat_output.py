"""Print a reply as it comes, and what it cost."""

import sys
from collections.abc import Mapping
from typing import Any

from taut.lm.model import DEFAULT_MAX_TOKENS
from taut.lm.text.reply import Reply, Thought
from taut.report.terminal import note, printable
from taut.system.streams import is_terminal

_EXCERPT_CHARACTERS = 60


def _print_dimmed(text: str) -> None:
    from rich.console import Console

    Console().out(printable(text), style="dim", end="", highlight=False)


def print_reply(reply: Reply) -> str:
    """Print the reply, with any reasoning dimmed, and return its answer."""
    pieces, is_reasoning, is_shown = [], False, is_terminal(sys.stdout)
    try:
        for piece in reply:
            if isinstance(piece, Thought):
                _print_dimmed(piece if is_reasoning else f"[Reasoning]\n{piece}")
            else:
                if is_reasoning:
                    _print_dimmed("\n[End of reasoning]\n\n")
                pieces.append(piece)
                print(printable(piece) if is_shown else piece, end="", flush=True)
            is_reasoning = isinstance(piece, Thought)
    finally:
        print(flush=True)
    return "".join(pieces)


def note_ending(reply: Reply, options: Mapping[str, Any], context: int) -> None:
    """Say why a reply was cut short. A script's log is told only if that spoils its JSON."""
    if reply.finish_reason != "length" or not (is_terminal(sys.stderr) or "json_schema" in options):
        return
    if reply.stats.prompt_tokens + reply.stats.reply_tokens >= context:
        note(f"[Cut short by the model's context of {context:,} tokens.]")
    else:
        note(f"[Cut short by --max-tokens, which is {options.get('max_tokens', DEFAULT_MAX_TOKENS):,}.]")


def note_row(name: str, text: str) -> None:
    note(f"{name:<13}{text}")


def _speed(tokens: int, seconds: float) -> str:
    return f" in {seconds:.2f} s, {tokens / seconds:,.1f} tokens/s" if tokens > 0 and seconds > 0 else ""


def note_stats(reply: Reply) -> None:
    stats = reply.stats
    if stats.compression_seconds:
        note_row("Compression", f"{stats.compression_seconds:.2f} s")
        for passage in reply.dropped[max(reply.dropped)]:
            note_row("Dropped", " ".join(passage.split())[:_EXCERPT_CHARACTERS] + " ...")
    if stats.reply_tokens:
        computed = stats.prompt_tokens - stats.cached_tokens
        prefill = f"{stats.cached_tokens:,} cached, and {computed:,}{_speed(computed, stats.prompt_seconds)}"
        note_row("Prompt", f"{stats.prompt_tokens:,} tokens: {prefill}")
        # The first token comes with the prompt's pass, so it is in neither the reply's time nor its rate.
        note_row("Reply", f"{stats.reply_tokens:,} tokens{_speed(stats.reply_tokens - 1, stats.reply_seconds)}")
    if stats.draft_tokens:
        share = stats.accepted_tokens / stats.draft_tokens
        note_row("Draft", f"{stats.accepted_tokens:,} of {stats.draft_tokens:,} tokens accepted, {share:.0%}")
