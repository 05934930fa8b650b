import json
import shlex
import warnings
from html.parser import HTMLParser

import pytest
from commands import output
from tiny import PROSE

import taut
from taut.lm.comparison import compare as comparing
from taut.lm.comparison.results import Comparison, Point


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def compare(model, page, recipes, **options):
    unset = {"calibration": None, "text": None, "chunks": None, "force": False, "threads": None}
    return comparing.compare_recipes(
        str(model), str(page), recipes, **(unset | {"progress": lambda *_: None} | options)
    )


def test_the_page_stands_alone_and_each_command_makes_its_point(original, tmp_path):
    recipe, calibration, text = tmp_path / "<b>$x$'.toml", tmp_path / "<script>.txt", tmp_path / "test.txt"
    recipe.write_text('bits = 8\n[[rules]]\nlayers = "*.1.mlp.up_proj"\nbits = 2')
    calibration.write_text(PROSE)
    text.write_text(PROSE[::-1])
    options = ["--recipes", f"q3,slicegpt,{recipe}", "--recipes", "120kB", "--calibration", calibration, "--text", text]
    found = json.loads(output("compare", original, "-o", tmp_path / "report.html", *options, "--chunks", 3, "--json"))
    assert sorted(path.name for path in tmp_path.iterdir())[2:] == ["report.html", "test.txt"]
    first, _, sliced, ruled, sized = found["points"]
    assert (first["recipe"], first["kl"], sliced["layer_errors"], found["scored_tokens"]) == ("original", 0, [], 237)
    assert sized["folder_bytes"] <= 120_000
    errors = {name: error for layer in ruled["layer_errors"][1:-1] for name, error in layer.items()}
    assert max(errors, key=errors.get) == "model.layers.1.mlp.up_proj"
    assert all(point["prefill_tokens_per_s"] > 0 < point["decode_tokens_per_s"] for point in found["points"])

    page = Page(tmp_path / "report.html")
    assert not {tag for tag, _ in page.tags} & {"script", "b", "link", "a"}
    assert [attributes["src"][:10] for _, attributes in page.tags if "src" in attributes] == ["data:image"] * 3
    assert sum(attributes.get("class") == "frontier" for _, attributes in page.tags) == len(found["frontier"])
    assert ruled["command"] in page.text
    output(*(tmp_path / "made" if word == "DIR" else word for word in shlex.split(ruled["command"])[1:]))
    scoring = ["--reference", original, "--text", text, "--chunks", 3, "--json"]
    assert json.loads(output("eval", tmp_path / "made", *scoring))["kl"] == ruled["kl"]


def test_models_are_kept_and_answer_as_they_do_when_run(original, tmp_path):
    prompt, kept = "<b>Hi</b>", tmp_path / "kept models"
    line = ["compare", original, "-o", tmp_path / "page.html", "--recipes", "q2,lossless", "--effort", "quick"]
    line += ["--keep", kept, "--no-timing", "--prompt", prompt, "--answer-tokens", 6]
    printed, page = output(*line), Page(tmp_path / "page.html")
    assert "decode" not in printed and "Decode" not in page.text and sum(tag == "img" for tag, _ in page.tags) == 1
    assert (
        shlex.join(["taut", "compress", str(original), "-o", "DIR", "--effort", "quick", "--recipe", "q2"]) in printed
    )
    assert prompt in page.text and str(kept / "q2") in page.text
    with pytest.raises(taut.OutputError, match="q2 already holds a model"):
        compare(original, tmp_path / "other.html", ["q2"], keep=str(kept))

    found = json.loads(output(*line, "--force", "--json"))
    for point in found["points"]:
        model = taut.load(point["folder"] or original)
        with warnings.catch_warnings(action="ignore"):  # The reply is cut short.
            reply = model.chat([{"role": "user", "content": prompt}], max_tokens=6, temperature=0)
        assert point["answers"] == [f"{reply}..."]
    assert found["points"][1]["answers"] != found["points"][0]["answers"]


def test_the_frontier_is_what_nothing_beats_on_both_counts():
    places = {
        "original": (100, 0),
        "lossless": (70, 0),
        "a": (30, 0.1),
        "worse": (31, 0.2),
        "twin": (30, 0.3),
        "b": (20, 1),
    }
    points = [Point(name, "", size, 0, kl, 0, 0, []) for name, (size, kl) in places.items()]
    assert [point.recipe for point in Comparison("", "", "", 0, 1, "", points).frontier()] == ["b", "a", "lossless"]


@pytest.mark.usefixtures("short_sampled_text")
def test_an_interrupted_comparison_keeps_its_finished_models(original, tmp_path, monkeypatch):
    def interrupt(stage, share):
        if stage == "Timing":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(original, tmp_path / "report.html", ["q4"], progress=interrupt)
    monkeypatch.setattr(comparing.Job, "write", pytest.fail)
    assert len(compare(original, tmp_path / "report.html", ["q4"]).points) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


@pytest.mark.parametrize(
    ("recipes", "options", "complaint"),
    [
        (["q4,q9"], {}, "no recipe 'q9'"),
        ([" , "], {}, "empty"),
        (["q4,1kB"], {}, "cannot be made as small"),
        (None, {"chunks": 2}, "--text"),
        (None, {"text": "text", "calibration": "text"}, "both to calibrate and to score"),
        (None, {"force": False, "page": "text"}, "already exists"),
    ],
)
def test_bad_wishes_are_refused_before_any_work(original, tmp_path, monkeypatch, recipes, options, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(PROSE)
    with pytest.raises(taut.TautError, match=complaint):
        compare(original, recipes=recipes, progress=pytest.fail, **({"page": "report.html"} | options))
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


def test_damaged_work_of_an_interrupted_comparison_is_done_again(original, tmp_path):
    def interrupt(stage, share):
        if stage == "Timing":
            raise KeyboardInterrupt

    def saved_work():
        with pytest.raises(KeyboardInterrupt):
            compare(original, tmp_path / "page", ["q4"], calibration=text, threads=1, progress=interrupt)
        patterns = ("expected-*.npy", "point-*.json", "model-*/weights.safetensors")
        return {path: path.read_bytes() for pattern in patterns for path in tmp_path.rglob(pattern)}

    text = str(tmp_path / "text")
    (tmp_path / "text").write_text(PROSE * 2)
    whole = saved_work()
    assert len(whole) == 6
    for path, data in whole.items():
        path.write_bytes(data.replace(b'"kl": 0', b'"kl": 1') if path.suffix == ".json" else data[:-4] + b"1234")
    again = saved_work()
    assert again.keys() == whole.keys()
    for path, data in whole.items():
        if path.suffix == ".json":  # A folder's size depends on the digits of the speeds that its manifest holds.
            sizes = {"folder_bytes": None, "bits_per_weight": None}
            assert json.loads(again[path]) | sizes == json.loads(data) | sizes
        else:
            assert again[path] == data


def test_scoring_on_the_calibration_text_under_another_name_is_noticed(original, tmp_path):
    (tmp_path / "texts").mkdir()
    for name in ("texts/a.txt", "copy.txt"):
        (tmp_path / name).write_text(PROSE)
    options = {"calibration": tmp_path / "texts", "progress": pytest.fail}
    with pytest.raises(taut.InputError, match="both to calibrate and to score"):
        compare(original, tmp_path / "page", ["q4"], text=tmp_path / "texts/a.txt", **options)
    with pytest.raises(taut.TautWarning, match="also in"):
        compare(original, tmp_path / "page", ["q4"], text=tmp_path / "copy.txt", **options)
