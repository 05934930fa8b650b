"""Convert DeePMD's options and tensor names to a taut model.

Anything unknown that could change the energy is refused.
"""

import re
from typing import Any

import numpy as np

from taut.potential.architecture import Architecture
from taut.potential.model import Model

Section = dict[str, Any]

_FEATURES = {
    "model_dict": "several tasks",
    "spin": "magnetic moments",
    "use_spin": "magnetic moments",
    "spin_channels": "magnetic moments",
    "bridging_method": "a short-range bridge",
    "use_srtab": "a short-range table",
    "exclude_types": "excluded elements",
    "pair_exclude_types": "excluded pairs",
    "atom_exclude_types": "excluded elements",
    "numb_fparam": "frame parameters",
    "numb_aparam": "atomic parameters",
    "dim_case_embd": "a case embedding",
    "atom_ener": "fixed atomic energies",
}
# These options are read below, or do not affect a trained model's energy.
_EVERYWHERE = "@class @version @variables type type_map ntypes precision seed trainable"
_KNOWN = {
    "descriptor": f"""{_EVERYWHERE} rcut channels lmax radial_modes basis_type n_radial add_chg_spin_ebd use_amp
        default_chg_spin""".split(),
    "fitting": f"""{_EVERYWHERE} neuron activation_function resnet_dt rcond use_aparam_as_mask default_fparam var_name
        dim_descrpt dim_out mixed_types nets""".split(),
}
_NAMES = {
    "out_bias": "reference_energies",
    "fitting_net.bias_atom_e": "fitted_energies",
    "descriptor.type_embedding.adam_type_embedding": "embedding",
    "descriptor.radial_basis.adam_freqs": "frequencies",
    "descriptor.radial_embedding.layers.0.w": "radial.hidden",
    "descriptor.radial_embedding.layers.1.w": "radial.channels",
    "descriptor.radial_mode_head.w": "radial.modes",
    "descriptor.pair_film.network.layers.0.w": "pair.hidden",
    "descriptor.pair_film.network.layers.1.w": "pair.output",
    "descriptor.readout.channel_alignment.0.w": "mixing.1",
    "descriptor.readout.channel_alignment.1.w": "mixing.2",
    "descriptor.readout.probe_projections.0.w": "probes.1",
    "descriptor.readout.probe_projections.1.w": "probes.2",
    "descriptor.mean": "mean",
    "descriptor.stddev": "stddev",
    "descriptor.charge_spin_embedding.charge_embedding.adam_type_embedding": "state.charges",
    "descriptor.charge_spin_embedding.spin_embedding.adam_type_embedding": "state.multiplicities",
    "descriptor.charge_spin_embedding.network.layers.0.w": "state.hidden",
    "descriptor.charge_spin_embedding.network.layers.1.w": "state.output",
}
_UNUSED = re.compile(
    r"out_std|_min_nbor_dist|fitting_net\.nets\._networks\..*|.*\.emask\.type_mask|descriptor\.angular_\w+_index"
    r"|descriptor\.readout\.((gram|probe)_(index|scale)|bispectrum_coupling)"
)
LAYERS = "fitting_net.nets._module_networks.0.layers."


class UnsupportedError(Exception):
    """The file is valid, but taut does not run its model."""


def tensor_names(hidden_layers: int) -> dict[str, str]:
    """Map each tensor's name in a DeePMD checkpoint to its name in taut."""
    names = _NAMES | {f"{LAYERS}{hidden_layers}.w": "output.weight", f"{LAYERS}{hidden_layers}.b": "output.bias"}
    for index in range(hidden_layers):
        for theirs, ours in {"w": "weight", "b": "bias", "idt": "gain"}.items():
            names[f"{LAYERS}{index}.{theirs}"] = f"layers.{index}.{ours}"
    return names


def _is_set(value: object) -> bool:
    if isinstance(value, list):
        return any(item is not None and item is not False for item in value)
    return value.lower() != "none" if isinstance(value, str) else bool(value)


def _refuse_features(section: Section) -> None:
    for key, feature in _FEATURES.items():
        if _is_set(section.get(key)):
            raise UnsupportedError(f"it sets {key}, and taut does not run models with {feature}")


def _expect(what: str, found: object, expected: object) -> None:
    if (found.lower() if isinstance(found, str) else found) != expected:
        raise UnsupportedError(f"its {what} is {found!r:.60}, and taut runs only {expected!r}")


def read_architecture(options: Section, fitting_key: str, parts: tuple[str, ...] = ()) -> Architecture:
    """Read the architecture from DeePMD's options. `parts` lists the descriptor's keys that hold weights."""
    _refuse_features(options)
    _expect("model type", options.get("type", "standard"), "standard")
    descriptor, fitting = options["descriptor"], options[fitting_key]
    _expect("descriptor type", descriptor.get("type"), "dpa4c")
    _expect("descriptor @version", descriptor.get("@version", 1), 1)
    _expect("fitting type", fitting.get("type", "ener"), "ener")
    for name, section in {"descriptor": descriptor, "fitting": fitting}.items():
        _refuse_features(section)
        for key, value in section.items():
            if key not in (*_KNOWN[name], *_FEATURES, *parts) and value is not None and value is not False:
                raise UnsupportedError(f"its {name} sets {key!s:.60}, an option that taut does not know")

    def as_tuple(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    def lower(value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    state = as_tuple(descriptor.get("default_chg_spin"))
    if isinstance(state, tuple):
        state = tuple(int(part) if isinstance(part, float) and part.is_integer() else part for part in state)
    try:
        return Architecture(
            elements=as_tuple(options["type_map"]),
            cutoff=descriptor["rcut"],
            channels=descriptor["channels"],
            degree=descriptor["lmax"],
            modes=descriptor.get("radial_modes", 0),
            basis=lower(descriptor.get("basis_type", "bessel")),
            basis_size=descriptor.get("n_radial", 16),
            hidden=as_tuple(fitting["neuron"]),
            activation=lower(fitting.get("activation_function", "tanh")),
            charge_state=bool(descriptor.get("add_chg_spin_ebd")),
            default_state=state,
        )
    except ValueError as problem:
        theirs = {"elements": "type_map", "cutoff": "rcut", "degree": "lmax", "modes": "radial_modes"}
        theirs |= {"basis": "basis_type", "basis_size": "n_radial", "hidden": "neuron"}
        theirs |= {"activation": "activation_function", "default_state": "default_chg_spin"}
        field, rest = str(problem).split(" ", 1)
        raise UnsupportedError(f"its {theirs.get(field, field)} {rest}") from None


def assemble(architecture: Architecture, tensors: dict[str, np.ndarray]) -> Model:
    """Build a model from tensors that have a DeePMD checkpoint's names."""
    names, shapes, weights = tensor_names(len(architecture.hidden)), architecture.shapes(), {}
    for theirs, tensor in tensors.items():
        if _UNUSED.fullmatch(theirs):
            continue
        if (name := names.get(theirs)) not in shapes:
            raise UnsupportedError(f"it has the tensor {theirs:.120}, which is no part of the model that taut knows")
        if name == "embedding":
            tensor = tensor[:-1]  # The last row only pads.
        if len(shapes[name]) == 1 and tensor.size == max(tensor.shape, default=1):
            tensor = tensor.reshape(-1)
        weights[name] = tensor
    return Model(architecture, weights)
