"""A hidden folder beside an output, in which long work keeps what it has finished, so that it can resume."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar, cast

import xxhash

from taut.errors import TautError
from taut.store.staging import claim, explaining, staged_file

_PREFIX = ".taut-resume-"
_Json = TypeVar("_Json")


def key_of(*facts: object) -> str:
    """A folder name that changes with any of the facts."""
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())


def remembered(path: Path, work_out: Callable[[], _Json]) -> _Json:
    """What `path` holds, if it can be read; otherwise the result is worked out and kept there."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return cast("_Json", json.loads(path.read_bytes()))
    result = work_out()
    with staged_file(path) as staging:
        staging.write_text(json.dumps(result))
    return result


@contextlib.contextmanager
def workspace(output: Path, key: str) -> Iterator[Path]:
    """Work under another key is dropped. A folder that holds any work is removed only on success."""
    target = Path(os.path.realpath(output))
    root = target.with_name(_PREFIX + key_of(target.name))
    with explaining(output):
        root.mkdir(exist_ok=True)
        descriptor = os.open(root, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            claim(descriptor, output)
            for other in set(root.iterdir()) - {root / key}:
                shutil.rmtree(other, ignore_errors=True)
            (root / key).mkdir(exist_ok=True)
            try:
                with explaining(output):
                    yield root / key
            except BaseException as problem:
                if not any(path.is_file() for path in root.rglob("*")):
                    shutil.rmtree(root, ignore_errors=True)
                elif isinstance(problem, TautError):
                    problem.args = (f"{problem} The same command resumes from {root}; delete that to give up.",)
                raise
            shutil.rmtree(root, ignore_errors=True)
        finally:
            os.close(descriptor)
