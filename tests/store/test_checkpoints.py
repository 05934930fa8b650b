"""Every way that a checkpoint is laid out gives the same model, and every damaged one is refused by file name."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from tiny import TOKENS

import taut

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4567\n"
DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "pointer": lambda path: path.write_bytes(LFS_POINTER),
}


@pytest.fixture
def sharded(tmp_path):
    return tiny.save(tiny.build(), tmp_path / "sharded", max_shard_size="100KB")


def assert_same_model(first, second):
    assert np.array_equal(taut.load(first).logits(TOKENS[:20]), taut.load(second).logits(TOKENS[:20]))


def test_the_index_is_followed(original, compressed, sharded, tmp_path):
    shard, index = min(sharded.glob("model-*")), sharded / "model.safetensors.index.json"
    shard.rename(sharded / "renamed.safetensors")
    index.write_text(index.read_text().replace(shard.name, "renamed.safetensors"))
    (sharded / "consolidated.safetensors").write_bytes(b"a stray file")
    assert_same_model(sharded, original)
    taut.compress(sharded, tmp_path / "out")
    assert (tmp_path / "out/weights.safetensors").read_bytes() == (compressed / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bin_checkpoint(tmp_path, copy, dtype):
    model = tiny.build().to(dtype)
    pickled = copy(tiny.save(model, tmp_path / "safe"))
    (pickled / "model.safetensors").unlink()
    torch.save(model.state_dict(), pickled / "pytorch_model.bin")
    assert_same_model(pickled, tmp_path / "safe")


def test_a_pickle_is_never_executed(original, copy, tmp_path, monkeypatch):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = copy(original)
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Toucher()}, folder / "pytorch_model.bin")
    with pytest.raises(taut.ModelError, match=r"pytorch_model\.bin"):
        taut.load(folder)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(taut.ModelError, match="pip install"):
        taut.load(folder)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_stops_everything(sharded, tmp_path, damage):
    shard = max(sharded.glob("model-*"))
    DAMAGE[damage](shard)
    with pytest.raises(taut.ModelError, match=re.escape(shard.name)):
        taut.compress(sharded, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [sharded]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name",
    [
        "weights.safetensors",
        "taut.json",
        "config.json",
        "tokenizer.json",
        "generation_config.json",
        "tokenizer_config.json",
    ],
)
def test_a_damaged_taut_folder_is_refused(compressed, copy, name, damage):
    folder = copy(compressed)
    DAMAGE[damage](folder / name)
    with pytest.raises(taut.ModelError, match=re.escape(f"{folder / name}")):
        taut.load(folder)


def test_one_flipped_bit_is_noticed(compressed, copy):
    path = copy(compressed) / "weights.safetensors"
    data = bytearray(path.read_bytes())
    data[-1000] ^= 4
    path.write_bytes(data)
    with pytest.raises(taut.ModelError, match=r"weights\.safetensors is damaged"):
        taut.load(path.parent)


def test_a_newer_format_asks_for_an_upgrade(compressed, copy):
    folder = copy(compressed)
    tiny.edit_json(folder / "taut.json", version=99)
    with pytest.raises(taut.ModelError, match=r"version 99.*Upgrade"):
        taut.load(folder)


def test_an_index_cannot_point_outside_the_folder(sharded):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(taut.ModelError, match="inside that folder"):
        taut.load(sharded)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), r"lacks model\.norm\.weight"),
        (lambda tensors: tensors.pop("lm_head.weight"), r"lacks lm_head\.weight"),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"][:9]}), r"\(9, 72\).*\(270, 72\)"),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"].to(torch.int8)}), "int8.*already quantized"),
    ],
)
def test_a_missing_or_wrong_tensor_is_never_made_up(original, copy, change, complaint):
    folder = copy(original)
    tiny.edit_tensors(folder, change)
    with pytest.raises(taut.ModelError, match=complaint):
        taut.load(folder)


def test_a_huge_config_is_refused_unread(original, copy):
    with (copy(original) / "config.json").open("ab") as file:
        file.truncate(1 << 40)
    with pytest.raises(taut.ModelError, match="the limit is 250,000,000"):
        taut.load(file.name.removesuffix("config.json"))
