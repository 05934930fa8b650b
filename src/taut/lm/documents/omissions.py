"""What a reader leaves out, gathered so that each kind makes one warning."""

import warnings
from collections import Counter, defaultdict

from taut.errors import TautWarning

_NAMES_SHOWN = 10


class Omissions:
    def __init__(self) -> None:
        self._names: defaultdict[str, list[str]] = defaultdict(list)
        self._unnamed: Counter[str] = Counter()

    def add(self, sentence: str, name: str) -> None:
        """`sentence` is followed by a list of the names, such as files, rows or columns."""
        if name in (names := self._names[sentence]):
            return
        if len(names) < _NAMES_SHOWN:
            names.append(name)
        else:
            self._unnamed[sentence] += 1

    def sentences(self) -> list[str]:
        return [
            f"{sentence}: {'; '.join(names)}{f'; and {more:,} more' if (more := self._unnamed[sentence]) else ''}."
            for sentence, names in self._names.items()
        ]

    def warn(self) -> None:
        for sentence in self.sentences():
            warnings.warn(sentence, TautWarning, stacklevel=3)
