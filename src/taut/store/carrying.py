"""Copy a model's small files, such as its tokenizer and licence, into a new folder."""

import shutil
from pathlib import Path


def carry_files(source: Path, folder: Path, names: tuple[str, ...]) -> list[str]:
    """Copy those of the named files that `source` has, and return their names."""
    present = [name for name in names if (source / name).is_file()]
    for name in present:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    return present
