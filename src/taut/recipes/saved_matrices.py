"""Save fitted matrices in a workspace, and find them there when a run resumes."""

from collections.abc import Mapping
from pathlib import Path

from taut.errors import ModelError
from taut.formats.matrix import Matrix
from taut.formats.stored import describe_matrices, read_matrices
from taut.store.tensor_file import TensorFile, write_tensors
from taut.store.workspace import finished_file


def save_matrices(path: Path, matrices: Mapping[str, Matrix]) -> None:
    with finished_file(path) as staging:
        write_tensors(staging, *describe_matrices(matrices))


def find_matrices(path: Path, *, private: bool = False) -> tuple[TensorFile, dict[str, Matrix]] | None:
    """Return the file and its matrices, or None if it is missing or damaged. `private` copies it into memory."""
    try:
        file = TensorFile(path, private=private)
        return file, read_matrices(file)
    except ModelError:
        return None
