"""The optional dependencies, each named with the command that installs it."""

import importlib.util

from taut.errors import TautError


class MissingExtraError(TautError, ImportError):
    """Also an ImportError, since importing a module such as taut.nn may raise it."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise MissingExtraError(
            f"{purpose} needs {missing[0]}, which is not installed. Run `pip install 'taut[{extra}]'`."
        )
