"""Define `taut pull`, `taut list`, `taut rm` and `taut push`."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from taut.cli.compress import Effort
from taut.cli.options import Device, Json, Threads
from taut.cli.output import print_json, print_rows
from taut.errors import ModelError
from taut.report.terminal import note, printable, progress_display
from taut.sizes import size_text
from taut.store import model_store
from taut.store.model_store import StoredModel
from taut.store.stored_names import canonical

if TYPE_CHECKING:
    from taut.transfer.planning import PullPlan

_TIME_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def _duration(seconds: float) -> str:
    """Return a time in the largest unit that it has two of."""
    unit, length = next((own for own in _TIME_UNITS if seconds >= 2 * own[1]), ("second", 1))
    count = max(1, round(seconds / length))
    return f"{count} {unit}{'s' * (count != 1)}"


def _model_data(model: StoredModel) -> dict[str, Any]:
    facts = {"name": model.name, "folder": str(model.folder), "bytes": model.nbytes, "modified": model.modified}
    return facts | {"source": model.source, "recipe": model.recipe, "kl": model.kl}


def _plan_rows(plan: "PullPlan") -> Iterator[tuple[str, str]]:
    how = f"{plan.recipe}{' to fit the memory' * plan.chosen_for_memory}" if plan.recipe else "not rounded again"
    yield "Model", f"{plan.source}, stored as {plan.name}"
    yield "Result", f"about {size_text(plan.folder_bytes)}: {how}{f', {plan.effort} effort' if plan.effort else ''}"
    if plan.download_bytes:
        kept = f"The original stays in {plan.original_kept_in}, unless you add --drop-original"
        yield "Download", f"{size_text(plan.download_bytes)}. {kept if plan.original_kept_in else 'It is not kept'}"
    elif plan.original_kept_in:
        yield "Download", f"nothing: its {size_text(plan.original_bytes)} are in {plan.original_kept_in}"
    yield "Disk", f"up to {size_text(plan.disk_bytes)} while it works, of {size_text(plan.free_disk_bytes)} free"
    memory = f"{size_text(plan.compress_memory_bytes)} to compress and " if plan.compress_memory_bytes else ""
    memory += f"{size_text(plan.run_memory_bytes)} to run"
    yield "Memory", f"about {memory}, of {size_text(plan.available_memory_bytes)} available"
    times = [f"{_duration(plan.download_seconds)} to download"] if plan.download_bytes else []
    if plan.compress_seconds:
        threads = f"{plan.threads} CPU thread{'s' * (plan.threads != 1)}"
        is_slower = plan.effort and plan.compress_seconds > 1.3 * plan.quick_seconds
        quick = f" ({_duration(plan.quick_seconds)} with --effort quick)" if is_slower else ""
        times.append(f"{_duration(plan.compress_seconds)} to compress on {threads}{quick}")
    if times:
        yield "Time", f"about {', and '.join(times)}"


def pull(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="OWNER/REPO[:TAG][@REVISION] on the Hugging Face Hub, a folder, a GGUF file, or a stored name to "
            "update. TAG chooses a GGUF file, or else is a recipe or a size.",
        ),
    ],
    size: Annotated[
        str | None, typer.Option("--size", metavar="SIZE", help="The largest size for the model, like 900MB or 4GiB.")
    ] = None,
    fit: Annotated[bool, typer.Option("--fit", help="Choose the most accurate size that fits in memory.")] = False,
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A recipe that `taut recipes` lists, or a .toml file.  [default: t4, or less if that does not fit]",
        ),
    ] = None,
    bits: Annotated[float | None, typer.Option(help="The largest size for the model, in bits per weight.")] = None,
    max_kl: Annotated[float | None, typer.Option(help="The largest KL divergence from the original, in nats.")] = None,
    effort: Annotated[
        Effort | None,
        typer.Option(case_sensitive=False, help="How much time to spend, for less loss.  [default: normal]"),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME[:TAG]",
            help="The name to store it under.  [default: REPO in lower case, with a tag for any size or recipe]",
        ),
    ] = None,
    drop_original: Annotated[
        bool, typer.Option("--drop-original", help="Do not keep the download. Files that you already had are kept.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what the pull would take.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a stored model of that name, and pull even if memory is short.")
    ] = False,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Download a model, compress it, and store it by name.

    It first says how much disk, memory and time that will take. The same command resumes an interrupted pull, and
    updates a model whose source has changed.
    """
    from taut.report.reports import ModuleReport, report_from, report_rows
    from taut.store.folder import read_manifest
    from taut.transfer.pull import pull as pull_model

    def announce(plan: "PullPlan") -> None:
        if not dry_run:
            note("".join(f"{label:<17}{value}\n" for label, value in _plan_rows(plan)))

    given = {"recipe": recipe, "size": size, "bits": bits, "max_kl": max_kl, "fit": fit or None}
    given["effort"] = effort and effort.value
    with progress_display() as progress:
        pulled = pull_model(
            model,
            {key: value for key, value in given.items() if value is not None},
            name=name,
            drop_original=drop_original,
            dry_run=dry_run,
            force=force,
            threads=threads,
            device=device,
            announce=announce,
            progress=progress,
        )
    stored, plan = pulled.model, pulled.plan
    if as_json:
        return print_json(
            {"status": pulled.status, "model": stored and _model_data(stored), "plan": plan and asdict(plan)}
        )
    if not stored:
        return print_rows(_plan_rows(plan) if plan else [])
    if not plan:
        return print(f"{stored.name} is up to date.")
    report = report_from(read_manifest(stored.folder).about)
    print_rows([("Name", stored.name), *(report_rows(report) if report else [])])
    if plan.original_kept_in:
        note(
            f"\nThe original's {size_text(plan.original_bytes)} stay in the Hugging Face cache, for other sizes and "
            "for `taut eval --reference`.\nTo free them, see `hf cache ls` and `hf cache rm`."
        )
    name = model_store.unhidden_name(stored.name)
    if isinstance(report, ModuleReport):
        return note(f"\nUse it in Python: import taut.nn; model = taut.nn.load({name!r})")
    note(f"\nTry it: taut run {name}")


def list_models(as_json: Json = False) -> None:
    """List the stored models."""
    from taut.store.store_changes import unfinished_pulls

    models, unfinished, folder = model_store.stored_models(), unfinished_pulls(), model_store.store_folder()
    if as_json:
        pulls = [{"name": name, "bytes": size} for name, size in unfinished.items()]
        return print_json({"folder": str(folder), "models": [*map(_model_data, models)], "unfinished": pulls})
    rows = [("NAME", "SIZE", "RECIPE", "KL", "MODIFIED", "SOURCE")]
    for model in models:
        kl, age = "-" if model.kl is None else f"{model.kl:.3f}", f"{_duration(time.time() - model.modified)} ago"
        rows.append((model.name, size_text(model.nbytes), model.recipe or "-", kl, age, model.source or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if models else ():
        cells = (" ".join(cell.split()).ljust(width) for cell, width in zip(row, widths, strict=True))
        print(printable("  ".join(cells).rstrip()))
    if not models:
        note(f"There are no models in {folder}. Try: taut pull HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, size in unfinished.items():
        removal = f"`taut rm {name}` removes it"
        removal += ", and the stored model too" if any(model.name == name for model in models) else ""
        note(f"An unfinished pull of {name} takes {size_text(size)}. Repeat its command to resume it. {removal}.")


def remove(names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The stored models to remove.")]) -> None:
    """Remove stored models. Their originals are never touched."""
    from taut.store.store_changes import check_removable, remove_model, unfinished_pulls

    def find(name: str) -> str:
        # The tag may not be left out here, or a repeated command would remove another size of the model.
        if (own := canonical(name)) and own in (*model_store.stored_names(), *unfinished_pulls()):
            check_removable(own)
            return own
        advice = model_store.suggestion(name) or " `taut list` shows those that it has."
        raise ModelError(f"The store has no model named {name:.200}, so nothing was removed.{advice}")

    for name in dict.fromkeys([*map(find, names)]):
        print(f"Removed {name}, {size_text(remove_model(name))}.")


def push(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A stored name or a taut folder.")],
    repository: Annotated[
        str, typer.Argument(metavar="[OWNER/]REPO", help="The repository on the Hub. It is created if need be.")
    ],
    private: Annotated[bool, typer.Option("--private", help="Make the repository private.")] = False,
    licence: Annotated[
        str | None,
        typer.Option("--license", metavar="ID", help="The licence for the card, like mit.  [default: the original's]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Publish a compressed model on the Hugging Face Hub.

    This needs a token that may write, from `hf auth login` or in HF_TOKEN.
    """
    from taut.transfer.push import push as push_model

    pushed = push_model(model, repository, private=private, licence=licence)
    if as_json:
        return print_json(asdict(pushed))
    if pushed.left_out:
        note(f"Left out, as no part of the model: {', '.join(pushed.left_out):.400}")
    print(f"Pushed {len(pushed.files)} files to {pushed.url}, which is {'private' if pushed.private else 'public'}.")
    note(f"\nGet it with: taut pull {pushed.repository}")
