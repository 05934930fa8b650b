"""Find, open and write potentials. A potential is a taut folder, or a DeePMD file that is compressed on loading."""

import dataclasses
import glob
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from taut.errors import ModelError, TautWarning
from taut.potential.architecture import Architecture
from taut.potential.deepmd import READERS, read_deepmd
from taut.potential.deepmd.published import PUBLISHED, SHORT_NAMES
from taut.potential.model import Estimator, Model
from taut.potential.table import KNOTS_READ, Table, tabulate
from taut.store import hub
from taut.store.folder import (
    CARD,
    MANIFEST,
    POTENTIAL,
    WEIGHTS,
    Manifest,
    describe_files,
    open_tensor_files,
    read_manifest,
    write_manifest,
)
from taut.store.tensor_file import TensorFile, write_tensors
from taut.store.text import FETCH_AGAIN, read_object

LAYOUT = "dpa4c-bspline5"
STARTER = Path(__file__).with_name("starter")
# Each release's starter stays, so that its results can be reproduced and its runs resumed.
BUILT_IN = {"starter": STARTER, "starter-1": STARTER.with_name("starter-1")}
# The estimator has a file of its own, which releases that do not know it leave unread.
_ESTIMATOR, _ESTIMATOR_VERSION = "uncertainty.safetensors", "1"
_KNOTS = "table.knots"
_KINDS = (
    f"starter, a taut folder, a DeePMD .pt, .dp, .yaml or .pt2 file, a published model's name ({SHORT_NAMES}), or "
    "OWNER/REPOSITORY[/FILE][@REVISION] on the Hugging Face Hub"
)


@dataclass(frozen=True)
class Potential:
    """An opened model with its table.

    A pickled Calculator names this class, Model, Architecture and Table by module, so none of them may move.
    """

    path: Path
    model: Model
    table: Table
    about: dict[str, Any] | None  # Holds the compression or training report. It is None for a DeePMD file.
    licence: str | None = None  # It is known for a published model, and for a folder that was made from one.

    def fingerprint(self) -> str:
        """Return a hash of the model. A DeePMD file and the folder made from it have the same one."""
        checksum = xxhash.xxh3_64(json.dumps(dataclasses.asdict(self.model.architecture)).encode())
        for name in sorted(self.model.weights):
            checksum.update(self.model[name].tobytes())
        return checksum.hexdigest()


def open_potential(name: str | os.PathLike[str]) -> Potential:
    if isinstance(name, str) and name.lower() in PUBLISHED and not Path(name).exists():
        path, licence = PUBLISHED[name.lower()].fetch()
        warnings.warn(f"The licence of {name} is {licence}.", TautWarning, stacklevel=2)
        return dataclasses.replace(open_potential(path), licence=licence)
    path = _locate(name)
    if path.is_dir():
        return _read_folder(path)
    model = read_deepmd(path)
    with np.errstate(over="ignore"):
        table = tabulate(model)
    if not np.isfinite(table.knots).all():
        raise ModelError(f"{path} is damaged: its radial functions overflow float32. {FETCH_AGAIN}")
    return Potential(path, model, table, None)


def as_it_was(potential: Potential, fingerprint: object, run: Path) -> Potential:
    """Return the earlier starter if a stored run of `starter` has its fingerprint, and otherwise the same potential."""
    if potential.path != STARTER or fingerprint in (None, potential.fingerprint()):
        return potential
    for earlier in map(_read_folder, BUILT_IN.values()):
        if earlier.fingerprint() == fingerprint:
            warnings.warn(
                f"{run} was begun with an earlier starter, so it goes on with that model, which is now called "
                f"{earlier.path.name}. Add --force to start over with the present one.",
                TautWarning,
                stacklevel=2,
            )
            return earlier
    return potential


def _locate(name: str | os.PathLike[str]) -> Path:
    path = hub.as_path("The model", name)
    if os.path.exists(path):  # noqa: PTH110 (Path's version raises for an overlong name)
        return path
    if os.fspath(name) in BUILT_IN:
        return BUILT_IN[os.fspath(name)]
    place, at, revision = os.fspath(name).partition("@")
    parts = place.split("/")
    owner_and_name, file = "/".join(parts[:2]), "/".join(parts[2:])
    repository = owner_and_name + at + revision
    on_hub = len(parts) > 1 and hub.is_hub_name(repository) and Path(owner_and_name).suffix not in READERS
    if not isinstance(name, str) or not on_hub or ".." in parts:
        raise ModelError(f"There is no model {path}. Give {_KINDS}.")
    if not file:
        folder = hub.download(repository, [MANIFEST, POTENTIAL])
        if (folder / POTENTIAL).exists():
            return hub.download(repository, [WEIGHTS, _ESTIMATOR, CARD], folder.name)
        try:
            listed = hub.list_files(repository)
        except ModelError:  # Offline, the cache may still have it.
            if not (listed := [path.relative_to(folder).as_posix() for path in folder.rglob("*.*")]):
                raise
        files = [file for file in listed if Path(file).suffix in (".pt", ".dp", ".pt2")]
        if len(files) != 1:
            found = f"several models: {', '.join(files[:12])}" if files else "no potential"
            raise ModelError(f"{repository} holds {found}. Name a file, as {owner_and_name}/FILE{at}{revision}.")
        file = files[0]
    path = hub.download(repository, [glob.escape(file)]) / file
    if not path.is_file():
        raise ModelError(f"{repository} has no file {file}. Give {repository} alone to see its models.")
    return path


def _read_folder(folder: Path) -> Potential:
    if not (folder / POTENTIAL).exists():
        found = "a language model" if (folder / "config.json").exists() else f"no {POTENTIAL}"
        raise ModelError(f"{folder} is not a potential: it holds {found}. Give {_KINDS}.")
    manifest = read_manifest(folder)
    files = open_tensor_files(folder, manifest, [WEIGHTS, *manifest.files.keys() & {_ESTIMATOR}])
    settings = read_object(folder / POTENTIAL)
    if (layout := settings.pop("layout", None)) != LAYOUT:
        raise ModelError(
            f"{folder / POTENTIAL} has the layout {layout!r:.60}, and this release reads {LAYOUT}. Upgrade taut."
        )
    weights = _arrays(files[WEIGHTS])
    try:
        architecture = Architecture.from_json(settings)
        knots = weights.pop(_KNOTS, np.zeros(0))
        valid = knots.dtype == np.float32 and knots.shape[1:] == (architecture.channels + architecture.modes,)
        if not (valid and KNOTS_READ <= len(knots) <= 1 << 16 and np.isfinite(knots).all()):
            raise ValueError("its table is missing or malformed")
        estimator = _estimator(folder, files.get(_ESTIMATOR))
        model = Model(
            architecture, weights, _fewest_neighbours(manifest.about), estimator, _unseen_neighbours(manifest.about)
        )
        licence = str(manifest.about["licence"]) if "licence" in manifest.about else None
        return Potential(folder, model, Table(architecture.cutoff, knots), manifest.about, licence)
    except (TypeError, ValueError) as problem:
        raise ModelError(f"{folder} is damaged: {problem}. {FETCH_AGAIN}") from None


def _arrays(file: TensorFile) -> dict[str, np.ndarray]:
    return {name: tensor.copy() for name, tensor in file.tensors.items() if not name.startswith("padding.")}


def _estimator(folder: Path, file: TensorFile | None) -> Estimator | None:
    if file is None:
        return None
    if (version := file.metadata.get("version")) != _ESTIMATOR_VERSION:
        raise ModelError(
            f"{folder / _ESTIMATOR} has version {version!r:.20}, and this release reads {_ESTIMATOR_VERSION}. "
            "Upgrade taut."
        )
    return Estimator(**_arrays(file))


def _fewest_neighbours(about: dict[str, Any]) -> dict[str, int] | None:
    """Read the neighbour counts from the training summary, where they change neither weights nor fingerprint."""
    training = about.get("training")
    counts = training.get("fewest_neighbours") if isinstance(training, dict) else None
    if not isinstance(counts, dict):
        return None
    return {symbol: count for symbol, count in counts.items() if type(count) is int and 0 <= count < 1 << 16}


def _unseen_neighbours(about: dict[str, Any]) -> dict[str, tuple[int, int]]:
    gaps = {}
    match about:
        case {"training": {"unseen_neighbours": dict(stored)}}:
            for symbol, gap in stored.items():
                match gap:
                    case [int(first), int(last)] if 0 <= first <= last < 1 << 16:
                        gaps[symbol] = first, last
    return gaps


def write_potential(folder: Path, model: Model, table: Table, about: dict[str, Any]) -> None:
    tensors = model.weights | {_KNOTS: table.knots}
    write_tensors(folder / WEIGHTS, dict(sorted(tensors.items())), {})
    settings = {"layout": LAYOUT} | dataclasses.asdict(model.architecture)
    (folder / POTENTIAL).write_text(json.dumps(settings) + "\n", encoding="utf-8", newline="\n")
    names = [WEIGHTS, POTENTIAL]
    if model.estimator:
        write_tensors(folder / _ESTIMATOR, model.estimator._asdict(), {"version": _ESTIMATOR_VERSION})
        names.append(_ESTIMATOR)
    write_manifest(folder, Manifest(describe_files(folder, names, []), about))
