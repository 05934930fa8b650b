"""Write a folder or a file atomically: it appears whole or not at all, and destroys nothing else."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from taut.errors import OutputError
from taut.store.folder import MANIFEST, record_originals
from taut.store.replacing import finish_abandoned, replace_model
from taut.store.work_folders import partial_folder, remove_abandoned, remove_if_abandoned, resume_folder
from taut.store.written_files import WrittenFiles
from taut.system.files import (
    files_in_use,
    flush_to_disk,
    opened,
    rename_folder,
    replace_file,
    status_changed_ns,
    try_lock,
)

START_OVER = "Add --force to start over, or choose another output."


@contextlib.contextmanager
def staged_folder(output: Path, *, force: bool, needed_bytes: int) -> Iterator[Path]:
    """Yield a hidden folder beside the destination, and rename it into place on success."""
    with explaining(output):
        target = check_destination(output, force=force)
        check_free_space(output, needed_bytes)
        with partial_folder(target) as staging:
            yield staging
            record_originals(staging)
            flush(*staging.rglob("*"), staging)
            if (check_destination(target, force=force) / MANIFEST).exists():
                replace_model(staging, target)
            else:
                rename_folder(staging, target)
        _remove_superseded_work(target)


@contextlib.contextmanager
def staged_file(output: Path) -> Iterator[Path]:
    """Yield a path of the same name in a hidden folder, and rename that file over the destination on success."""
    target = Path(os.path.realpath(output))
    with explaining(output):
        remove_abandoned(target.parent, output.name)
        with partial_folder(target) as folder:
            yield (staging := folder / output.name)
            flush(staging)
            with contextlib.suppress(OSError):  # A private file stays private when it is replaced.
                shutil.copymode(target, staging)
            replace_file(staging, target)


def check_file_destination(output: Path, *, force: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Raise unless a file may be written there. Even `force` does not replace one of the run's `inputs`."""
    with explaining(output):
        target = Path(os.path.realpath(output))
        _check_parent(output, target)
        remove_abandoned(target.parent, output.name)
        if target.exists() and any(path and path.exists() and path.samefile(target) for path in inputs):
            raise OutputError(f"Cannot write {output}: it is also an input. Choose another name.")
        if target.exists() and not target.is_file():
            raise OutputError(f"Cannot write {output}: it is not an ordinary file. Choose another name.")
        if target.exists() and not force:
            raise OutputError(f"{output} already exists. Add --force to replace it, or choose another name.")
        check_not_in_use(output, [target])
        if not os.access(target.parent, os.W_OK):
            raise OutputError(f"Cannot write {output}: its folder is read-only. Choose another folder.")


def claim(descriptor: int, output: Path) -> None:
    """Lock an open file for as long as it stays open, to keep a second run from writing `output`."""
    if try_lock(descriptor) is False:
        raise another_run_error(output)


def another_run_error(output: Path) -> OutputError:
    return OutputError(f"Another run is writing {output}. Wait for it, or choose another output.")


def check_destination(output: Path, *, force: bool) -> Path:
    """Return the real path, if a model may be written there. First clean up what killed runs left there."""
    with explaining(output):
        target = Path(os.path.realpath(output))
        _check_parent(output, target)
        if target.name:
            finish_abandoned(target)
            _remove_superseded_work(target)
        for folder in (target.parent, target):
            remove_abandoned(folder)
        _check_target(output, target, force)
    return target


def check_free_space(output: Path, needed_bytes: int, *, already_in: Path | None = None) -> None:
    """Raise if the disk lacks room. What an earlier run left in the folder `already_in` counts as written."""
    needed_bytes -= sum(path.stat().st_size for path in already_in.rglob("*")) if already_in else 0
    if (free := shutil.disk_usage(Path(os.path.realpath(output)).parent).free) < needed_bytes:
        raise OutputError(
            f"Cannot write {output}: its disk has {free / 1e6:,.0f} MB free, and about "
            f"{needed_bytes / 1e6:,.0f} MB are needed. Free some space or choose another disk."
        )


def check_empty_destination(output: Path) -> None:
    """Raise unless the folder is new or empty. This is for outputs other than taut models, which are never replaced."""
    with explaining(output):
        remove_abandoned(output)
        if output.is_dir() and any(output.iterdir()):
            raise OutputError(f"Cannot write {output}: it already holds files. Choose a new or empty folder.")
    check_destination(output, force=False)


@contextlib.contextmanager
def explaining(output: Path) -> Iterator[None]:
    """Turn an OSError in the block into an OutputError that names `output`."""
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
    if not target.exists():
        return
    if not target.is_dir():
        raise OutputError(f"Cannot write {output}: it is a file, and the output is a folder. Choose another name.")
    if os.path.ismount(target):
        raise OutputError(f"Cannot write {output}: a mount point cannot be replaced. Name a folder inside it.")
    if not any(target.iterdir()):
        return
    if not WrittenFiles(target).is_model():
        stray = f" (its {MANIFEST} is not a manifest of them)" if (target / MANIFEST).exists() else ""
        raise OutputError(
            f"Cannot write {output}: it holds files that are not a taut model{stray}, and even --force leaves those "
            "alone. Choose a new or empty folder."
        )
    if not force:
        raise OutputError(f"{output} already holds a model. Add --force to replace it, or choose another folder.")
    check_not_in_use(output, target.glob("*.safetensors"))


def check_not_in_use(output: Path, files: Iterable[Path]) -> None:
    """Raise if any of these files of `output` cannot be replaced or removed, since a program has it open."""
    if used := files_in_use(files):
        raise OutputError(
            f"Cannot change {output}: {used[0].name} is in use, and Windows neither replaces nor removes such a file. "
            "Stop the program that has it open. If this run reads it, choose another output."
        )


def _remove_superseded_work(target: Path) -> None:
    """Remove saved work that is older than the model in `target`. A killed run left it, and none will resume it."""
    with contextlib.suppress(OSError):
        published, work = status_changed_ns(target / MANIFEST), resume_folder(target)
        if all(path.stat().st_mtime_ns <= published for path in work.rglob("*") if path.is_file()):
            remove_if_abandoned(work)


def flush(*paths: Path) -> None:
    """Wait until these files and folders are on disk."""
    for path in paths:
        with opened(path) as descriptor:
            flush_to_disk(descriptor)
