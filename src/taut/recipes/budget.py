"""Resolve a budget to an assignment."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from taut.fit.method import Method
from taut.recipes.allocator import Allocator, search_kl
from taut.recipes.assignment import Assignment
from taut.recipes.catalogue import RECIPES
from taut.recipes.choice import Budget
from taut.recipes.compressor import Compressor
from taut.store.workspace import key_of, remembered

_LEAST_LOSSLESS_SHARE = 11 / 16  # No lossless folder is smaller than this share of its source.


def checked_allocator(compressor: Compressor[Any], budget: Budget) -> Allocator:
    """Refuse a size that is out of reach, counting the files that the compressor has prepared so far."""
    limit = budget.max_bytes(compressor.weight_count)
    others = 0 if limit is None else compressor.other_bytes(limit)
    allocator = Allocator(compressor.inventory(), compressor.widths, lambda own: compressor.folder_bytes(own) + others)
    if limit is not None:
        allocator.check(limit, compressor.name, compressor.weight_count)
    return allocator


def resolve_budget(compressor: Compressor[Any], budget: Budget, work: Path) -> Assignment:
    """Choose the methods. Matrices that were fitted to test the final choice stay in `work`, to be reused."""
    allocator, limit = checked_allocator(compressor, budget), budget.max_bytes(compressor.weight_count)

    def assign(methods: Mapping[str, Method]) -> Assignment:
        return Assignment(budget.name, methods, max_bytes=limit, max_kl=budget.max_kl)

    exact = RECIPES["lossless"].assign(compressor.inventory())
    lossless = replace(assign(exact.methods), towers=exact.towers)
    if budget.max_kl == 0 or (limit is not None and _is_within(limit, compressor, lossless, work)):
        return lossless
    losses = remembered(work / "losses.json", partial(compressor.probe_losses, work))
    frontier = allocator.frontier(losses, compressor.importances(work), compressor.device)
    if limit is not None:
        return assign(allocator.within_size(frontier, limit))
    most = budget.max_kl or 0.0

    def measure(attempt: int, options: list[int]) -> float:
        return _try_out(compressor, assign(allocator.methods(options)), most, work, f", try {attempt}")

    options = search_kl(frontier, most, measure)
    return assign(allocator.methods(options)) if options else lossless


def _is_within(limit: int, compressor: Compressor[Any], lossless: Assignment, work: Path) -> bool:
    """Find out whether the lossless model fits. Its size depends on the values, so it has to be made."""
    if limit <= _LEAST_LOSSLESS_SHARE * compressor.source_bytes:
        return False
    fitted = compressor.fit(lossless, work)
    if compressor.folder_bytes(fitted.matrices, exact=True) + fitted.other_bytes <= limit:
        return True
    shutil.rmtree(fitted.folder, ignore_errors=True)
    return False


def _try_out(compressor: Compressor[Any], assignment: Assignment, most: float, work: Path, suffix: str) -> float:
    """Return the assignment's KL. Keep its matrices only if that is within `most`."""

    def measure() -> float:
        fitted = compressor.fit(assignment, work, suffix)
        if (kl := compressor.measure_kl(fitted, f"Checking{suffix}")) > most:
            shutil.rmtree(fitted.folder, ignore_errors=True)
        return kl

    return remembered(work / f"{key_of(assignment)}.json", measure)
