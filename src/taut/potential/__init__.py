"""Run, train and distil DPA4C machine-learned interatomic potentials (MLIPs)."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from taut.potential.calculator import Calculator
    from taut.potential.training.api import distill, train

__all__ = ["Calculator", "distill", "train"]

# LAMMPS imports this package at every start, so nothing else is imported until it is asked for.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'taut.potential' has no attribute {name!r}")
        module = "calculator" if name == "Calculator" else "training.api"
        return getattr(importlib.import_module(f"taut.potential.{module}"), name)
