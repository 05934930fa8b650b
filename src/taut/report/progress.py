"""Define the callbacks through which long work reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, float], None]  # Takes a stage's name, and the share of that stage that is done.
Advance = Callable[[float], None]  # Takes the share of one stage that is done.
