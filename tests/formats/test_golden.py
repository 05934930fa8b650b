"""Folders written by earlier releases open in this one. Never regenerate them; add one for each new version."""

from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash

import taut
import taut.nn
from taut.formats.stored import all_layouts, describe_matrices
from taut.formats.tiles import unpack_codes
from taut.lm.exchange.export import export_model
from taut.lm.models.source import open_source
from taut.store.folder import FORMAT_VERSION

GOLDEN = Path(__file__).parents[1] / "golden"
LATER = ["folder-v2", "folder-v2-lossless", "folder-v2-sliced", "folder-v3", "folder-v3-shifted"]
LATER += ["folder-v3-subblocks", "folder-v3-trellis"]


def assert_logits(folder, expected):
    """The stored ones are transformers' on the decoded weights, or for a sliced model the PyTorch twin's. So the gap is
    the rounding of inputs to int8."""
    model = taut.load(folder)
    assert model.has_chat_template
    assert np.linalg.norm(model.logits(model.encode("A golden file.")) - expected) < 0.03 * np.linalg.norm(expected)


def test_version_1_opens_whole(tmp_path):
    packed = open_source(GOLDEN / "folder-v1").weights.packed
    assert {matrix.grid.bits for matrix in packed.values()} == set(range(2, 9))
    codes = b"".join(unpack_codes(packed[name].codes).tobytes() for name in sorted(packed))
    assert xxhash.xxh3_64_hexdigest(codes) == "5403924589f7552c"
    assert_logits(GOLDEN / "folder-v1", np.load(GOLDEN / "folder-v1.logits.npy"))
    export_model(GOLDEN / "folder-v1", tmp_path, lambda _: None)
    assert_logits(tmp_path, np.load(GOLDEN / "folder-v1.logits.npy"))


@pytest.mark.parametrize("name", LATER)
def test_later_versions_open_whole(name):
    """Beside the logits, each matrix's product with one vector is stored."""
    expected, packed = dict(np.load(GOLDEN / f"{name}.npz")), open_source(GOLDEN / name).weights.packed
    assert_logits(GOLDEN / name, expected.pop("logits"))
    assert packed.keys() == expected.keys()
    for key, matrix in packed.items():
        np.testing.assert_allclose(matrix.decode() @ np.cos(np.arange(matrix.inputs)), expected[key], atol=1e-5)


def test_a_module_opens_whole():
    layers = torch.nn.Sequential(torch.nn.Linear(20, 40), torch.nn.LayerNorm(40), torch.nn.Linear(40, 9))
    found = taut.nn.load(GOLDEN / "module-v3", layers)(torch.arange(20.0).cos()).detach().numpy()
    assert np.linalg.norm(found - np.load(GOLDEN / "module-v3.npy")) < 0.03 * np.linalg.norm(found)


def test_a_module_with_packed_experts_opens_whole():
    found, expected = taut.nn.load(GOLDEN / "module-v5")(torch.arange(3, 9)[None]), np.load(GOLDEN / "module-v5.npy")
    assert np.linalg.norm(found.logits[0].detach().numpy() - expected) < 0.03 * np.linalg.norm(expected)


def test_a_pickled_module_still_finds_its_classes():
    """torch.save of a whole module names the classes of its layers and formats, so those stay where they are."""
    found = torch.load(GOLDEN / "module-v3.pickled.pt", weights_only=False)(torch.arange(20.0).cos()).detach().numpy()
    assert np.linalg.norm(found - np.load(GOLDEN / "module-v3.npy")) < 0.03 * np.linalg.norm(found)


def test_a_lossless_folder_still_exports_its_source(tmp_path):
    export_model(GOLDEN / "folder-v2-lossless", tmp_path, lambda _: None)
    assert xxhash.xxh3_64_hexdigest((tmp_path / "model.safetensors").read_bytes()) == "8a69cf76543acc4c"


def test_every_version_and_layout_has_a_golden_file():
    assert (GOLDEN / f"folder-v{FORMAT_VERSION}").is_dir()
    described = "".join(str(describe_matrices(open_source(GOLDEN / name).weights.packed)[1]) for name in LATER)
    assert [layout for layout in all_layouts() if f'"layout":"{layout}"' not in described] == []
