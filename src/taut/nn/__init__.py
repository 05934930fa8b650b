"""Quantize the linear layers of any PyTorch model. Importing this also lets transformers load taut's folders."""

import importlib.util

from taut.extras import require_extra

require_extra("torch", "taut.nn", "torch")

from taut.nn.files import load, save
from taut.nn.in_place import compress
from taut.nn.layers import PackedLinear

__all__ = ["PackedLinear", "compress", "load", "save"]

if importlib.util.find_spec("transformers"):
    from taut.nn import quantizer  # noqa: F401 (importing it registers it)
