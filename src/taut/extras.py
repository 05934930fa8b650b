"""Check that an optional dependency is installed, and name the command that installs it."""

import importlib.util

from taut.errors import TautError


class MissingExtraError(TautError, ImportError):
    """An optional dependency is missing. It is an ImportError too, since importing taut.nn may raise it."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise MissingExtraError(
            f"{purpose} needs {missing[0]}, which is not installed. Run `pip install 'taut[{extra}]'`."
        )
