"""Keep the finished steps of a long job in a hidden folder beside its output, so that the job can resume."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar, cast

import xxhash

from taut.errors import TautError
from taut.store.folder import describe_files
from taut.store.staging import another_run_error, explaining, staged_file
from taut.store.work_folders import locked_folder, remove, resume_folder

_CHECKSUM = ".checksum"
_Json = TypeVar("_Json")


def key_of(*facts: object) -> str:
    """Return a hash of the facts, for use as a file or folder name."""
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())


def mark_finished(path: Path) -> None:
    """Record the checksum of a file or a folder in a workspace. A later run keeps only what still matches one."""
    with explaining(path):
        path.with_name(path.name + _CHECKSUM).write_bytes(_checksum_of(path))


@contextlib.contextmanager
def finished_file(path: Path) -> Iterator[Path]:
    """Write a file as `staged_file` does, and mark it finished so that a later run may resume from it."""
    with staged_file(path) as staging:
        yield staging
    mark_finished(path)


def remembered(path: Path, work_out: Callable[[], _Json]) -> _Json:
    """Return the JSON value saved at `path` in a workspace. If there is none, compute it and save it there."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return cast("_Json", json.loads(path.read_bytes()))
    result = work_out()
    with finished_file(path) as staging:
        staging.write_text(json.dumps(result), encoding="utf-8", newline="\n")
    return result


@contextlib.contextmanager
def workspace(output: Path, key: str) -> Iterator[Path]:
    """Yield a folder that holds only intact, finished work under this key. It is removed on success, or if empty."""
    root = resume_folder(Path(os.path.realpath(output)))
    with explaining(output), locked_folder(root) as is_ours:
        if not is_ours:
            raise another_run_error(output)
        for other in set(root.iterdir()) - {root / key}:
            remove(other)
        _remove_unverified(root / key)
        (root / key).mkdir(exist_ok=True)
        try:
            with explaining(output):
                yield root / key
        except BaseException as problem:
            if not any(path.is_file() for path in root.rglob("*")):
                remove(root)
            elif isinstance(problem, TautError):
                problem.args = (f"{problem} The same command resumes from {root}; delete that to give up.",)
            raise
        remove(root)


def _checksum_of(path: Path) -> bytes:
    files = [path, *sorted(path.rglob("*"))]
    names = [file.relative_to(path.parent).as_posix() for file in files if file.is_file()]
    return key_of(describe_files(path.parent, names, [])).encode()


def _remove_unverified(path: Path) -> None:
    """Remove everything that does not match a recorded checksum, and the folders that this leaves empty."""
    record = path.with_name(path.name + _CHECKSUM)
    with contextlib.suppress(OSError):
        if record.read_bytes() == _checksum_of(path):
            return
    remove(record)
    if path.is_dir() and not path.is_symlink():
        for name in {inner.name.removesuffix(_CHECKSUM) or inner.name for inner in path.iterdir()}:
            _remove_unverified(path / name)
        if any(path.iterdir()):
            return
    remove(path)
