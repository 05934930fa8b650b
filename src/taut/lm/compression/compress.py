"""Compresses a language model: check everything, then fit, measure the written file, and publish the folder."""

from pathlib import Path

from threadpoolctl import threadpool_limits

from taut.errors import InputError
from taut.lm.compression.compressor import Choice, Compressor
from taut.lm.models.source import CACHE_FILES
from taut.recipes.catalogue import DEFAULT_RECIPE, RECIPES
from taut.report.reports import Report
from taut.store.staging import check_free_space, staged_folder
from taut.store.workspace import mark_finished, workspace


def compress_language_model(
    compressor: Compressor, choice: Choice | None, methods: list[str], destination: Path, force: bool
) -> Report:
    choice = choice or RECIPES["lossless" if compressor.source.quantized_with else DEFAULT_RECIPE]
    needed = compressor.check(choice)
    with (
        workspace(destination, compressor.key()) as work,
        staged_folder(destination, force=force, needed_bytes=0) as folder,
        threadpool_limits(compressor.device.threads),
    ):
        check_free_space(destination, needed, already_in=work)
        for method in methods:
            compressor.prepare_cache([method], work)
            mark_finished(work / CACHE_FILES[method])
            compressor.check(choice)
        return compressor.write(choice, work, folder)


def read_cache_methods(kv: object) -> list[str]:
    listed = [] if kv is None else kv if isinstance(kv, list | tuple) else [kv]
    names = [name.strip().lower() for item in listed for name in str(item).split(",")]
    if unknown := [name for name in names if name not in CACHE_FILES]:
        raise InputError(
            f"kv is {unknown[0]!r:.40}; give {' or '.join(CACHE_FILES)}. "
            "The cache's other options need no preparing: give them when you run the model."
        )
    return [name for name in CACHE_FILES if name in names]
