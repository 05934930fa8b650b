import json
import shutil
from types import SimpleNamespace

import adapters
import numpy as np
import pytest
import tiny
import transformers
from commands import command
from gguf_files import contents, tiny_file, write

import taut
import taut.nn
from taut.kernels.cpu import choose_cpu
from taut.lm.compression.effort import EFFORTS
from taut.recipes.catalogue import RECIPES
from taut.store.model_store import find_stored, stored_names
from taut.store.store_changes import claimed
from taut.system import machine
from taut.transfer import planning
from taut.transfer.origins import examine, find_origin
from taut.transfer.pull import pull
from taut.transfer.rates import measure_rates

NAME, WEIGHTS = "maker/Tiny-Chat", "model.safetensors"
QUICK = {"effort": "quick"}
LOSSLESS = {"recipe": "lossless"}


def logits(model):
    return taut.load(model, threads=1).logits(tiny.TOKENS[:8])


def plan_of(model, **options):
    return pull(str(model), options, dry_run=True).plan


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_pull_says_its_costs_first_and_leaves_the_hub_name_to_the_original(cli, hub, original, store):
    planned = cli("pull", NAME, "--effort", "quick", "--dry-run").out
    assert [line.split()[0] for line in planned.splitlines()] == [
        "Model",
        "Result",
        "Download",
        "Disk",
        "Memory",
        "Time",
    ]
    assert WEIGHTS not in hub.downloads and not store.exists() and not files_in(hub.cache)

    printed, notes = cli("pull", NAME, "--effort", "quick", "--json")
    assert notes.index("to compress on") < notes.index("Compressing:")
    found = json.loads(printed)
    assert (found["model"]["name"], found["model"]["source"], found["model"]["recipe"]) == ("tiny-chat", NAME, "t4")
    assert found["plan"]["download_bytes"] == (original / WEIGHTS).stat().st_size
    assert np.array_equal(logits("Tiny-Chat"), logits(store / "tiny-chat"))
    assert np.array_equal(logits(NAME), logits(original))
    assert hub.downloads.count(WEIGHTS) == 1 and plan_of(NAME, recipe="q8").download_bytes == 0


def test_a_second_pull_does_only_what_has_changed(hub, store):
    assert pull(NAME, LOSSLESS, name="mine").status == "stored"
    assert [pull(NAME, {}, name="mine").status, pull("mine", {}).status] == ["unchanged"] * 2
    for model, options in [(NAME, {"size": "1MB"}), (NAME, LOSSLESS | QUICK), (str(store / "mine"), {})]:
        with pytest.raises(
            taut.OutputError, match=r"already has mine, made (with --recipe lossless|from maker).*--force"
        ):
            pull(model, options, name="mine")

    hub.repositories[NAME].files["LICENSE"] = b"New terms"
    assert pull("mine", {}).model.recipe == "lossless"
    assert (store / "mine/LICENSE").read_bytes() == b"New terms"

    (store / "mine/weights.safetensors").write_bytes(b"")
    with pytest.warns(taut.TautWarning, match="damaged"):
        assert pull("mine", {}).status == "stored"
    hub.is_down = True
    with pytest.warns(taut.TautWarning, match="did not answer"):
        assert pull("mine", {}).status == "unchanged"
    assert pull(NAME, LOSSLESS).model.name == "tiny-chat:lossless"


def test_sizes_and_recipes_become_tags(hub, original):
    cases = {
        "tiny-chat:120kb": (NAME, {"size": "120 kB"}),
        "tiny-chat:9bit": (NAME, {"bits": 9.0}),
        "tiny-chat:kl0.05": (NAME, {"max_kl": 0.05}),
        "tiny-chat:fit": (NAME, {"fit": True}),
        "tiny-chat:q8": (f"hf.co/{NAME}:Q8", {}),
        "tiny-chat:0.2mb": (f"{NAME}:0.2MB@main", {}),
        "plain-taut": ("plain", {}),
    }
    hub.publish("plain", original)
    assert [plan_of(model, **options).name for model, options in cases.values()] == [*cases]
    assert plan_of(f"{NAME}:q8").recipe == "q8"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("maker/absent", {}, "no public model"),
        (f"{NAME}@v9", {}, "no branch"),
        ("llama3.2:3b", {}, "Ollama's names"),
        ("llama3.2", {}, "Ollama's names"),
        ("./absent", {}, "no file or folder"),
        (f"{NAME}:instruct", {}, "recipe or a size"),
        (f"{NAME}:q8", {"size": "1MB"}, "Both the tag"),
        (NAME, {"size": "1MB", "fit": True}, "Both --fit and --size 1MB"),
        (NAME, {"size": "10kB"}, "cannot be made as small"),
    ],
)
def test_bad_requests_are_refused_before_the_download(hub, store, model, options, message):
    with pytest.raises(taut.TautError, match=message):
        pull(model, options)
    assert WEIGHTS not in hub.downloads and not store.exists()


def test_a_short_disk_or_memory_is_refused_before_the_download(hub, monkeypatch):
    plan = plan_of(NAME)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=plan.disk_bytes - 1))
        with pytest.raises(taut.OutputError, match=r"needs about .* free.*TAUT_HOME"):
            pull(NAME, {})
    monkeypatch.setattr(machine, "available_memory", lambda: plan.run_memory_bytes - 1)
    with pytest.raises(taut.ModelError, match=r"memory to run.*--fit"):
        pull(NAME, {"recipe": "t4"})
    assert pull(NAME, {"recipe": "t4"}, dry_run=True, force=True).plan
    assert WEIGHTS not in hub.downloads


def test_the_size_follows_the_memory(hub, monkeypatch):
    """The config is that of a 7B model, and only the weights' header is read."""
    repository = hub.repositories[NAME]
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    config = json.loads(repository.files["config.json"]) | sizes | {"head_dim": 128, "vocab_size": 32000}
    repository.files["config.json"] = json.dumps(config).encode()
    origin = find_origin(NAME)
    origin.sizes[WEIGHTS] = 14 * 10**9
    found = examine(origin)

    def chosen(gigabytes, fit):
        monkeypatch.setattr(machine, "available_memory", lambda: int(gigabytes * 1e9))
        return planning.choose_workload(origin, found, None, EFFORTS["normal"], fit=fit)

    assert [chosen(gigabytes, True).choice.name for gigabytes in (16, 8, 7, 6)] == ["q8", "t6", "t5", "t4"]
    assert chosen(16, False).choice.name == "t4"
    assert 0.72 * 4.5e9 < chosen(4.5, False).running_bytes() <= 0.7525 * 4.5e9
    with pytest.raises(taut.ModelError, match="Choose a smaller model"):
        options = {"chosen_for_memory": True, "drops_download": False, "force": False}
        planning.make_plan("big", origin, found, chosen(2, False), choose_cpu(1), **options)


def test_the_estimated_size_is_near_the_real_one(tmp_path):
    source = tiny.save(tiny.build(hidden_size=256, intermediate_size=512, num_hidden_layers=1), tmp_path / "wide")
    pulled = pull(str(source), QUICK, threads=1)
    assert pulled.plan.folder_bytes == pytest.approx(pulled.model.nbytes, rel=0.1)


def test_the_time_follows_the_machine_and_the_effort():
    origin, ticks = find_origin(NAME), iter(range(10**6))
    rates = measure_rates(choose_cpu(1), RECIPES["t4"].method, lambda: next(ticks) / 10)
    slower = measure_rates(choose_cpu(1), RECIPES["t4"].method, lambda: next(ticks) / 5)
    works = [planning.choose_workload(origin, examine(origin), None, own, fit=False) for own in EFFORTS.values()]
    quick, normal, high = (sum(work.seconds(rates).values()) for work in works)
    assert 0 < quick < normal < high
    assert sum(works[1].seconds(slower).values()) > normal


def test_drop_original_never_deletes_what_was_there(hub, store):
    pull(NAME, LOSSLESS, name="first", drop_original=True)
    assert not files_in(hub.cache) and not list(store.rglob(WEIGHTS))
    pull(NAME, LOSSLESS, name="second")
    before = files_in(hub.cache)
    with pytest.warns(taut.TautWarning, match="leaves it there"):
        pull(NAME, LOSSLESS, name="third", drop_original=True)
    assert files_in(hub.cache) == before and hub.downloads.count(WEIGHTS) == 2


def test_an_interrupted_pull_is_listed_and_resumes_or_is_removed(cli, hub, store):
    shares = []

    def interrupt(stage, share):
        if stage == "Compressing" and share > 0.5:
            raise KeyboardInterrupt

    for name in ("resumed", "dropped"):
        with pytest.raises(KeyboardInterrupt):
            pull(NAME, LOSSLESS, name=name, drop_original=True, progress=interrupt)
    listed = json.loads(cli("list", "--json").out)
    assert (listed["models"], [own["name"] for own in listed["unfinished"]]) == ([], ["dropped", "resumed"])
    plan = pull(NAME, LOSSLESS, name="resumed", progress=lambda _, share: shares.append(share)).plan
    assert plan.download_bytes == 0 and not files_in(hub.cache)
    assert shares[0] > 0.5 and hub.downloads.count(WEIGHTS) == 2
    cli("rm", "dropped", "resumed")
    assert [path.name for path in files_in(store)] == [".store.json"]


def test_two_runs_do_not_share_a_name(compressed):
    with claimed("busy"), pytest.raises(taut.OutputError, match="Another run"):
        pull(str(compressed), {}, name="busy")


def test_a_pull_does_not_replace_what_another_stored_while_it_was_planned(original, compressed):
    with pytest.raises(taut.OutputError, match="Another run changed mine"):
        pull(str(original), LOSSLESS, name="mine", announce=lambda _: pull(str(compressed), {}, name="mine"))
    assert find_stored("mine").recipe == "t4"


def test_an_update_says_that_its_source_is_gone(compressed, copy):
    pull(str(folder := copy(compressed)), {}, name="mine")
    shutil.rmtree(folder)
    with pytest.raises(taut.ModelError, match=r"mine was made from .* no longer there"):
        pull("mine", {})


def test_a_taut_folder_is_copied_without_strays_or_a_second_copy(hub, compressed, copy, store):
    folder = copy(compressed)
    (folder / "notes.txt").write_text("private")
    hub.publish("maker/small", folder)
    for model, name in [("maker/small", "small"), (str(folder), f"copy-of-{compressed.name}")]:
        assert pull(model, {}).model.name == name
        assert {path.name for path in (store / name).iterdir()} == {path.name for path in compressed.iterdir()}
        assert np.array_equal(logits(name), logits(compressed))
    assert "notes.txt" not in hub.downloads and not files_in(hub.cache)
    with pytest.raises(taut.InputError, match="already compressed, so --recipe lossless cannot apply"):
        pull("maker/small", LOSSLESS)
    hub.repositories["maker/small"].files["weights.safetensors"] += b" "
    with pytest.raises(taut.ModelError, match=r"weights\.safetensors"):
        pull("small", {})
    assert np.array_equal(logits("small"), logits(compressed))


def test_a_gguf_file_keeps_its_values_and_leaves_no_copies(cli, hub, tmp_path, own_cache):
    (tmp_path / "files").mkdir()
    file = write(tmp_path / "files/tiny-Q4_0.gguf", *contents(tiny_file(tmp_path)[1]), lambda _: "Q4_0")
    hub.publish("maker/Tiny-GGUF", file.parent)
    with pytest.raises(taut.InputError, match=r"already quantized.*Leave out --recipe t3"):
        pull("maker/Tiny-GGUF:Q4_0", {"recipe": "t3"})
    assert not hub.downloads
    assert pull("maker/Tiny-GGUF:Q4_0", {}).model.name == "tiny:q4_0"
    assert not files_in(own_cache) and not files_in(hub.cache)
    assert find_stored("tiny").kl is None and "whose own loss is not measured" in cli("info", "tiny").out
    assert np.array_equal(logits("tiny"), logits(file))
    before = files_in(own_cache)
    assert pull(str(file), {}).model.name == "tiny-q4_0"
    assert files_in(own_cache) == before


def test_a_model_that_the_engine_does_not_run_is_stored_for_pytorch(cli, hub, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=tiny.VOCABULARY, **sizes))
    hub.publish("maker/encoder", tiny.save(encoder, tmp_path / "encoder"))
    assert "taut.nn.load('encoder')" in cli("pull", "maker/encoder", "--threads", 1).err
    assert find_stored("encoder").recipe == "q8" and isinstance(taut.nn.load("encoder"), transformers.BertModel)


def test_an_adapter_is_planned_by_its_base(hub, original, tmp_path):
    adapters.tune(original, tmp_path / "tuned")
    tiny.edit_json(tmp_path / "tuned/adapter_config.json", base_model_name_or_path=NAME)
    hub.publish("maker/tuned", tmp_path / "tuned")
    assert plan_of("maker/tuned").download_bytes == (original / WEIGHTS).stat().st_size
    pull("maker/tuned", LOSSLESS, drop_original=True)
    assert not list(hub.cache.rglob(WEIGHTS))
    assert np.array_equal(logits("tuned"), logits("maker/tuned"))


def test_an_uncompressed_hub_model_says_so_once_and_starts_without_bars(capsys):
    run = ["run", NAME, "Hi", "--max-tokens", 1, "--threads", 1]
    assert "Fetching" in command(*run)[2]
    logits(NAME)
    assert not capsys.readouterr().err
    status, _, notes = command(*run)
    assert status == 0 and "Fetching" not in notes and notes.count(f"runs uncompressed. `taut pull {NAME}`") == 1
    pull(NAME, LOSSLESS)
    assert "give tiny-chat:lossless instead" in command(*run)[2]
    assert "uncompressed" not in command("run", "tiny-chat", *run[2:])[2]
    assert stored_names() == [find_stored("tiny-chat").name]
