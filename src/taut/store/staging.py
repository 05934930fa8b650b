"""Writing a folder or a file so that it appears whole or not at all, and never at the cost of something else."""

import contextlib
import ctypes
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from taut.errors import ModelError, OutputError
from taut.store.folder import MANIFEST, read_manifest

START_OVER = "Add --force to start over, or choose another output."
_PARTIAL = ".taut-partial-"


@contextlib.contextmanager
def staged_folder(output: Path, *, force: bool, needed_bytes: int) -> Iterator[Path]:
    """Yields a hidden folder beside the destination, and renames it into place on success."""
    with explaining(output):
        target = check_destination(output, force=force)
        _remove_abandoned(target.parent)
        check_free_space(output, needed_bytes)
        staging = target.with_name(_PARTIAL + secrets.token_hex(8))
        staging.mkdir()
        try:
            with _opened(staging) as descriptor:
                with contextlib.suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                yield staging
                _publish(staging, check_destination(target, force=force))
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def staged_file(output: Path) -> Iterator[Path]:
    """Yields a hidden name with the same ending, and renames it over the destination on success."""
    target = Path(os.path.realpath(output))
    staging = target.with_name(f"{_PARTIAL}{secrets.token_hex(4)}-{output.name[-100:]}")
    with explaining(output):
        try:
            yield staging
            with _opened(staging) as descriptor:
                os.fsync(descriptor)
            staging.replace(target)
        finally:
            staging.unlink(missing_ok=True)


def check_file_destination(output: Path, *, force: bool) -> None:
    with explaining(output):
        target = Path(os.path.realpath(output))
        _check_parent(output, target)
        if target.exists() and not target.is_file():
            raise OutputError(f"Cannot write {output}: it is not an ordinary file. Choose another name.")
        if target.exists() and not force:
            raise OutputError(f"{output} already exists. Add --force to replace it, or choose another name.")
        if not os.access(target.parent, os.W_OK):
            raise OutputError(f"Cannot write {output}: its folder is read-only. Choose another folder.")


def claim(descriptor: int, output: Path) -> None:
    """Locks an open file for as long as it stays open, to keep a second run from writing `output`."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as problem:  # Some network file systems have no locks.
        if problem.errno in (errno.EAGAIN, errno.EACCES):
            raise OutputError(f"Another run is writing {output}. Wait for it, or choose another output.") from None


def check_destination(output: Path, *, force: bool) -> Path:
    """Returns the real path, if a model may be written there."""
    with explaining(output):
        target = Path(os.path.realpath(output))
        _check_target(output, target, force)
    return target


def check_free_space(output: Path, needed_bytes: int, *, already_in: Path | None = None) -> None:
    """What an earlier run left in the folder `already_in` counts toward the need."""
    needed_bytes -= sum(path.stat().st_size for path in already_in.rglob("*")) if already_in else 0
    if (free := shutil.disk_usage(Path(os.path.realpath(output)).parent).free) < needed_bytes:
        raise OutputError(
            f"Cannot write {output}: its disk has {free / 1e6:,.0f} MB free, and about "
            f"{needed_bytes / 1e6:,.0f} MB are needed. Free some space or choose another disk."
        )


def check_empty_destination(output: Path) -> None:
    """For a folder that is no taut model, and so is never replaced."""
    with explaining(output):
        if output.is_dir() and any(output.iterdir()):
            raise OutputError(f"Cannot write {output}: it already holds files. Choose a new or empty folder.")
    check_destination(output, force=False)


@contextlib.contextmanager
def explaining(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        raise OutputError(
            f"Cannot write {output}: {problem.strerror or problem}. Check the free space and permissions there."
        ) from None


def _check_parent(output: Path, target: Path) -> None:
    if not target.parent.is_dir():
        raise OutputError(f"Cannot write {output}: the folder {target.parent} does not exist. Create it first.")


def _check_target(output: Path, target: Path, force: bool) -> None:
    _check_parent(output, target)
    if not target.exists():
        return
    if not target.is_dir():
        raise OutputError(f"Cannot write {output}: it is a file, and the output is a folder. Choose another name.")
    if os.path.ismount(target):
        raise OutputError(f"Cannot write {output}: a mount point cannot be replaced. Name a folder inside it.")
    if not any(target.iterdir()):
        return
    if not (target / MANIFEST).is_file():
        raise OutputError(
            f"Cannot write {output}: it holds files that are not a taut model, and even --force leaves those alone. "
            "Choose a new or empty folder."
        )
    if not force:
        raise OutputError(f"{output} already holds a model. Add --force to replace it, or choose another folder.")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path) -> None:
    """A killed run leaves its folder but not its lock. An empty one may be about to be locked."""
    for leftover in parent.glob(_PARTIAL + "?" * 16):
        with contextlib.suppress(OSError), _opened(leftover) as descriptor:
            if any(leftover.iterdir()):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(leftover)


def _publish(staging: Path, target: Path) -> None:
    for path in [*staging.iterdir(), staging]:
        with _opened(path) as descriptor:
            os.fsync(descriptor)
    if (target / MANIFEST).exists():
        _keep_other_files(target, staging)
        _exchange(staging, target)
    else:
        staging.rename(target)


def _keep_other_files(old: Path, new: Path) -> None:
    """Replacing a model keeps whatever else its owner put in the folder."""
    replaced = {path.name for path in new.iterdir()}
    with contextlib.suppress(ModelError):
        replaced |= set(read_manifest(old).files)

    def skip(folder: str, names: list[str]) -> set[str]:
        return replaced if Path(folder) == old else set()

    shutil.copytree(old, new, symlinks=True, ignore=skip, dirs_exist_ok=True)


def _swap_at_once(new: Path, old: Path) -> bool:
    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(current_folder, bytes(new), current_folder, bytes(old), exchange) == 0)


def _exchange(new: Path, old: Path) -> None:
    """Swaps two folders: in one step where the system can, else so that both exist at every moment."""
    if _swap_at_once(new, old):
        return
    aside = old.rename(old.with_name(f"{old.name}.replaced-{secrets.token_hex(4)}"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)
