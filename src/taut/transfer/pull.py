"""Implement `taut pull`: name a model, plan the work, and download, compress or copy it into the store."""

import contextlib
import glob
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from taut.compression import compress
from taut.errors import InputError, ModelError, OutputError, TautWarning
from taut.kernels.choice import choose_device
from taut.lm.compression.effort import DEFAULT_EFFORT, read_effort
from taut.lm.models.gguf import cache as gguf_cache
from taut.recipes.catalogue import RECIPES
from taut.recipes.choice import Budget, Choice, read_choice
from taut.report.progress import Progress
from taut.store import hub
from taut.store.carrying import carry_files
from taut.store.folder import MANIFEST
from taut.store.gguf_names import whole_name
from taut.store.model_store import StoredModel, folder_of, name_meant_by, summarize
from taut.store.own_files import own_files, verify_folder
from taut.store.staging import staged_folder
from taut.store.store_changes import PullRecord, bytes_in, claimed, download_folder, read_record, write_record
from taut.store.stored_names import check_name, name_from
from taut.system.files import is_link
from taut.transfer.origins import Contents, Origin, examine, find_origin, has_gguf, without_tag
from taut.transfer.planning import PullPlan, choose_workload, make_plan

Options = dict[str, Any]
_CHOICES = ("recipe", "size", "bits", "max_kl", "fit")
_OPTIONS = (*_CHOICES, "effort")


@dataclass(frozen=True)
class Pulled:
    status: Literal["stored", "unchanged", "planned"]
    model: StoredModel | None  # It is None if the pull was only planned.
    plan: PullPlan | None  # It is None if there was nothing to do.


def pull(
    model: str,
    options: Options,
    *,
    name: str | None = None,
    drop_original: bool = False,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    announce: Callable[[PullPlan], None] = lambda _: None,
    progress: Progress = lambda *_: None,
) -> Pulled:
    """Put a model in the store. `options` has those of recipe, size, bits, max_kl, fit and effort that were given.

    `announce` gets the plan before any weights are downloaded.
    """
    chosen, name = choose_device(device, threads), None if name is None else check_name(name)
    _read_choice(options)
    if str(options.get("recipe")).lower().endswith(".toml"):  # A later pull may run in another folder.
        options = options | {"recipe": os.path.abspath(hub.as_path("The recipe", options["recipe"]))}  # noqa: PTH100
    origin, options, usual_name = _find(model, options)
    name = name or usual_name
    earlier = read_record(name)
    if earlier and earlier.origin == origin.name and not options.keys() & _CHOICES:
        options = earlier.options | options
    was_stored = os.path.lexists(folder_of(name))
    if was_stored and not force and _is_current(name, earlier, origin, options):
        return Pulled("unchanged", summarize(name, folder_of(name)), None)
    if is_link(folder_of(name)):
        raise OutputError(f"{name} is a link to a folder outside the store. First remove it with `taut rm {name}`.")

    contents, given = examine(origin), _read_choice(options)
    _check_options(origin, contents, options)
    effort = read_effort(options.get("effort", DEFAULT_EFFORT))
    work = choose_workload(origin, contents, given, effort, fit="fit" in options) if contents.outline else None
    for_memory = bool(work and not given and ("fit" in options or isinstance(work.choice, Budget)))
    # What is only copied or repacked would otherwise be on the disk twice. A resumed pull keeps its downloads.
    wants_drop = drop_original or not (work and work.choice) or bytes_in(download_folder(name)) > 0
    drops = wants_drop and not contents.is_cached
    if drop_original and not drops:
        problem = f"{origin.name} was on this machine already, so --drop-original leaves it there."
        warnings.warn(problem, TautWarning, stacklevel=2)
    plan = make_plan(
        name, origin, contents, work, chosen, chosen_for_memory=for_memory, drops_download=drops, force=force
    )
    announce(plan)
    if dry_run:
        return Pulled("planned", None, plan)

    arguments = {key: value for key, value in options.items() if key != "fit"}
    if for_memory and work and work.choice:
        arguments |= {"size": work.choice.size} if isinstance(work.choice, Budget) else {"recipe": work.choice.name}
    with claimed(name) as downloads, contextlib.ExitStack() as stack:
        if not force and (os.path.lexists(folder_of(name)), read_record(name)) != (was_stored, earlier):
            raise OutputError(
                f"Another run changed {name} while this pull was planned. See `taut list`, and try again."
            )
        if drops and contents.listing:
            stack.enter_context(hub.downloading_into(contents.listing.repository, downloads))
        if work:
            with _dropping_repacked_copy(contents, downloads):
                compress(
                    origin.name, folder_of(name), force=True, threads=threads, device=device, progress=progress,
                    **arguments,
                )  # fmt: skip
        else:
            _copy(origin, contents, folder_of(name))
        write_record(name, PullRecord(origin.name, origin.version, options))
    return Pulled("stored", summarize(name, folder_of(name)), plan)


def _read_choice(options: Options) -> Choice | None:
    if unknown := options.keys() - {*_OPTIONS}:
        raise InputError(
            f"A pull has no option {min(unknown)!r:.40}. Upgrade taut, or pull the model under a new name."
        )
    choice = read_choice(*(options.get(key) for key in ("recipe", "size", "bits", "max_kl")))
    if choice and "fit" in options:
        raise InputError(f"Both --fit and {_as_flags(options, _CHOICES[:-1])} decide the size. Give only one.")
    return choice


def _as_flags(options: Options, keys: tuple[str, ...] = _OPTIONS) -> str:
    flags = (f"--{key.replace('_', '-')} {options[key]}".removesuffix(" True") for key in keys if key in options)
    return " ".join(flags)


def _find(model: str, options: Options) -> tuple[Origin, Options, str]:
    """Return the origin, the options with any that its tag stands for, and the name to store it under."""
    if stored := name_meant_by(model):
        if not (record := read_record(stored)):
            raise ModelError(f"{stored} is in the store, with no record of where it came from. Give its source.")
        if os.path.isabs(record.origin) and not os.path.exists(record.origin):  # noqa: PTH110, PTH117
            raise ModelError(
                f"{stored} was made from {record.origin}, which is no longer there. The stored model does not need "
                f"it. To make it again, pull the new path with --name {stored} --force."
            )
        other_size = options.keys() & _CHOICES
        name = name_from(stored.partition(":")[0], _tag_for(options)) if other_size else stored
        return find_origin(record.origin), options if other_size else record.options | options, name
    origin = find_origin(model)
    if origin.tag and not has_gguf(origin):
        if options.keys() & _CHOICES:
            raise InputError(
                f"Both the tag {origin.tag:.60} and {_as_flags(options, _CHOICES)} decide the size. Give one."
            )
        if origin.tag.lower() not in RECIPES and not origin.tag[0].isdigit():
            raise ModelError(
                f"{without_tag(origin).name} has no GGUF files, so its tag must be a recipe or a size, like t3 or "
                f"900MB. Change {origin.tag!r:.60}, or leave it out."
            )
        options = options | {"size" if origin.tag[0].isdigit() else "recipe": origin.tag}
        origin = without_tag(origin)
    return origin, options, name_from(origin.title, "-".join(filter(None, [origin.tag, _tag_for(options)])))


def _tag_for(options: Options) -> str:
    match _read_choice(options):
        case None:
            return "fit" if "fit" in options else ""
        case Budget(size=None, bits=None, max_kl=kl):
            return f"kl{kl:g}"
        case Budget(size=None, bits=bits):
            return f"{bits:g}bit"
        case Budget():
            return str(options["size"]).replace(" ", "")
        case recipe:
            return recipe.name.removesuffix(".toml")


def _is_current(name: str, earlier: PullRecord | None, origin: Origin, options: Options) -> bool:
    """Say whether the stored model is the one that is asked for. Raise if it is another, which must not be lost."""
    advice = "Add --force to replace it, or choose another --name."
    if not earlier or earlier.origin != origin.name:
        source = earlier.origin if earlier else summarize(name, folder_of(name)).source
        raise OutputError(f"The store already has {name}, made from {source or 'another model'}. {advice}")

    def meaning(own: Options) -> object:
        choice = _read_choice(own)
        return choice and choice.name, own.get("fit"), own.get("effort", DEFAULT_EFFORT)

    if meaning(earlier.options) != meaning({"effort": earlier.options.get("effort", DEFAULT_EFFORT)} | options):
        raise OutputError(
            f"The store already has {name}, made with {_as_flags(earlier.options) or 'no options'}. {advice}"
        )
    try:
        verify_folder(folder_of(name))
    except ModelError:
        warnings.warn(f"The stored {name} is damaged, so it is pulled again.", TautWarning, stacklevel=3)
        return False
    if origin.listing and not origin.listing.is_online:
        warnings.warn(
            f"The Hub did not answer, so {name} is not checked for a newer version.", TautWarning, stacklevel=3
        )
        return True
    return earlier.version == origin.version


def _check_options(origin: Origin, contents: Contents, options: Options) -> None:
    if contents.kind == "taut" and options:
        raise InputError(
            f"{origin.name} is already compressed, so {_as_flags(options)} cannot apply. Leave that out, or pull its "
            "original."
        )
    is_final = contents.kind == "gguf" and contents.is_narrow and str(options.get("recipe")).lower() != "lossless"
    if (contents.is_quantized and "fit" in options) or (is_final and options.keys() & _CHOICES):
        raise InputError(
            f"{origin.name} is already quantized, and rounding it again would add to its error. Leave out "
            f"{_as_flags(options, _CHOICES)}, or pull its original."
        )


@contextlib.contextmanager
def _dropping_repacked_copy(contents: Contents, downloads: Path) -> Iterator[None]:
    """Remove the copy that opening a GGUF file leaves in taut's cache, unless it was there before the pull."""
    before = set(gguf_cache.entries())
    yield
    names, own = {Path(file).name for file in contents.weight_files}, downloads.resolve()
    made = [
        record.entry
        for record in filter(None, map(gguf_cache.read_record, gguf_cache.entries()))
        if Path(record.paths[0]).is_relative_to(own)
        or (record.entry not in before and record.name in map(whole_name, names))
    ]
    if made:
        gguf_cache.remove_entries(made)


def _copy(origin: Origin, contents: Contents, target: Path) -> None:
    folder = Path(origin.name)
    if contents.listing:
        folder = hub.download(origin.name, [MANIFEST], origin.version)
        hub.download(origin.name, [*map(glob.escape, own_files(folder, origin.sizes))], origin.version)
    verify_folder(folder)
    with staged_folder(target, force=True, needed_bytes=0) as staging:
        carry_files(folder, staging, tuple(own_files(folder)))
