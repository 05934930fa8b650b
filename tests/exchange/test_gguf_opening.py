"""Finding GGUF files, keeping their copies, and running the commands on them."""

import errno
import fnmatch
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import tiny
from commands import command, output
from gguf_files import contents, edited, tiny_file, write

import taut
from taut.lm.models.gguf import repacking
from taut.lm.models.source import open_source
from taut.lm.text.prompts import Prompts
from taut.store.tensor_stream import TensorStream

pytestmark = pytest.mark.usefixtures("own_cache")
TEMPLATE = "tokenizer.chat_template"
TURNS = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a folder with `original`, its file of floats `model.gguf`, that as `q4.gguf`, and a text."""
    folder = tmp_path_factory.mktemp("opening")
    keys, tensors = contents(tiny_file(folder, num_hidden_layers=1)[1])
    write(folder / "q4.gguf", keys, tensors, lambda _: "Q4_0")
    (folder / "text").write_text(tiny.PROSE)
    return folder


def logits(model, **options):
    return taut.load(model, threads=1, **options).logits(tiny.TOKENS[:20])


def split(file, path):
    return sorted(write(path, *contents(file), split_max_tensors=5).parent.glob(f"{path.stem}-*.gguf"))


def test_a_file_is_repacked_once_and_not_read_again(folder, own_cache, monkeypatch, capsys):
    first = logits(folder / "q4.gguf")
    (entry,) = own_cache.iterdir()
    assert f"Repacking q4.gguf once, into {entry}" in capsys.readouterr().err
    monkeypatch.delattr(repacking, "Repacking")
    assert np.array_equal(logits(folder / "q4.gguf"), first)
    assert not capsys.readouterr().err


def test_a_changed_file_is_noticed_even_with_its_old_size_and_time(folder, tmp_path, own_cache):
    path = shutil.copy(folder / "model.gguf", tmp_path / "model.gguf")
    before, status, norm = logits(path), path.stat(), contents(path)[1]["output_norm.weight"]
    path.write_bytes(path.read_bytes().replace(norm.tobytes(), (2 * norm).tobytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.array_equal(logits(path), 2 * before)
    assert len([*own_cache.iterdir()]) == 1


@pytest.mark.parametrize("name", ["weights.safetensors", "tokenizer.json", "taut.json"])
def test_a_damaged_copy_is_made_again(folder, own_cache, name):
    before = logits(folder / "q4.gguf")
    (path,) = own_cache.rglob(name)
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    with pytest.warns(taut.TautWarning, match="copy of .* is damaged"):
        assert np.array_equal(logits(folder / "q4.gguf"), before)


def test_a_full_disk_or_a_kill_leaves_nothing(folder, own_cache, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (own_cache / f".taut-partial-{'0' * 16}" / "model").mkdir(parents=True)
    monkeypatch.setattr(TensorStream, "finish", fail)
    with pytest.raises(taut.OutputError, match=r"No space left.*TAUT_CACHE_DIR"):
        logits(folder / "q4.gguf")
    assert not [*own_cache.iterdir()]


def test_what_a_killed_run_left_is_listed_and_cleared(own_cache):
    (left := own_cache / f".taut-partial-{'0' * 16}").mkdir(parents=True)
    (left / "weights").write_bytes(bytes(300_000))
    assert "unfinished" in output("cache") and json.loads(output("cache", "--json"))["bytes"] == 300_000
    assert "0.3 MB" in output("cache", "clear", "--outdated")
    assert not left.exists()


def test_a_type_in_a_larger_layout_is_noted_and_counted_against_the_disk(tmp_path, own_cache, monkeypatch):
    keys, tensors = contents(tiny_file(tmp_path, num_hidden_layers=1, hidden_size=256, intermediate_size=256)[1])
    file = write(tmp_path / "ternary.gguf", keys, tensors, lambda _: "TQ1_0")
    with pytest.warns(taut.TautWarning, match=r"0\.1 MB of TQ1_0.* same values in 0\.\d MB"):
        packed = sum(matrix.nbytes for matrix in open_source(file).weights.packed.values())
    assert repacking.Repacking([file]).disk_bytes == pytest.approx(packed, rel=0.1)
    shutil.rmtree(own_cache)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=packed // 2))
    with pytest.raises(taut.OutputError, match=r"copy of ternary\.gguf takes .* are free"):
        open_source(file)


def test_an_unfinished_download_of_the_full_size_gets_a_warning(folder, tmp_path):
    data = (folder / "q4.gguf").read_bytes()
    (path := tmp_path / "half.gguf").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.warns(taut.TautWarning, match="only zeros in .* unfinished download"):
        open_source(path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "chatml",
            "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in TURNS) + "<|im_start|>assistant\n",
        ),
        ("mistral-v1", "^ [INST] S\n\nU [/INST] A$ [INST] V [/INST]"),
        ("mistral-v3", "^[INST] S\n\nU[/INST] A$[INST] V[/INST]"),
        ("mistral-v3-tekken", "^[INST]S\n\nU[/INST]A$[INST]V[/INST]"),
        ("mistral-v7", "^[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] U[/INST] A$[INST] V[/INST]"),
        ("mistral-v7-tekken", "^[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A$[INST]V[/INST]"),
    ],
)
def test_a_template_that_the_file_only_names_is_supplied(folder, tmp_path, name, expected):
    prompts = Prompts(open_source(edited(folder / "model.gguf", tmp_path / "a.gguf", {TEMPLATE: name})))
    bos, eos = (prompts.tokenizer.special_tokens[f"{role}_token"] for role in ("bos", "eos"))
    text = prompts.render([{"role": role, "content": text} for role, text in TURNS]).text
    assert text == expected.replace("^", bos).replace("$", eos)


def test_a_template_that_would_lose_the_messages_is_not_used_and_can_be_replaced(folder, tmp_path):
    hello = [{"role": "user", "content": "Hello"}]
    with pytest.warns(taut.TautWarning, match="chat template 'zephyr', which is not used"):
        file = edited(folder / "q4.gguf", tmp_path / "named.gguf", {TEMPLATE: "zephyr"})
        assert not taut.load(file).has_chat_template
        taut.compress(file, tmp_path / "own", recipe="lossless")
    (tmp_path / "own" / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert Prompts(open_source(tmp_path / "own")).render(hello).text == "Q: Hello"


def test_a_file_has_the_name_that_it_was_given_by(folder, tmp_path, own_cache):
    blob = edited(folder / "model.gguf", tmp_path / "sha256-0123", {TEMPLATE: " "})
    (link := tmp_path / "linked.gguf").symlink_to(blob)
    for path in (link, blob):
        with pytest.warns(taut.TautWarning, match="does not read Ollama's"):
            assert open_source(path).local_name == path.name
    assert "1 copy" in output("cache", "clear", tmp_path)


def test_eval_without_a_reference_gives_the_perplexity(folder):
    alone, compared = (
        json.loads(output("eval", folder / "q4.gguf", "--text", folder / "text", "--context", 64, "--json", *more))
        for more in ([], ["--reference", folder / "original"])
    )
    assert alone == {key: compared[key] for key in ("perplexity", "scored_tokens", "context")}


def test_compress_says_what_it_does_not_do_as_asked(folder, tmp_path):
    with pytest.warns(taut.TautWarning) as caught:
        taut.compress(folder / "q4.gguf", tmp_path / "out.gguf", calibration=folder / "text")
    first, second = (str(each.message) for each in caught)
    assert "out.gguf will be a taut folder" in first and "text is not used" in second


def test_a_link_or_a_folder_above_the_file_gets_the_name_to_give(folder, tmp_path):
    with pytest.raises(taut.ModelError, match=r"Give a/b:Q8/x\.gguf@v1\.$"):
        taut.load("https://huggingface.co/a/b/resolve/v1/Q8/x.gguf?download=true")
    (tmp_path / "above" / "Q4_0").mkdir(parents=True)
    shutil.copy(folder / "q4.gguf", tmp_path / "above" / "Q4_0")
    with pytest.raises(taut.ModelError, match=r"such as .*above/Q4_0/q4\.gguf"):
        taut.load(tmp_path / "above")


def test_runs_that_start_together_share_one_copy(folder, own_cache, capsys):
    with ThreadPoolExecutor(3) as pool:
        sources = [*pool.map(open_source, [folder / "q4.gguf"] * 3)]
    assert len({source.folder for source in sources}) == len([*own_cache.iterdir()]) == 1
    assert capsys.readouterr().err.count("once, into") == 1


def test_a_split_file_opens_by_any_part_or_by_its_folder(folder, tmp_path, own_cache):
    (tmp_path / "parts").mkdir()
    parts, expected = split(folder / "model.gguf", tmp_path / "parts" / "tiny.gguf"), logits(folder / "original")
    assert len(parts) == 3
    assert all(np.array_equal(logits(given), expected) for given in (parts[0], parts[2], parts[0].parent))
    assert [path.name for path in own_cache.glob("*/*/*")] == ["tiny.gguf"]
    with pytest.raises(taut.ModelError, match=r"split\.count 3, and its name makes it part 1 of 1"):
        logits(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[1].unlink()
    with pytest.raises(taut.ModelError, match=r"00002-of-00003\.gguf is missing"):
        logits(parts[0])


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Stand a folder in for the repository someone/tiny, and return it with the folder that downloads land in."""
    repository, snapshot = tmp_path / "repository", tmp_path / ("0" * 40)
    (repository / "F32").mkdir(parents=True)
    snapshot.mkdir()
    split(folder / "model.gguf", repository / "F32" / "tiny-F32.gguf")
    shutil.copy(folder / "q4.gguf", repository / "tiny-Q4_K_M.gguf")
    for name in ("tiny-UD-Q4_K_M.gguf", "tiny-Q4_K_S.gguf", "tiny-Q6_K_L.gguf", "mmproj-F32.gguf", "README.md"):
        (repository / name).write_text("other")

    def list_files(name, revision=None):
        assert (name, revision) in [("someone/tiny", None), ("someone/tiny", "v1")]
        if not repository.exists():
            raise ConnectionError("No route")
        return [str(path.relative_to(repository)) for path in repository.rglob("*") if path.is_file()]

    def download(name, allow_patterns, **_):
        for file in list_files(name) if repository.exists() else ():
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns) and not (snapshot / file).exists():
                (snapshot / file).parent.mkdir(exist_ok=True)
                shutil.copy(repository / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return repository, snapshot


def downloaded(snapshot):
    return sorted(path.name for path in snapshot.rglob("*") if path.is_file())


def test_a_tag_downloads_only_its_parts_and_then_works_offline(folder, hub):
    repository, snapshot = hub
    assert np.array_equal(logits("someone/tiny:f32", revision="v1"), logits(folder / "original"))
    assert downloaded(snapshot) == [f"tiny-F32-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    shutil.rmtree(repository)
    assert np.array_equal(logits("hf.co/someone/tiny:F32"), logits(folder / "original"))
    with pytest.raises(taut.ModelError, match="No route"):
        logits("someone/tiny:Q4_K_M")


@pytest.mark.parametrize("has_config", [False, True])
def test_a_repository_without_a_tag_gives_its_q4_k_m(folder, hub, has_config):
    repository, snapshot = hub
    if has_config:
        shutil.copy(folder / "original" / "config.json", repository)
    assert np.array_equal(logits("someone/tiny"), logits(folder / "q4.gguf"))
    assert downloaded(snapshot) == ["config.json"] * has_config + ["tiny-Q4_K_M.gguf"]


@pytest.mark.parametrize("name", ["hf.co/someone/tiny", "hf.co/someone/tiny:latest", "huggingface.co/someone/tiny@v1"])
def test_ollamas_spellings_of_a_repository_give_its_q4_k_m(folder, hub, name):
    assert np.array_equal(logits(name), logits(folder / "q4.gguf"))


def test_a_name_from_ollamas_library_says_how_to_find_its_file():
    with pytest.raises(taut.ModelError, match=r"ollama show --modelfile llama3\.2:3b"):
        taut.load("llama3.2:3b")


@pytest.mark.parametrize("tag", ["Q6_K", "Q8_0"])
def test_an_unknown_tag_lists_the_others(hub, tag):
    with pytest.raises(
        taut.ModelError, match=f"no GGUF files with the tag '{tag}'. Choose one of F32, Q4_K_M, Q4_K_S, "
    ):
        logits(f"someone/tiny:{tag}")
    assert not downloaded(hub[1])


def test_info_describes_the_file_and_cache_lists_and_clears_it(folder, tmp_path):
    gone = edited(folder / "model.gguf", tmp_path / "gone.gguf")
    assert "GGUF file        F32" in output("info", gone)
    gone.unlink()
    facts = json.loads(output("info", folder / "q4.gguf", "--json"))["gguf"]
    assert (facts["type"], [*facts["weights_by_type"]]) == ("Q4_0", ["Q4_0"])  # The file still claims to be F32.
    assert facts["bytes"] == (folder / "q4.gguf").stat().st_size
    listed = output("cache")
    assert f"{folder / 'q4.gguf'}\n" in listed and f"{gone} (outdated)" in listed and "2 copies" in listed
    assert "no copy of other.gguf" in command("cache", "clear", "other.gguf")[2]
    assert "1 copy" in output("cache", "clear", "--outdated")
    assert [each["name"] for each in json.loads(output("cache", "--json"))["copies"]] == ["q4.gguf"]
    assert "1 copy" in output("cache", "clear", folder / "q4.gguf")
    assert output("cache").startswith("0 copies") and (folder / "q4.gguf").exists()


def test_eval_and_drafts_take_files_and_folders_alike(folder):
    line = "eval", folder / "q4.gguf", "--text", folder / "text", "--chunks", 1, "--threads", 1, "--json", "--reference"
    by_folder, by_file = (json.loads(output(*line, folder / name))["kl"] for name in ("original", "model.gguf"))
    assert 0 < by_folder == by_file
    line = "run", folder / "original", "Hello", "--max-tokens", 12, "--threads", 1
    assert output(*line, "--draft", folder / "q4.gguf") == output(*line)
    assert "is a GGUF file" in command("export", folder / "q4.gguf", "--to", "hf", "-o", folder / "out")[2]


def test_eval_takes_a_file_without_the_rows_that_pad_the_embedding(folder, tmp_path):
    """llama.cpp's converter drops them from Gemma 3."""
    tables = {name: rows[:259] for name, rows in contents(folder / "model.gguf")[1].items() if len(rows) == 270}
    line = "--text", folder / "text", "--chunks", 1, "--threads", 1, "--json", "--reference", folder / "original"
    found = json.loads(output("eval", edited(folder / "model.gguf", tmp_path / "cut.gguf", {}, tables), *line))
    assert abs(found["kl"]) < 1e-6 and found["top1_agreement"] == 1


def test_a_file_of_floats_compresses_as_its_original_does(folder, tmp_path):
    for name, out in (("original", "a"), ("model.gguf", "b")):
        report = taut.compress(folder / name, tmp_path / out, recipe="q4", calibration=folder / "text", threads=1)
        assert report.source == name
    assert np.array_equal(logits(tmp_path / "a"), logits(tmp_path / "b"))


def test_a_quantized_file_is_repacked_and_never_rounded_again(folder, tmp_path, own_cache):
    with pytest.raises(taut.ModelError, match=r"GGUF Q4_0.*again"):
        taut.compress(folder / "q4.gguf", tmp_path / "out", recipe="q3", threads=1)
    report, expected = taut.compress(folder / "q4.gguf", tmp_path / "out", threads=1), logits(folder / "q4.gguf")
    assert (report.recipe, report.source_bytes) == ("GGUF Q4_0, repacked", (folder / "q4.gguf").stat().st_size)
    shutil.rmtree(own_cache)
    assert np.array_equal(logits(tmp_path / "out"), expected)
    output("export", tmp_path / "out", "--to", "gguf", "-o", tmp_path / "again.gguf")
    before, after = contents(folder / "q4.gguf")[1], contents(tmp_path / "again.gguf")[1]
    assert all(np.array_equal(values, after[name]) for name, values in before.items())
