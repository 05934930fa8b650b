"""Define taut's errors. A message names the thing, what was found, what was expected and the next step."""

import numbers


class TautError(Exception):
    """The base of every error that taut raises on purpose."""


class ModelError(TautError):
    """A model is missing, damaged, or of a kind that taut does not run."""


class InputError(TautError, ValueError):
    """An argument, a prompt or a text file cannot be used."""


class OutputError(TautError):
    """The result cannot be written where it was asked for."""


class TautWarning(UserWarning):
    """The work goes on, but its result may be worse than it could be."""


def check_number(name: str, value: object, least: float, most: float, unit: str) -> None:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not least <= float(value) <= most:
        raise InputError(f"{name} is {value!r}; give a number from {least:g} to {most:g} {unit}.")


def check_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):  # type: ignore[operator]
        expected = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} is {value!r}; give a whole number {expected}.")
