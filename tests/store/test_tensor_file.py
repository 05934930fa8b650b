import json

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from taut.errors import ModelError
from taut.store.dtypes import to_bf16, widen
from taut.store.tensor_file import TensorFile, write_tensors

TENSORS = {
    "odd": np.arange(7, dtype=np.uint8),
    "bf16": to_bf16(np.arange(15).reshape(3, 5)),
    "empty": np.zeros((0, 3), np.float32),
    "transposed": np.arange(6, dtype=np.float16).reshape(2, 3).T,
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("file") / "some.safetensors"
    write_tensors(path, TENSORS, {"key": "value"})
    return path


def test_we_and_the_official_reader_read_what_was_written(written):
    ours, official = TensorFile(written), safetensors.torch.load_file(written)
    assert ours.metadata == {"key": "value"}
    for name, tensor in TENSORS.items():
        assert np.array_equal(official[name].float().numpy(), widen(tensor))
        assert np.array_equal(ours.tensors[name], tensor)
        assert not tensor.size or ours.tensors[name].ctypes.data % 64 == 0
        assert not ours.tensors[name].flags.owndata


def test_bf16_rounds_as_torch_does():
    values = np.random.default_rng(0).normal(size=1 << 18).astype(np.float32)
    assert np.array_equal(widen(to_bf16(values)), torch.tensor(values).bfloat16().float().numpy())


def test_the_official_reader_opens_a_compressed_model(compressed):
    assert "model.layers.0.mlp.up_proj.codes" in safetensors.torch.load_file(compressed / "weights.safetensors")


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": 3},
        {"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F4", "shape": [16], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}},
        {"a": {"dtype": "F32", "shape": [3], "data_offsets": [-4, 8]}},
        {name: {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} for name in "ab"},
    ],
)
def test_a_malformed_header_is_refused_by_file_name(tmp_path, header):
    text = json.dumps(header).encode()
    (tmp_path / "bad.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(ModelError, match=r"bad\.safetensors"):
        TensorFile(tmp_path / "bad.safetensors")


@given(st.data())
def test_any_cut_is_refused(written, data):
    whole, cut = written.read_bytes(), written.with_name("cut.safetensors")
    cut.unlink(missing_ok=True)
    cut.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(ModelError, match=r"cut\.safetensors"):
        TensorFile(cut)
