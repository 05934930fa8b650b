"""Read config.json, and check the type of each value."""

import math
from pathlib import Path
from typing import Any

from taut.errors import ModelError

MAX_EXTENT = 1 << 24


class Config:
    """A model's settings. A missing or null key takes the caller's default, and is an error without one."""

    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values = values
        self.path = path

    def with_defaults(self, **defaults: Any) -> "Config":
        """Return a copy with defaults for absent keys. A key that is set to null stays null, as in transformers."""
        return Config(defaults | self.values, self.path)

    def changed(self, **changes: Any) -> "Config":
        return Config(self.values | changes, self.path)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if self.has(key) else default

    def refuse(self, key: str, expected: str) -> ModelError:
        """Return the error to raise for a bad value of `key`."""
        found = f"sets {key} to {self.values[key]!r:.80}" if self.has(key) else f"does not set {key}"
        return ModelError(f"{self.path} {found}; expected {expected}. Correct the file, or use another model.")

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_EXTENT) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, *, above: float = 0.0) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not above < value < 1e30:
            raise self.refuse(key, f"a number above {above:g}")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._get(key, None)
        listed = isinstance(values, list) and len(values) == count
        if not listed or not all(type(value) in (int, float) and 0 < value < math.inf for value in values):
            raise self.refuse(key, f"a list of {count} positive numbers")
        return [float(value) for value in values]

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.refuse(key, "true or false")
        return value

    def choice(self, key: str, options: list[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if value not in options:
            raise self.refuse(key, f"one of {', '.join(options)}")
        return str(value)

    def section(self, key: str) -> "Config":
        values = self._get(key, {})
        if not isinstance(values, dict):
            raise self.refuse(key, "an object")
        return Config(values, self.path)

    def integers(self, key: str) -> list[int]:
        value = self._get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise self.refuse(key, "a whole number or a list of them")
        return ids
