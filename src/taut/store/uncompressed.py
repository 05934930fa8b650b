"""Tell the user of a command that a model from the Hub runs uncompressed. From Python, nothing is shown."""

import logging
from collections.abc import Callable
from pathlib import Path

from taut.store.folder import is_taut_folder
from taut.store.hf_config import CONFIG, QUANTIZATION_KEY
from taut.store.model_store import made_from
from taut.store.text import read_object
from taut.system.process import shell_command

_LOG = logging.getLogger(__name__)


def announce_if_uncompressed(name: str, folder: Path) -> None:
    """Log the advice for the Hub model `name`, whose config is in `folder`."""
    if not _LOG.handlers or is_taut_folder(folder) or read_object(folder / CONFIG).get(QUANTIZATION_KEY):
        return
    if stored := made_from(name):
        advice = f"For the compressed model in your store, give {' or '.join(stored)} instead."
    else:
        advice = f"`taut pull {shell_command(name)}` stores a smaller and faster copy."
    _LOG.info("%s runs uncompressed. %s", name, advice)


def show_announcements(show: Callable[[str], None]) -> None:
    """From now on, pass each piece of advice to `show`, once."""
    seen: set[str] = set()

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (text := record.getMessage()) not in seen:
                seen.add(text)
                show(text)

    _LOG.handlers, _LOG.propagate = [Handler()], False
    _LOG.setLevel(logging.INFO)
