"""Name frames by their file and their index in it, which counts from 0 as in ASE."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ase import Atoms

_NUMBERS_SHOWN, _FILES_SHOWN = 20, 10


class Place(NamedTuple):
    """A frame's file and its index in that file."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"Frame {self.number} of {self.file}"


def with_places(frames: Iterable[Atoms], path: Path, name: str) -> Iterator[tuple[Place, Atoms]]:
    """Number the frames that were read from `path`. In a folder of DeePMD's systems, each system counts for itself."""
    counts, is_folder = Counter[str](), path.is_dir()
    for atoms in frames:
        system = str(atoms.info.get("config_type"))
        file = f"{name}/{system}" if is_folder and (path / system / "type.raw").exists() else name
        yield Place(file, counts[file]), atoms
        counts[file] += 1


def name_frames(places: Iterable[Place]) -> str:
    """Return a phrase such as "frames 3 and 7 of a.xyz and frame 0 of b.xyz"."""
    numbers = defaultdict(list)
    for file, number in places:
        numbers[file].append(str(number))
    phrases = [f"frame{'s' * (len(own) > 1)} {listed(own, _NUMBERS_SHOWN)} of {file}" for file, own in numbers.items()]
    return listed(phrases, _FILES_SHOWN, "more files")


def listed(words: list[str], most: int, rest: str = "more") -> str:
    shown = words if len(words) <= most else [*words[:most], f"{len(words) - most:,} {rest}"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
