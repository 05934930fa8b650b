"""Say which methods for the KV cache a model's attention cannot use, and which would have no effect on it."""

import warnings

from taut.errors import InputError, TautWarning
from taut.lm.models.source import Source
from taut.lm.state.layout import Layout

_NOT_FOR_LATENTS = {
    "qjl": "its keys are also its values, and a sketch cannot be read back",
    "palu": "its cache is low-rank already",
    "rocketkv": "a sparse index stores keys and values apart",
}
_POLICIES = ("rocketkv", "fastgen")


def check_suitable(source: Source, method: str) -> None:
    """Raise if the model cannot use this encoding, policy or calibrated method. Warn if it would change nothing."""
    layers = Layout(source.plan.steps).layers
    evicting = [layer for layer in layers if layer.evicts]
    if method in _NOT_FOR_LATENTS and any(layer.step.heads.latent for layer in layers):
        instead = "--kv-policy fastgen" if method in _POLICIES else "--kv q8 or q4"
        raise InputError(
            f"{source.name} has latent attention, which cannot use {method}: {_NOT_FOR_LATENTS[method]}. "
            f"Run it with {instead}."
        )
    if method == "palu" and not layers:
        raise InputError(f"{source.name} has no attention layers, so palu has no KV cache to compress. Leave it out.")
    if method == "rocketkv" and len(sizes := sorted({layer.step.heads.size for layer in evicting})) > 1:
        raise InputError(
            f"The layers of {source.name} that see the whole past have heads of {' and '.join(map(str, sizes))} "
            "dimensions, and rocketkv needs one size. Run it with --kv-policy fastgen."
        )
    if method in _POLICIES and not evicting:
        problem = "has no attention layer that sees the whole past and shares its cache with no other"
    elif method not in ("f16", "kvtc") and not layers:
        problem = "has no attention layers"
    else:
        return
    warnings.warn(f"{source.name} {problem}, so {method} has no effect.", TautWarning, stacklevel=2)
