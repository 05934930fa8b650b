"""Read DeePMD-kit's model files, without DeePMD-kit or torch, and without running anything in them."""

from pathlib import Path

from taut.errors import ModelError
from taut.potential.deepmd.checkpoint import read_checkpoint
from taut.potential.deepmd.options import UnsupportedError
from taut.potential.deepmd.tree import read_export, read_hdf5, read_yaml
from taut.potential.model import Model
from taut.store.text import FETCH_AGAIN, refuse_lfs_pointer

READERS = {".pt": read_checkpoint, ".dp": read_hdf5, ".yaml": read_yaml, ".yml": read_yaml, ".pt2": read_export}


def read_deepmd(path: Path) -> Model:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ModelError(
            f"{path} is not a kind of model that taut reads. "
            "Give a taut folder, or a DeePMD .pt, .dp, .yaml or .pt2 file."
        )
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
    except OSError as problem:
        raise ModelError(f"Cannot read {path}: {problem.strerror}. Check the name and its permissions.") from None
    try:
        return reader(path)
    except UnsupportedError as problem:
        raise ModelError(f"Cannot run {path}: {problem}. Use a plain DPA4C energy model.") from None
    except (ModelError, MemoryError):
        raise
    except Exception as problem:  # Each of the four parsers has its own family of errors.
        detail = f"it has no entry {problem}" if isinstance(problem, KeyError) else " ".join(str(problem).split())
        detail = detail[:300].rstrip(".") or type(problem).__name__
        raise ModelError(
            f"{path} is damaged, or is not a DeePMD {path.suffix} model: {detail}. {FETCH_AGAIN}"
        ) from None
