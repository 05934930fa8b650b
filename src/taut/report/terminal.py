"""Print progress and notes to standard error."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

_LOG_SECONDS = 15


def printable(text: str) -> str:
    """Replace control characters, so that text from a file or a model cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[..., None]]:
    """Yield a callback that shows progress: a bar for each stage on a terminal, or an occasional line in a log.

    A stage starts when it first reports progress.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn

    console = Console(stderr=True)
    columns = ("{task.description:<24}", BarColumn(bar_width=24), TaskProgressColumn(), "{task.fields[status]}")
    stages: dict[str, tuple[TaskID, float, float]] = {}
    next_line = 0.0

    def update(stage: str, share: float, detail: str = "") -> None:
        nonlocal next_line
        now = time.monotonic()
        if stage not in stages:
            if console.is_interactive:
                bars.start()  # This waits for the first stage, because a download draws its own bars.
            stages[stage], next_line = (bars.add_task(stage, total=1, status=""), now, share), 0.0
        task, start, first_share = stages[stage]  # A resumed stage does not start from zero.
        gained = share - first_share
        status = f"{clock((now - start) * (1 - share) / gained)} left" if gained > 0 else "starting"
        status = f"done in {clock(now - start)}" if share >= 1 else status
        status += f", {detail}" if detail else ""
        bars.update(task, completed=share, status=status)
        if not console.is_interactive and ((gained > 0 and now >= next_line) or share >= 1):
            note(f"{stage}: {share:.0%}, {status}")
            next_line = now + _LOG_SECONDS

    bars = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
    try:
        yield update
    finally:
        if bars.live.is_started:
            bars.stop()
