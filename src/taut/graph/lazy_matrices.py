"""Hold matrices that have to be converted from another format, and convert each when it is first asked for."""

from collections.abc import Callable, Iterator, Mapping

from taut.formats.matrix import Matrix


class LazyMatrices(Mapping[str, Matrix]):
    def __init__(self, converters: Mapping[str, Callable[[], Matrix]]) -> None:
        self._converters = converters
        self._converted: dict[str, Matrix] = {}

    def __getitem__(self, name: str) -> Matrix:
        if (matrix := self._converted.get(name)) is None:
            matrix = self._converted[name] = self._converters[name]()
        return matrix

    def __contains__(self, name: object) -> bool:
        return name in self._converters

    def __iter__(self) -> Iterator[str]:
        return iter(self._converters)

    def __len__(self) -> int:
        return len(self._converters)

    def release(self) -> None:
        """Forget the matrices that have been converted. They are converted again when they are next asked for."""
        self._converted = {}
