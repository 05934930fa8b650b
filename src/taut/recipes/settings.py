"""Read and change the settings of a method or a rewrite, which are the fields of its dataclass."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

_Owner = TypeVar("_Owner")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def settings_of(*owners: Any) -> dict[str, Any]:
    """Return all of their settings. Where several have the same one, the first owner's value counts."""
    return {
        field.name: getattr(owner, field.name) for owner in reversed(owners) for field in fields(owner) if field.repr
    }


def check_settings(settings: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if key not in known:
            raise ValueError(f"there is no setting {key!r:.60}; expected one of {', '.join(known)}")
        kind = type(known[key])
        if type(value) is not kind and not (kind is float and type(value) is int and abs(value) < 2**63):
            raise ValueError(f"{key} is {value!r:.60}; expected {_KINDS[kind]}")


def with_settings(owner: _Owner, settings: Mapping[str, Any]) -> _Owner:
    """Return a copy with those of the settings that it has. A bad value raises ValueError."""
    known = settings_of(owner)
    own = {key: value for key, value in settings.items() if key in known}
    own |= {key: float(value) for key, value in own.items() if (type(known[key]), type(value)) == (float, int)}
    return replace(owner, **own)  # type: ignore[type-var]
