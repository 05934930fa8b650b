"""Add and remove the line of config.json that tells transformers to hand the weights to taut."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from taut.store.text import read_object

CONFIG = "config.json"
QUANTIZATION_KEY = "quantization_config"
METHOD = "taut"
_MARK = f'\n  "{QUANTIZATION_KEY}": {{"quant_method": "{METHOD}"}},'.encode()


def marked_config(path: Path, changes: Mapping[str, Any] | None = None) -> bytes:
    """Return config.json with taut's line added.

    The file's formatting is kept, unless there are `changes`, or inserting the line would give invalid JSON or a
    repeated key.
    """
    own, data = read_object(path), path.read_bytes()
    values = own | dict(changes or {})
    if values != own or QUANTIZATION_KEY in values or not data.lstrip().startswith(b"{") or b"\0" in data:
        values.pop(QUANTIZATION_KEY, None)
        data = json.dumps(values, indent=2).encode() + b"\n"
    return data.replace(b"{", b"{" + _MARK, 1)


def unmarked_config(path: Path) -> bytes:
    """Return config.json without taut's line."""
    values, data = read_object(path), path.read_bytes()
    if _MARK in data or QUANTIZATION_KEY not in values:
        return data.replace(_MARK, b"", 1)
    del values[QUANTIZATION_KEY]  # Its owner has edited the file.
    return json.dumps(values, indent=2).encode() + b"\n"
