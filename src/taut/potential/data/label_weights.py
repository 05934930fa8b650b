"""Read each label's weight in the training loss, under the keys that MACE and GPUMD use."""

import re
from typing import Any

import numpy as np

from taut.errors import InputError

_LARGEST = 1e12
_FRAME_WEIGHT_KEYS = ("config_weight", "weight")
# As in MACE, a stress and a virial each have a weight of their own.
WEIGHT_KEYS = {
    "energy": ("config_energy_weight", "energy_weight"),
    "forces": ("config_forces_weight",),
    "stress": ("config_stress_weight",),
    "virial": ("config_virials_weight",),
}
_KNOWN = frozenset(_FRAME_WEIGHT_KEYS).union(*WEIGHT_KEYS.values())
_LOOKS_LIKE_A_WEIGHT = re.compile(r"(config_)?(energy|forces?|stress|virials?)_(atom_)?(weights?|sigma)")


def read_weights(info: dict[str, Any]) -> dict[str, float]:
    """Return the weights that a frame carries, by their keys in lower case."""
    weights = {}
    for key, value in info.items():
        if key.lower() in _KNOWN:
            number = np.asarray(value)
            if number.dtype.kind not in "fiu" or number.size != 1 or not 0 <= number.item() <= _LARGEST:
                found = " ".join(str(value).split())[:60]
                raise InputError(
                    f"Its {key} is {found!r}; expected one number from 0 to {_LARGEST:g}, where 0 switches the label "
                    "off. Correct it, or rename the key if it is not a training weight."
                )
            weights[key.lower()] = float(number.item())
    return weights


def weight_of(kind: str, weights: dict[str, float]) -> float:
    """Return the product of the frame's weights that apply to this kind of label."""
    return float(np.prod([weights.get(key, 1.0) for key in _FRAME_WEIGHT_KEYS + WEIGHT_KEYS[kind]]))


def unknown_weight_keys(keys: set[str]) -> list[str]:
    """Return the keys that seem meant to weigh a label, and that taut does not read."""
    return sorted(key for key in keys if _LOOKS_LIKE_A_WEIGHT.fullmatch(key.lower()) and key.lower() not in _KNOWN)
