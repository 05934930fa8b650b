"""Implement `taut cache`, which lists and clears the repacked copies of GGUF files."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from taut.cli.options import Json
from taut.cli.output import print_json
from taut.errors import InputError
from taut.lm.models.gguf import cache
from taut.report.terminal import printable
from taut.store.model_store import full_name
from taut.store.store_changes import bytes_in
from taut.store.work_folders import partial_folders

app = typer.Typer(rich_markup_mode=None)


def _unfinished_bytes() -> int:
    return bytes_in(*partial_folders(cache.cache_folder()))


def _describe(entry: Path) -> dict[str, Any]:
    record = cache.read_record(entry)
    return {
        "id": entry.name,
        "bytes": bytes_in(entry),
        "name": record.name if record else None,
        "source": record.paths[0] if record else None,
        "outdated": not record or not cache.is_current(record),
    }


def _names_of(entry: Path) -> set[str]:
    """Return what a user may call a copy: by its id, its name, any part of its file, or that file's folder."""
    if not (record := cache.read_record(entry)):
        return {entry.name}
    return {entry.name, record.name, *record.paths, str(Path(record.paths[0]).parent)}


def _copies(count: int, size: int) -> str:
    return f"{count} {'copy' if count == 1 else 'copies'}, {size / 1e6:,.1f} MB"


@app.callback(invoke_without_command=True)
def show(context: typer.Context, as_json: Json = False) -> None:
    """List or clear the repacked copies of GGUF files.

    taut repacks a GGUF file the first time that it opens it, and keeps the copy in ~/.cache/taut/gguf, or under
    TAUT_CACHE_DIR. Without a command, this lists each copy with its size and its file.
    """
    if context.invoked_subcommand:
        return None
    found = [*map(_describe, cache.entries())]
    unfinished = _unfinished_bytes()
    total = sum(each["bytes"] for each in found) + unfinished
    if as_json:
        return print_json({"folder": str(cache.cache_folder()), "bytes": total, "copies": found})
    for each in found:
        source = each["source"] or "a file that is not recorded"
        name = f"{each['name']}, " if each["name"] not in (None, Path(source).name) else ""
        mark = " (outdated)" if each["outdated"] else ""
        print(printable(f"{each['id']}  {each['bytes'] / 1e6:>10,.1f} MB  {name}{source}{mark}"))
    if unfinished:
        print(f"{'unfinished':<16}  {unfinished / 1e6:>10,.1f} MB  of a run that is still repacking, or was killed")
    print(printable(f"{_copies(len(found), total)} in {cache.cache_folder()}"))


@app.command()
def clear(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE|ID]...", help="The copies to remove, by their file or id.  [default: all]"),
    ] = None,
    outdated: Annotated[
        bool,
        typer.Option("--outdated", help="Remove only copies whose file has changed or gone, or of another release."),
    ] = False,
) -> None:
    """Remove repacked copies. The GGUF files themselves are never touched."""
    found = {entry: _describe(entry) for entry in cache.entries()}
    chosen = {} if names else found
    for name in names or ():
        named = {entry: each for entry, each in found.items() if {name, os.path.realpath(name)} & _names_of(entry)}
        if not named and full_name(name):
            raise InputError(f"{name} is a stored model, which has no copy in the cache. `taut rm {name}` removes it.")
        if not named:
            raise InputError(f"The cache has no copy of {name:.200}. `taut cache` lists those that it has.")
        chosen |= named
    chosen = {entry: each for entry, each in chosen.items() if each["outdated"] or not outdated}
    freed = sum(each["bytes"] for each in chosen.values()) + _unfinished_bytes()
    cache.remove_entries([*chosen])
    print(f"Removed {_copies(len(chosen), freed)}.")
