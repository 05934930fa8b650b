"""Collect what a reader skips, so that each kind of omission gives one warning."""

import warnings
from collections import Counter, defaultdict

from taut.errors import TautWarning

_NAMES_SHOWN = 10


class Omissions:
    def __init__(self) -> None:
        self._names: defaultdict[str, list[str]] = defaultdict(list)
        self._unnamed: Counter[str] = Counter()

    def add(self, sentence: str, name: str) -> None:
        """Add a file, row or column to the list of names that follows `sentence` in its warning."""
        if name in (names := self._names[sentence]):
            return
        if len(names) < _NAMES_SHOWN:
            names.append(name)
        else:
            self._unnamed[sentence] += 1

    def sentences(self) -> list[str]:
        sentences = []
        for sentence, names in self._names.items():
            more = [f"and {self._unnamed[sentence]:,} more"] if self._unnamed[sentence] else []
            sentences.append(f"{sentence}: {'; '.join(names + more)}.")
        return sentences

    def warn(self) -> None:
        for sentence in self.sentences():
            warnings.warn(sentence, TautWarning, stacklevel=3)
