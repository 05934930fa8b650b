"""taut.compress: check everything, then fit, measure the written file, and publish the folder."""

import os
from collections.abc import Sequence

from threadpoolctl import threadpool_limits

from taut.errors import InputError, OutputError
from taut.kernels.cpu import choose_cpu
from taut.lm.compression.budget import read_budget
from taut.lm.compression.compressor import Compressor
from taut.lm.compression.report import Report
from taut.lm.compression.texts import Progress
from taut.lm.recipes.catalogue import DEFAULT_RECIPE
from taut.lm.recipes.file import find_recipe
from taut.lm.source import CACHE_FILES
from taut.store.hub import as_path
from taut.store.staging import check_destination, check_free_space, staged_folder
from taut.store.workspace import workspace


def compress(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    recipe: str | os.PathLike[str] | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    max_kl: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    kv: str | Sequence[str] | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Compresses `model`, a folder or a name on the Hugging Face Hub, into the folder `output`.

    Give at most one of: `recipe`, a name or a TOML file; `size` for the whole folder, in bytes or like "92MB"; `bits`
    for each weight; and `max_kl`. `calibration` is a file of plain text or JSON Lines; without one the model writes its
    own text. `kv` prepares the cache methods that need calibration: "palu", "kvtc", or a list of both.
    `force` replaces a taut model in `output`. `progress` is called with a stage's name and the share of that
    stage that is done. The same call resumes one that was killed or interrupted.
    """
    wishes = {"recipe": recipe, "size": size, "bits": bits, "max_kl": max_kl}
    if len(given := [name for name, wish in wishes.items() if wish is not None]) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} are given, and each decides the formats. Give only one.")
    choice = read_budget(size, bits, max_kl) or find_recipe(DEFAULT_RECIPE if recipe is None else recipe)
    methods = _cache_methods(kv)
    cpu, destination = choose_cpu(threads), as_path("The output", output)
    if os.path.realpath(destination) == os.path.realpath(as_path("The model", model)):
        raise OutputError(f"The output {destination} is the model's own folder. Choose another one.")
    check_destination(destination, force=force)
    file = None if calibration is None else as_path("The calibration file", calibration)
    compressor = Compressor(model, file, cpu, progress or (lambda stage, share: None))
    needed = compressor.check(choice)
    with (
        workspace(destination, compressor.key()) as work,
        staged_folder(destination, force=force, needed_bytes=0) as folder,
        threadpool_limits(cpu.threads),
    ):
        check_free_space(destination, needed, already_in=work)
        if methods:
            compressor.prepare_cache(methods, work)
            compressor.check(choice)
        return compressor.write(choice, work, folder)


def _cache_methods(kv: object) -> list[str]:
    listed = [] if kv is None else kv if isinstance(kv, list | tuple) else [kv]
    names = [name.strip().lower() for item in listed for name in str(item).split(",")]
    if unknown := [name for name in names if name not in CACHE_FILES]:
        raise InputError(
            f"kv is {unknown[0]!r:.40}; give {' or '.join(CACHE_FILES)}. "
            "The cache's other options need no preparing: give them when you run the model."
        )
    return [name for name in CACHE_FILES if name in names]
