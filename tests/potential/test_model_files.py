"""Test opening DeePMD's files, taut's folders and models on the Hub."""

import dataclasses
import fnmatch
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import ase.io
import h5py
import huggingface_hub
import numpy as np
import pytest
import torch
import yaml
from potentials import VECTORS, random_model, save
from safetensors.numpy import load_file

import taut
from taut.potential import Calculator
from taut.potential.compression import compress
from taut.potential.source import open_potential

PREFIX = "model.Default.atomic_model."


def inline_tree():
    with h5py.File(VECTORS / "nano.dp") as file:

        def inline(node):
            if isinstance(node, str) and node.startswith("/variable"):
                return {"@class": "np.ndarray", "dtype": str(file[node].dtype), "value": file[node][()].tolist()}
            if isinstance(node, dict):
                return {key: inline(value) for key, value in node.items()}
            return list(map(inline, node)) if isinstance(node, list) else node

        return inline(json.loads(file.attrs["json"]))


def as_export(tree, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/extra/model.json", json.dumps(tree))
        archive.writestr("model/data/aotinductor/model/code.so", "never opened")
    return path


def edited_checkpoint(path, edit):
    checkpoint = torch.load(VECTORS / "charge.pt", weights_only=True)
    edit(checkpoint["model"]["_extra_state"]["model_params"], checkpoint["model"])
    torch.save(checkpoint, path)
    return path


def test_every_kind_of_file_gives_the_same_model(tmp_path):
    tree, text = inline_tree(), tmp_path / "modèle 1.YAML"
    text.write_text(yaml.dump(tree, Dumper=yaml.CSafeDumper), encoding="utf-8-sig", newline="\r\n")
    compress(VECTORS / "nano.dp", tmp_path / "folder", force=False)
    paths = [VECTORS / "nano.dp", text, as_export(tree, tmp_path / "m.pt2"), tmp_path / "folder"]
    assert len({open_potential(path).fingerprint() for path in paths}) == 1


def test_a_tensor_that_is_a_view(tmp_path):
    def transpose_in_memory(_, state):
        name = PREFIX + "descriptor.radial_embedding.layers.0.w"
        state[name] = torch.cat([state[name].T, state[name].T])[48:].T

    path = edited_checkpoint(tmp_path / "m.pt", transpose_in_memory)
    assert open_potential(path).fingerprint() == open_potential(VECTORS / "charge.pt").fingerprint()


REFUSED = [
    (None, "type", "linear_ener", "model type"),
    (None, "model_dict", {"a": {}}, None),
    (None, "spin", {"use_spin": [True]}, None),
    (None, "bridging_method", "zbl", None),
    (None, "use_srtab", "table.txt", None),
    (None, "pair_exclude_types", [[0, 1]], None),
    (None, "atom_exclude_types", [0], None),
    (None, "type_map", ["C", "H", "O", "OW"], None),
    ("descriptor", "type", "se_e2_a", "descriptor type is 'se_e2_a'"),
    ("descriptor", "use_spin", [False, True], None),
    ("descriptor", "exclude_types", [[0, 0]], None),
    ("descriptor", "@version", 2, None),
    ("descriptor", "n_blocks", 2, None),
    ("descriptor", "rcut", [4.0, 6.0], None),
    ("descriptor", "basis_type", "bessel/fix", None),
    ("descriptor", "channels", 24, None),
    ("descriptor", "lmax", 5, None),
    ("fitting_net", "type", "dipole", "fitting type"),
    ("fitting_net", "numb_fparam", 1, None),
    ("fitting_net", "numb_aparam", 2, None),
    ("fitting_net", "dim_case_embd", 3, None),
    ("fitting_net", "atom_ener", [0.0], None),
    ("fitting_net", "activation_function", "gelu", None),
    ("fitting_net", "vacuum_ref", True, None),
]


@pytest.mark.parametrize(("section", "key", "value", "named"), REFUSED)
def test_what_taut_does_not_run_is_refused_by_name(tmp_path_factory, section, key, value, named):
    folder = tmp_path_factory.mktemp("m")
    path = edited_checkpoint(folder / "m.pt", lambda options, _: options.get(section, options).update({key: value}))
    tree = inline_tree()
    tree["model"].get(section and section.removesuffix("_net"), tree["model"])[key] = value
    for file in (path, as_export(tree, folder / "m.pt2")):
        with pytest.raises(taut.ModelError, match=f"Cannot run .*: .*{named or key}"):
            open_potential(file)


def test_an_unknown_option_that_is_off_is_accepted(tmp_path):
    path = edited_checkpoint(tmp_path / "m.pt", lambda options, _: options["descriptor"].update(new=None, newer=False))
    assert open_potential(path).model.architecture.variant == "nano"


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("descriptor.latent.w", torch.ones(2), "tensor descriptor.latent.w"),
        ("descriptor.mean", torch.ones(69), r"mean has shape \(69,\), where \(70,\)"),
        ("descriptor.mean", torch.full((70,), torch.nan), "mean holds values that are not finite"),
        ("descriptor.stddev", torch.zeros(70), "divides by zero"),
        ("descriptor.mean", torch.ones(1).expand(10**12), "not a sound tensor"),
        ("descriptor.mean", None, "mean is missing"),
    ],
)
def test_bad_tensors(tmp_path, name, tensor, message):
    def edit(_, state):
        state.pop(PREFIX + name) if tensor is None else state.update({PREFIX + name: tensor})

    with pytest.raises(taut.ModelError, match=message):
        open_potential(edited_checkpoint(tmp_path / "m.pt", edit))


def test_nothing_in_a_file_is_run(tmp_path):
    marker = tmp_path / "marker"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("m/data.pkl", pickle.dumps({"model": Payload()}, 2))
    (tmp_path / "m.yaml").write_text(f"model: !!python/object/apply:os.mkdir ['{marker}']")
    for name in ("m.pt", "m.yaml"):
        with pytest.raises(taut.ModelError, match="mkdir"):
            open_potential(tmp_path / name)
    assert not marker.exists()


def test_a_file_cannot_point_at_another(tmp_path):
    path = shutil.copy(VECTORS / "nano.dp", tmp_path / "m.dp")
    with h5py.File(path, "a") as file:
        del file["variable_0000"]
        file["variable_0000"] = h5py.ExternalLink(VECTORS / "nano.dp", "variable_0000")
    with pytest.raises(taut.ModelError, match="is a link"):
        open_potential(path)


def test_yaml_that_would_grow_without_bound(tmp_path):
    doubling = "a0: &a0 [1]\n" + "".join(f"a{k + 1}: &a{k + 1} [*a{k}, *a{k}]\n" for k in range(60))
    for text in (doubling, "- " * 100_000):
        (tmp_path / "m.yaml").write_text(text)
        with pytest.raises(taut.ModelError, match=r"more than 64 levels|nesting depth"):
            open_potential(tmp_path / "m.yaml")


@pytest.mark.parametrize("name", ["nano.dp", "charge.pt"])
def test_a_file_that_is_cut_short_or_is_something_else(tmp_path, name):
    data = (VECTORS / name).read_bytes()
    for content in (
        b"",
        data[:100],
        data[:-2000],
        b"<html>Not found</html>",
        b"version https://git-lfs.github.com/spec/v1",
    ):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(taut.ModelError, match=name):
            open_potential(tmp_path / name)


@pytest.mark.parametrize("name", ["taut.json", "potential.json", "weights.safetensors"])
def test_a_damaged_folder(potential, copy, name):
    folder = copy(potential)
    data = bytearray((folder / name).read_bytes())
    data[-2] ^= 1
    (folder / name).write_bytes(data)
    with pytest.raises(taut.ModelError, match=name):
        open_potential(folder)


def test_each_family_of_commands_names_the_other(potential, compressed):
    with pytest.raises(taut.ModelError, match="taut potential"):
        taut.load(potential)
    with pytest.raises(taut.ModelError, match="holds a language model"):
        Calculator(compressed)


def test_the_golden_folder_opens_whole():
    folder = VECTORS.with_name("golden") / "potential-v1"
    assert load_file(folder / "weights.safetensors")["table.knots"].shape[1] == 18
    atoms = ase.io.read(VECTORS / "options.extxyz", 0)
    atoms.calc = Calculator(folder)
    assert atoms.get_potential_energy() == pytest.approx(atoms.info["energy_f64"], abs=1e-5 * len(atoms))
    assert np.abs(atoms.get_forces() - atoms.arrays["forces_f64"]).max() < 1e-4
    assert open_potential(folder).fingerprint() == open_potential(VECTORS / "options.pt").fingerprint()


def test_the_hub(monkeypatch, tmp_path, potential):
    repositories, revisions = {"a/folder": potential, "a/files": VECTORS}, []

    def download(name, revision, allow_patterns, cache_dir):
        revisions.append(revision)
        snapshot = tmp_path / name
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in repositories[name].iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: sorted(os.listdir(repositories[name])))  # noqa: PTH208
    assert open_potential("a/folder").fingerprint() == open_potential(potential).fingerprint()
    assert open_potential("a/files/charge.pt").model.architecture.charge_state
    assert open_potential("a/files/charge.pt@refs/pr/1").model.architecture.charge_state
    assert revisions[-2:] == [None, "refs/pr/1"]
    assert [path.name for path in (tmp_path / "a/files").iterdir()] == ["charge.pt"]
    for name, message in {
        "a/files": "several models: charge.pt",
        "a/files/x.pt": "no file x.pt",
        "a/b.pt": "no model",
    }.items():
        with pytest.raises(taut.ModelError, match=message):
            open_potential(name)


def test_an_element_that_was_probably_not_trained_gets_a_warning(tmp_path):
    model = random_model()
    model = dataclasses.replace(model, weights=model.weights | {"reference_energies": np.array([-3.0, 0, -4.0])})
    calculator = Calculator(save(model, tmp_path / "m"))
    calculator.get_potential_energy(ase.Atoms("Cu"))
    with pytest.warns(taut.TautWarning, match="no reference energy for Ni"):
        calculator.get_potential_energy(ase.Atoms("Ni"))


def test_running_imports_no_torch():
    script = f"""
import sys, ase, taut.potential.lammps.plugin
from taut.potential import Calculator
Calculator({str(VECTORS / "charge.pt")!r}).get_forces(ase.Atoms("H"))
assert not {{"torch", "taut.lm"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
