"""Choose how to compress a model for this machine, and refuse a pull that would run out of memory or disk."""

import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from taut.errors import InputError, ModelError, OutputError
from taut.kernels.device import Device
from taut.lm.compression.effort import EFFORTS, Effort
from taut.lm.compression.memory import fits_in_memory
from taut.lm.models.gguf.cache import cache_folder
from taut.recipes.allocator import WIDTHS, Allocator
from taut.recipes.catalogue import DEFAULT_RECIPE, RECIPES
from taut.recipes.choice import Budget, Choice
from taut.sizes import size_text
from taut.store.model_store import store_folder
from taut.store.store_changes import download_folder, unfinished_pulls
from taut.system import machine
from taut.transfer.estimate import Workload, running_bytes
from taut.transfer.origins import Contents, Origin
from taut.transfer.rates import measure_rates

_BEST_FIRST = ("q8", "t6", "t5", DEFAULT_RECIPE)
_MODULE_RECIPE = "q8"
_LEAST_BITS = 2.5  # A model with fewer is too damaged to make unasked.
_SIZE_STEP = 0.02


@dataclass(frozen=True)
class PullPlan:
    """What a pull will do, and what it will take. The sizes are in bytes, and all but the download's are estimates."""

    name: str
    source: str
    recipe: str | None  # It is None if the matrices are kept as they are.
    effort: str | None
    chosen_for_memory: bool
    folder_bytes: int
    download_bytes: int
    original_bytes: int
    original_kept_in: str | None  # The original is in this Hugging Face cache afterwards.
    disk_bytes: int  # It is the peak, on all disks together.
    free_disk_bytes: int  # It is that of the store's disk.
    compress_memory_bytes: int
    run_memory_bytes: int
    available_memory_bytes: int
    download_seconds: float
    compress_seconds: float
    quick_seconds: float  # Compressing would take this long at the least effort.
    threads: int


def choose_workload(origin: Origin, contents: Contents, given: Choice | None, effort: Effort, *, fit: bool) -> Workload:
    """Take the user's choice. Without one, take the default recipe, or less if that would not fit in memory."""
    assert contents.outline
    usual = RECIPES[_MODULE_RECIPE if contents.kind == "module" else DEFAULT_RECIPE]
    work = Workload(contents, contents.outline, given or (None if contents.is_quantized else usual), effort)
    if isinstance(given, Budget):
        _check_size(origin, work, given)
    if given or contents.is_quantized:
        return work
    # PyTorch layers have the same widths, so a budget suits them too.
    for choice in [RECIPES[name] for name in _BEST_FIRST] if fit and contents.kind != "module" else [usual]:
        if fits_in_memory((work := replace(work, choice=choice)).running_bytes()):
            return work
    size, least = work.folder_bytes(), int(_LEAST_BITS * work.outline.weight_count / 8) + contents.carried_bytes
    while size > least and not fits_in_memory(running_bytes(size, work.outline)):
        size = int(size * (1 - _SIZE_STEP))
    return replace(work, choice=Budget(size=int(float(f"{max(size, least):.3g}"))))


def _check_size(origin: Origin, work: Workload, budget: Budget) -> None:
    """Refuse a size that the matrices alone exceed. Once the weights are here, the exact limit is checked."""
    if (limit := budget.max_bytes(work.outline.weight_count)) is None or work.contents.is_quantized:
        return
    allocator = Allocator(work.outline.inventory, WIDTHS, lambda own: sum(matrix.nbytes for matrix in own.values()))
    if limit < (0.8 if work.outline.is_guessed else 1) * allocator.least_bytes:
        raise InputError(
            f"{origin.name} cannot be made as small as {size_text(limit)}. At the narrowest width it takes about "
            f"{size_text(allocator.least_bytes + work.contents.carried_bytes)}. Ask for more, or for a smaller model."
        )


def make_plan(
    name: str,
    origin: Origin,
    contents: Contents,
    work: Workload | None,
    device: Device,
    *,
    chosen_for_memory: bool,
    drops_download: bool,
    force: bool,
) -> PullPlan:
    """Check the memory and the disks, and then time the machine. `work` is None for a taut folder, which is copied."""
    from huggingface_hub import constants

    listing, available = contents.listing, machine.available_memory()
    missing = {file: size for file, size in contents.weight_files.items() if listing and not listing.cached(file)}
    missing = contents.weight_files if missing and drops_download else missing
    size = work.folder_bytes() if work else contents.nbytes
    least, most = work.memory_bytes() if work else (0, 0)
    running = running_bytes(size, contents.outline)
    if not force:
        _check_memory(origin.name, running, least, available, is_least=chosen_for_memory or not (work and work.choice))

    needs = Counter({store_folder(): (work.work_bytes() if work else size) - unfinished_pulls().get(name, 0)})
    needs[store_folder() if drops_download else Path(constants.HF_HUB_CACHE)] += sum(missing.values())
    needs[cache_folder()] += contents.nbytes if contents.kind == "gguf" else 0
    _check_disks(origin.name, needs)
    if listing and drops_download:
        missing = {file: size for file, size in missing.items() if not listing.cached(file, download_folder(name))}

    rates = measure_rates(device.host, work.main_method) if work else None
    quick = work and replace(work, effort=EFFORTS["quick"])
    rate = listing.download_rate(max(missing, key=missing.__getitem__)) if listing and missing else 1
    return PullPlan(
        name=name,
        source=origin.name,
        recipe=work.choice.name if work and work.choice else None,
        effort=work.effort.name if work and not work.is_exact and contents.kind != "module" else None,
        chosen_for_memory=chosen_for_memory,
        folder_bytes=size,
        download_bytes=sum(missing.values()),
        original_bytes=contents.nbytes,
        original_kept_in=constants.HF_HUB_CACHE if listing and not drops_download else None,
        disk_bytes=max(0, needs.total()),
        free_disk_bytes=shutil.disk_usage(_existing(store_folder())).free,
        compress_memory_bytes=max(least, min(most, available)),
        run_memory_bytes=running,
        available_memory_bytes=available,
        download_seconds=sum(missing.values()) / rate,
        compress_seconds=sum(work.seconds(rates).values()) if work and rates else 0.0,
        quick_seconds=sum(quick.seconds(rates).values()) if quick and rates else 0.0,
        threads=device.threads,
    )


def _check_memory(source: str, running: int, compressing: int, available: int, *, is_least: bool) -> None:
    if running > available:
        found, advice = f"{size_text(running)} of memory to run", "Choose a smaller model"
        advice = advice if is_least else "Give --fit or a smaller --size"
    elif compressing > available:
        found, advice = f"{size_text(compressing)} of memory to compress", "Give --effort quick"
    else:
        return
    raise ModelError(
        f"{source} would need about {found}, and {size_text(available)} is available. {advice}, close other "
        "programs, or add --force to pull it anyway."
    )


def _existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def _check_disks(source: str, needs: Counter[Path]) -> None:
    disks = {folder: _existing(folder).stat().st_dev for folder, size in needs.items() if size}
    for folder, disk in disks.items():
        needed = sum(needs[other] for other, own in disks.items() if own == disk)
        if needed > (free := shutil.disk_usage(_existing(folder)).free):
            raise OutputError(
                f"Pulling {source} needs about {size_text(needed)} on the disk of {folder}, which has "
                f"{size_text(free)} free. Free some space, or move the store with TAUT_HOME and the downloads with "
                "HF_HOME."
            )
