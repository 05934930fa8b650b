import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given, strategies

import taut
import taut.nn
from taut.harness import TautLM
from taut.store.model_store import find_stored, stored_models, stored_names
from taut.store.store_changes import PullRecord, read_record, write_record
from taut.store.stored_names import canonical, check_name, folder_name, name_from, name_of_folder

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def put(store, compressed):
    return lambda own_name: shutil.copytree(compressed, store / own_name)


def logits(model):
    return taut.load(model, threads=1).logits([5, 6, 7])


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "../a", "a/b", "a\\b", ".a", "a.", "a ", "a:", ":a", "a:b:c", "a+b", "CON", "nul.txt", "com1:a",
     "a\n", "\N{KELVIN SIGN}", "a" * 97, "a.replaced-0123abcd"],
)  # fmt: skip
def test_names_that_some_system_would_misread_are_refused(name):
    with pytest.raises(taut.InputError, match="cannot name a stored model"):
        check_name(name)


@given(strategies.text(max_size=120) | strategies.sampled_from(["CON", "nul.x", "..."]), strategies.text(max_size=50))
def test_any_text_gives_a_name_that_survives_its_folder(text, tag):
    name = name_from(text, tag)
    assert canonical(name.upper()) == name == name_of_folder(folder_name(name))
    assert not {*folder_name(name)} & {*'<>:"/\\|?* '}


def test_case_and_a_sole_tag_may_be_left_out(put, store):
    put("smol+a")
    (store / "Not A Model").mkdir()
    assert [find_stored(name).name for name in ("smol", "SMOL:A")] == stored_names() * 2
    put("smol+b")
    assert find_stored("smol") is find_stored("maker/smol") is find_stored("../models/smol+a") is None
    put("smol")
    assert find_stored("smol:latest").name == "smol"


def test_a_local_path_wins(put, store, original, tmp_path, monkeypatch):
    put("smol")
    monkeypatch.chdir(tmp_path)
    stored = logits("smol")
    shutil.copytree(original, "smol")
    with pytest.warns(taut.TautWarning, match="For the stored model, give smol:latest"):
        assert np.array_equal(logits("smol"), logits(original))
    assert np.array_equal(logits("./smol"), logits(original))
    assert np.array_equal(logits("smol:latest"), stored)
    monkeypatch.chdir(store)
    assert np.array_equal(logits("smol"), stored)


def test_a_pulled_folder_is_tried_by_a_name_that_it_does_not_hide(cli, compressed, monkeypatch):
    monkeypatch.chdir(compressed.parent)
    assert f"taut run {compressed.name}:latest" in cli("pull", compressed.name).err


def test_rm_needs_the_whole_name(put, cli):
    put("smol")
    put("smol+t3")
    cli("rm", "smol")
    for name in ("smol", "smol:latest"):
        with pytest.raises(taut.ModelError, match="Did you mean the stored model smol:t3"):
            cli("rm", name)
    assert stored_names() == ["smol:t3"]


def test_rm_works_on_a_disk_too_full_for_a_new_folder(put, cli, store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    put("smol")
    monkeypatch.setattr(os, "mkdir", refuse)
    cli("rm", "smol")
    assert not any(store.iterdir())


def test_rm_leaves_a_folder_that_taut_did_not_make(put, cli, store, original):
    put("smol")
    shutil.copytree(original, store / "mine")
    with pytest.raises(taut.OutputError, match="not a taut model"):
        cli("rm", "smol", "mine")
    assert stored_names() == ["mine", "smol"]


def test_list_says_that_rm_of_an_unfinished_update_takes_the_model_too(put, cli, store):
    (store / ".unfinished/smol").mkdir(parents=True)
    assert "`taut rm smol` removes it." in cli("list").err
    put("smol")
    assert "`taut rm smol` removes it, and the stored model too." in cli("list").err


@pytest.mark.parametrize("name", ["smoll", "smol:c", "maker/Smol", "smol"])
def test_an_unknown_name_suggests_near_ones(put, cli, name):
    for own in ("smol+a", "smol+b", "other"):
        put(own)
    for attempt in (taut.load, lambda _: cli("rm", "other", name)):
        with pytest.raises(taut.ModelError, match=r"Did you mean the stored model smol:a or smol:b\?$"):
            attempt(name)
    assert len(stored_names()) == 3


def test_every_command_takes_a_stored_name(put, cli, compressed, tmp_path):
    folder, name, text = put("smol+a"), "smol:a", tmp_path / "text"
    text.write_text(tiny.PROSE)
    facts = json.loads(cli("info", name, "--json").out)
    assert facts["stored"] == {"name": name, "folder": str(folder)}
    assert json.loads(cli("eval", name, "--reference", name, "--text", text, "--chunks", 1, "--json").out)["kl"] == 0
    cli("bench", name, "--prompt", 2, "--generate", 0, "--repetitions", 1, "--threads", 1)
    cli("analyze", name, "--text", text, "--chunks", 1)
    cli("export", name, "--to", "hf", "-o", tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").exists()
    with pytest.raises(taut.InputError, match=f"`taut rm {name}`"):
        cli("cache", "clear", name)
    for command in ("compress", "compare"):
        with pytest.raises(taut.ModelError, match=f"{name} is already compressed"):
            cli(command, name, "-o", tmp_path / "again")
    assert taut.load(name, draft=name).generate("a", max_tokens=3, temperature=0) == taut.load(compressed).generate(
        "a", max_tokens=3, temperature=0
    )
    assert TautLM(name).tok_encode("a") and taut.nn.load(name).config.vocab_size == tiny.VOCABULARY


def test_list_shows_a_damaged_model_and_rm_removes_it(put, cli, store, compressed):
    assert "There are no models" in cli("list").err
    put("good")
    (put("bad") / "taut.json").write_text("{")
    header, bad, good = cli("list").out.splitlines()
    assert (header.split()[0], bad.split()[-1], good.split()[3]) == ("NAME", "-", "t4")
    listed = json.loads(cli("list", "--json").out)["models"][1]
    assert listed["bytes"] == sum(path.stat().st_size for path in compressed.iterdir()) and listed["kl"] > 0
    assert cli("rm", "BAD").out.startswith("Removed bad, ")
    assert stored_names() == ["good"]


def test_rm_of_a_link_keeps_its_target(cli, store, compressed, copy):
    store.mkdir(parents=True)
    (store / "linked").symlink_to(mine := copy(compressed))
    with pytest.raises(taut.OutputError, match="is a link"):
        cli("pull", "maker/Tiny-Chat", "--name", "linked", "--force")
    cli("rm", "linked")
    assert not stored_names() and np.array_equal(logits(mine), logits(compressed))


def test_the_first_layout_still_reads(store):
    shutil.copytree(GOLDEN / "store-v1", store)
    shutil.copytree(GOLDEN / "folder-v3", store / "tiny+q8")
    assert [model.name for model in stored_models()] == ["tiny:q8"]
    record = PullRecord("maker/Tiny", "0123456789abcdef0123456789abcdef01234567", {"recipe": "q8", "effort": "quick"})
    assert read_record("tiny:q8") == record
    write_record("tiny:q8", record)
    assert (store / ".pulls/tiny+q8.json").read_text() == (GOLDEN / "store-v1/.pulls/tiny+q8.json").read_text()
    shutil.copy(GOLDEN / "folder-v2/taut.json", store / "tiny+q8")
    assert read_record("tiny:q8") is None

    tiny.edit_json(store / ".store.json", version=2)
    with pytest.raises(taut.ModelError, match="later release"):
        stored_models()
