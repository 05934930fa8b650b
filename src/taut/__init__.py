"""taut quantizes trained neural networks, and runs them directly on the compressed weights."""

import importlib
from typing import TYPE_CHECKING

from taut.errors import InputError, ModelError, OutputError, TautError, TautWarning

if TYPE_CHECKING:
    from taut.compression import compress
    from taut.fit.product import FactoredProduct, factored_product
    from taut.lm.model import Model
    from taut.lm.text.reply import Reply
    from taut.loading import load
    from taut.report.reports import ModuleReport, Report

__all__ = [
    "FactoredProduct",
    "InputError",
    "Model",
    "ModelError",
    "ModuleReport",
    "OutputError",
    "Reply",
    "Report",
    "TautError",
    "TautWarning",
    "compress",
    "factored_product",
    "load",
]

# These names are imported on first use, so that running a model does not load the compression code.
_HOMES = {
    "FactoredProduct": "taut.fit.product",
    "factored_product": "taut.fit.product",
    "compress": "taut.compression",
    "ModuleReport": "taut.report.reports",
    "Report": "taut.report.reports",
    "Model": "taut.lm.model",
    "load": "taut.loading",
    "Reply": "taut.lm.text.reply",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'taut' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
