"""Compress a model of any kind: check, open a workspace, fit, write, measure the written files, report, publish."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from taut.recipes.assignment import Assignment
from taut.recipes.budget import checked_allocator, resolve_budget
from taut.recipes.choice import Budget, Choice
from taut.recipes.compressor import Compressor
from taut.recipes.recipe import Recipe, warn_of_fallbacks
from taut.report.cards import label_folder
from taut.report.reports import ModuleReport, Report
from taut.store.folder import WEIGHTS
from taut.store.staging import check_free_space, staged_folder
from taut.store.workspace import workspace


@dataclass(frozen=True)
class Job:
    """A recipe or a budget that has been checked against one model."""

    compressor: Compressor[Any]
    disk_bytes: int  # The job needs roughly this much free space.
    resolve: Callable[[Path], Assignment]  # Takes the workspace, since a budget has to measure the model first.
    is_exact: bool = False

    def write(self, work: Path, folder: Path) -> Report | ModuleReport:
        """Fill the empty `folder`. Whatever is finished on the way is saved in `work`, and found there again."""
        (folder / WEIGHTS).touch()  # If this run is killed, the next one clears away a folder that is not empty.
        self.compressor.prepare(work)
        assignment = self.resolve(work)
        fitted = self.compressor.fit(assignment, work)
        files = self.compressor.write(fitted, folder)
        report = label_folder(folder, files, self.compressor.measure(fitted, folder))
        if assignment.max_bytes is not None and report.folder_bytes > assignment.max_bytes:
            raise RuntimeError(f"a folder of {report.folder_bytes} bytes was planned for {assignment.max_bytes}")
        shutil.rmtree(fitted.folder, ignore_errors=True)
        return report


def run_pipeline(
    compressor: Compressor[Any], choice: Choice | None, destination: Path, *, force: bool
) -> Report | ModuleReport:
    job = check_job(compressor, choice or compressor.default_recipe)
    if job.is_exact:
        compressor.warn_of_unused_calibration()
    with (
        workspace(destination, compressor.key()) as work,
        staged_folder(destination, force=force, needed_bytes=0) as folder,
        threadpool_limits(compressor.device.threads),
    ):
        check_free_space(destination, job.disk_bytes, already_in=work)
        return job.write(work, folder)


def check_job(compressor: Compressor[Any], choice: Choice) -> Job:
    """Raise now any error that would stop the work later."""
    return _budget_job(compressor, choice) if isinstance(choice, Budget) else _recipe_job(compressor, choice)


def _budget_job(compressor: Compressor[Any], budget: Budget) -> Job:
    compressor.check_budget(budget)
    checked_allocator(compressor, budget)
    packed_bytes = min(budget.max_bytes(compressor.weight_count) or compressor.weight_count, compressor.source_bytes)
    return Job(compressor, compressor.check_weights(packed_bytes), partial(resolve_budget, compressor, budget))


def _recipe_job(compressor: Compressor[Any], recipe: Recipe) -> Job:
    compressor.check_recipe(recipe)
    inventory = compressor.inventory(recipe.rewrite)
    assignment, linears = recipe.assign(inventory), inventory.linears()
    bits = sum(w.outputs * w.inputs * assignment.methods[name].rough_bits for name, w in linears.items())
    disk_bytes = compressor.check_weights(None if assignment.is_exact else int(bits / 8))
    warn_of_fallbacks(assignment.methods, linears)
    compressor.warn_of_unused_effort(assignment)
    return Job(compressor, disk_bytes, lambda _: assignment, assignment.is_exact)
