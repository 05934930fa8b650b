import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from huggingface_hub import ModelCard
from mock_hub import Repository

import taut
from taut.store.folder import read_manifest, write_manifest
from taut.transfer.pull import pull
from taut.transfer.push import push

GOLDEN = Path(__file__).parents[1] / "golden"


def logits(model):
    return taut.load(model, threads=1).logits([5, 6, 7])


def test_what_is_pushed_can_be_pulled_back(cli, hub, store):
    hub.repositories["maker/Tiny-Chat"].files["LICENSE"] = b"Terms"
    pull("maker/Tiny-Chat", {"recipe": "lossless"}, name="mine")
    (store / "mine/diary.txt").write_text("private")
    before = {path: path.read_bytes() for path in (store / "mine").iterdir()}
    printed, notes = cli("push", "mine", "shared-model", "--private")
    assert f"{hub.url}/ada/shared-model, which is private" in printed and "diary.txt" in notes
    assert {path: path.read_bytes() for path in (store / "mine").iterdir()} == before

    pushed = hub.repositories["ada/shared-model"]
    assert pushed.private and pushed.files["LICENSE"] == b"Terms" and "diary.txt" not in pushed.files
    card = ModelCard(pushed.files["README.md"].decode())
    assert (card.data.base_model, card.data.license, card.data.library_name) == (
        "maker/Tiny-Chat",
        "apache-2.0",
        "taut",
    )
    assert "taut pull ada/shared-model" in card.text
    assert pull("ada/shared-model", {}).model.source == "maker/Tiny-Chat"
    assert np.array_equal(logits("shared-model"), logits("mine"))

    assert not push("shared-model", "ada/again").private
    assert "ada/shared-model" not in hub.repositories["ada/again"].files["README.md"].decode()


def test_a_second_push_removes_only_the_old_models_files(hub, compressed, copy):
    (first := copy(compressed)).joinpath("NOTICE").write_text("Old")
    push(str(first), "ada/model", licence="mit")
    hub.repositories["ada/model"].files["logo.png"] = b"picture"
    push(str(compressed), "ada/model", licence="mit")
    assert hub.repositories["ada/model"].files.keys() - {own.name for own in compressed.iterdir()} == {
        ".gitattributes",
        "logo.png",
    }


def test_the_licence_is_the_given_one_or_the_cards_or_the_originals(hub, store):
    def licence(**options):
        push("mine", "ada/model", **options)
        data = ModelCard(hub.repositories["ada/model"].files["README.md"].decode()).data
        return data.license, data.license_name

    hub.repositories["maker/Tiny-Chat"].card = {"license": "other", "license_name": "makers"}
    pull("maker/Tiny-Chat", {"recipe": "lossless"}, name="mine")
    assert [licence(), licence(licence="mit")] == [("other", "makers"), ("mit", None)]
    (store / "mine/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\nMine")
    assert [licence(), licence(licence="mit")] == [("cc-by-nc-4.0", None), ("mit", None)]


def test_no_path_of_this_machine_is_published(hub, original, copy, tmp_path):
    source, folder, secret = copy(original), tmp_path / "out", "/home/ada/secret_project"
    tiny.edit_json(source / "config.json", _name_or_path=f"{secret}/base", model_name=f"{secret}/base")
    tiny.edit_json(source / "config.json", data_file=["/data/secret/a.txt"])
    tiny.edit_json(source / "tokenizer_config.json", tokenizer_file="C:\\Users\\ada\\secret_project\\tokenizer.json")
    taut.compress(source, folder, recipe="lossless")
    manifest = read_manifest(folder)
    manifest.about["source"] = f"{secret}/tuned"
    write_manifest(folder, manifest)
    (folder / "README.md").write_text("# /home/ada/secret\\_project/tuned\n")
    with pytest.warns(taut.TautWarning, match="licence .* is not known"):
        push(str(folder), "ada/model")
    files = hub.repositories["ada/model"].files
    assert [name for name, data in files.items() if b"secret" in data or str(tmp_path).encode() in data] == []
    assert json.loads(files["config.json"])["_name_or_path"] == "base"
    assert np.array_equal(logits("ada/model"), logits(folder))

    (folder / "README.md").write_text(f"Made in {folder}.")
    with pytest.raises(taut.ModelError, match="a folder of this machine"):
        push(str(folder), "ada/other", licence="mit")
    assert "ada/other" not in hub.repositories


@pytest.mark.parametrize("name", ["folder-v1", "folder-v4", "folder-v5-towers", "module-v3"])
def test_every_file_of_a_released_folder_comes_back(name, store):
    push(str(GOLDEN / name), "ada/old", licence="mit")
    pull("ada/old", {})
    found, expected = ({path.relative_to(at) for path in at.rglob("*")} for at in (store / "old", GOLDEN / name))
    assert found - {Path("README.md")} == expected - {Path("README.md")}


@pytest.mark.parametrize(
    ("token", "repository", "private", "message"),
    [
        ("", "ada/model", False, "no Hugging Face token.*hf auth login"),
        ("hf_wrong", "ada/model", False, "does not accept the token"),
        (None, "other/model", False, "may not write there"),
        (None, "ada/open", True, "exists and is public"),
        (None, "ada/original", False, "not a taut model, such as config.json"),
        (None, "ada/../x", False, "give OWNER/NAME"),
    ],
)
def test_a_refused_push_uploads_nothing(hub, compressed, monkeypatch, token, repository, private, message):
    hub.repositories |= {"ada/open": Repository(), "ada/original": Repository({"config.json": b"{}"})}
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(taut.TautError, match=message):
        push(str(compressed), repository, private=private, licence="mit")
    assert not hub.large_files and len(hub.repositories) == 3


def test_only_an_intact_taut_folder_is_pushed(hub, original, compressed, copy):
    with pytest.raises(taut.ModelError, match="neither a stored model nor a taut folder"):
        push(str(original), "ada/model")
    shutil.copy(original / "config.json", folder := copy(compressed))
    with pytest.raises(taut.ModelError, match=r"config\.json is damaged"):
        push(str(folder), "ada/model")
    assert "ada/model" not in hub.repositories
