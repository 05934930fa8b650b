"""Read a prompt's text from standard input."""

import os
import stat
import sys
import time
from pathlib import Path

from taut.errors import InputError
from taut.lm.text.media import MediaError, media_in
from taut.report.terminal import note
from taut.system.streams import is_pipe, wait_until_readable

_MOST_BYTES = 64_000_000
_WAIT_SECONDS = 2  # A pipe has this long to send its first byte, counted from before the model is loaded.


def read_input() -> str:
    data = sys.stdin.buffer.read(_MOST_BYTES + 1) if sys.stdin else b""
    if len(data) > _MOST_BYTES:
        raise InputError(f"Standard input has more than the limit of {_MOST_BYTES:,} bytes. Give a shorter text.")
    if kind := media_in(data):
        raise MediaError("Standard input", kind)
    return data.decode("utf-8-sig", "surrogateescape")


def is_standard_input(path: str) -> bool:
    """Say whether a path is - or another name for standard input, such as /dev/stdin."""
    try:
        return path == "-" or os.path.samestat(Path(path).stat(), os.fstat(0))
    except OSError:
        return False


def with_piped_input(prompt: str, started: float) -> str:
    """Put what is piped in before the prompt. A parent process may leave a pipe open and never write to it."""
    try:
        descriptor = sys.stdin.fileno()
        mode = os.fstat(descriptor).st_mode
    except (AttributeError, OSError, ValueError):  # There is no standard input.
        return prompt
    if stat.S_ISREG(mode):
        # The caller is reading it, as in `while read line; do taut run ...; done < file`.
        if os.lseek(descriptor, 0, os.SEEK_CUR):
            return prompt
    elif not is_pipe(descriptor):
        return prompt
    elif not wait_until_readable(descriptor, max(0, started + _WAIT_SECONDS - time.monotonic())):
        note("Standard input is open but has sent nothing, so it is not used. To wait for it, give - as the prompt.")
        return prompt
    piped = read_input()
    if not piped.strip():
        return prompt
    note(f"Put {len(piped):,} characters from standard input before the prompt. To leave them unread, add </dev/null.")
    return "\n\n".join(part for part in (piped.rstrip("\r\n"), prompt) if part)
