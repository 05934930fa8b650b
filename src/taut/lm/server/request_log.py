"""Log one line for each request. No line holds any text of a prompt or a reply."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from taut.lm.server.job import Job

_KEY = "taut.entry"
_MOST_UNWRITTEN = 10_000
_STANDARD_ERROR = 2


@dataclass
class Entry:
    """The facts of one request, which are filled in while it is served."""

    started: float = field(default_factory=time.monotonic)
    status: int | None = None
    failure: int | None = None  # A response that has begun with 200 may still end with this status.
    facts: dict[str, object] = field(default_factory=dict)

    def add_job(self, job: Job) -> None:
        self.facts |= {"prompt": job.prompt_tokens, "cached": job.cached_tokens, "generated": job.generated_tokens}
        if job.generated_tokens:
            self.facts["first_token"] = f"{job.prefill_seconds:.2f}s"
            self.facts["tokens_per_s"] = f"{job.timings()['predicted_per_second']:.1f}"

    def line(self, scope: Scope) -> str:
        """Each word is percent-encoded, so that it can neither end the line nor pass for another word."""
        facts = self.facts | {"total": f"{time.monotonic() - self.started:.2f}s"}
        words = [scope["method"], scope["path"], self.failure or self.status or 499]
        return " ".join([*map(_word, words), *(f"{name}={_word(value)}" for name, value in facts.items())])


def _word(value: object) -> str:
    return quote(str(value)[:100], safe="/:@", errors="replace")


def entry_of(scope: Scope) -> Entry:
    return scope[_KEY]  # type: ignore[no-any-return]


def recorded(app: ASGIApp, count: Callable[[str, int], None], log: Callable[[str], object]) -> ASGIApp:
    """Wrap the app, so that `count` gets each response's path and status as it begins, and `log` a line as it ends."""

    async def record(scope: Scope, receive: Receive, send: Send) -> None:
        entry = scope[_KEY] = Entry()

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                count(scope["path"], message["status"])
            await send(message)

        try:
            await app(scope, receive, watch)
        finally:
            # Each visit to the chat page asks for dozens of files.
            if not (scope["path"].startswith("/page/") and entry.status in (200, 304)):
                log(entry.line(scope))

    return record


class LogWriter:
    """This writes lines to standard error from a thread of its own, so that a pipe that nobody reads stops no reply."""

    def __init__(self) -> None:
        self._lines: queue.Queue[bytes] = queue.Queue(_MOST_UNWRITTEN)
        self._thread = threading.Thread(target=self._write_lines, name="taut log", daemon=True)
        self._thread.start()

    def write(self, line: str) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(time.strftime("%Y-%m-%d %H:%M:%S ").encode() + line.encode("unicode_escape") + b"\n")

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(b"")
        self._thread.join(1)

    def _write_lines(self) -> None:
        while line := self._lines.get():
            with contextlib.suppress(OSError):
                os.write(_STANDARD_ERROR, line)  # Python could not exit while this thread held sys.stderr's lock.
