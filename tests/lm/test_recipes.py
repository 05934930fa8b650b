"""Whole models through every recipe, and recipes from files."""

import contextlib
import json

import numpy as np
import pytest
import tiny
import torch
from commands import command, output
from tiny import PROSE, TOKENS, reference_logits, relative_error

import taut
from taut.fit.conversion import Absmax, NormalFloat
from taut.fit.exact import Lossless
from taut.fit.pruning import Hybrid
from taut.fit.rotated import Rotated
from taut.fit.trellis import Trellis
from taut.formats.masked import MaskedCodes, MaskedFloats
from taut.graph.steps import Project
from taut.graph.torch_executor import run_steps
from taut.kernels.cpu import choose_cpu
from taut.lm.compression import sensitivity
from taut.lm.compression.rewrites import apply_rewrite
from taut.lm.exchange.export import export_model
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import open_source
from taut.recipes.assignment import Inventory
from taut.recipes.catalogue import RECIPES
from taut.recipes.file import find_recipe
from taut.recipes.rewrites import Slice, SortChannels


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(PROSE * 2)
    return path


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """BF16, with a bias on every matrix of the blocks."""
    return tiny.save(
        tiny.build(attention_bias=True, mlp_bias=True).to(torch.bfloat16), tmp_path_factory.mktemp("biased")
    )


@pytest.fixture(scope="module")
def whole_blocks(tmp_path_factory):
    """Other tools' formats need rows of whole blocks, and would leave the matrices of `biased` as they are."""
    model = tiny.build(hidden_size=256, intermediate_size=256, num_hidden_layers=1, attention_bias=True, mlp_bias=True)
    for parameter in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        parameter *= (72 / 256) ** 0.5  # Activations then have the size that they have in `biased`.
    return tiny.save(model.to(torch.bfloat16), tmp_path_factory.mktemp("whole blocks"))


def logits_of(source):
    engine = Engine(source.plan, source.weights, choose_cpu())
    return engine.forward(Feed(engine.new_sequence(), TOKENS[:60], 60))


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_model_runs_as_its_twin_and_its_export_do(biased, whole_blocks, text, tmp_path, name):
    model = whole_blocks if name.startswith("gguf") or name.endswith("a16") else biased
    report = taut.compress(model, tmp_path / "out", recipe=name, calibration=None if "lossless" in name else text)
    source = open_source(tmp_path / "out")
    assert report.recipe == name
    assert source.weights.packed.keys() == source.plan.linears().keys()
    assert (report.kl == 0) == name.startswith("lossless")
    found = logits_of(source)
    buffers = sensitivity.run_steps(source.plan.steps, source.weights, TOKENS[:60], {}, choose_cpu())
    for step in (step for step in source.plan.steps if isinstance(step, Project)):
        twin = run_steps([step], source.weights, TOKENS[:60], {x: buffers[x.buffer] for x in step.inputs})
        assert all(tiny.typical_error(buffers[y.buffer], twin[y.buffer].numpy()) < 1e-5 for y in step.outputs)
    if name == "slicegpt":
        with pytest.raises(taut.OutputError, match="skip connection"):
            export_model(tmp_path / "out", tmp_path / "hf", lambda _: None)
        return
    input_bits = min(getattr(leaf, "input_bits", 8) for m in source.weights.packed.values() for leaf in m.leaves())
    with pytest.warns(taut.TautWarning, match="rounds its inputs") if input_bits < 8 else contextlib.nullcontext():
        export_model(tmp_path / "out", tmp_path / "hf", lambda _: None)
    # An ordinary checkpoint does not round its inputs, which costs this much at each width.
    assert tiny.typical_error(found, reference_logits(tmp_path / "hf", TOKENS[:60])) < 12 / 2**input_bits


@pytest.mark.parametrize("name", ["wanda-2of4", "sparsegpt-2of4", "sparsegpt-2of4-q4"])
def test_pruned_weights_are_still_zero_in_the_reloaded_file(biased, text, tmp_path, name):
    taut.compress(biased, tmp_path / "out", recipe=name, calibration=text)
    pruned = [
        m for m in open_source(tmp_path / "out").weights.packed.values() if isinstance(m, MaskedCodes | MaskedFloats)
    ]
    assert len(pruned) == 14
    assert all((matrix.decode() != 0).reshape(-1, 4).sum(axis=1).max() == 2 for matrix in pruned)


@pytest.mark.parametrize(
    ("rewrite", "model_type", "settings"),
    [
        (Slice(0), "llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        (Slice(0), "qwen3", {"head_dim": 16}),
        (Slice(0), "phi3", {}),
        (Slice(0), "gpt2", {}),
        (Slice(0), "gpt_neox", {"attention_bias": False}),
        (Slice(0), "gpt_neox", {"use_parallel_residual": False}),
        (SortChannels(), "llama", {"mlp_bias": True}),
        (SortChannels(), "phi3", {}),
        (SortChannels(), "gpt2", {}),
    ],
)
def test_a_rewrite_that_drops_nothing_changes_no_logit(tmp_path, rewrite, model_type, settings):
    source = open_source(tiny.save(tiny.build(model_type, **settings), tmp_path))
    rewritten = apply_rewrite(rewrite, source, [TOKENS[:100], TOKENS[100:200]], choose_cpu(), lambda _: None)
    changed = next(linear for linear in source.plan.linears().values() if linear.role == "down")
    assert not np.array_equal(
        rewritten.weights.dense(rewritten.plan.linears()[changed.name]), source.weights.dense(changed)
    )
    assert relative_error(logits_of(rewritten), logits_of(source)) < 3e-3


def test_slicing_drops_only_what_the_stream_does_not_use(tmp_path):
    """Everything that writes to the stream stays in 40 of its 72 directions, so the norm's width is what could show."""
    model, basis = tiny.build(), torch.linalg.qr(torch.randn(72, 40)).Q
    model.model.embed_tokens.weight.copy_(model.model.embed_tokens.weight @ basis @ basis.T)
    for layer in model.model.layers:
        for writer in (layer.self_attn.o_proj, layer.mlp.down_proj):
            writer.weight.copy_(basis @ basis.T @ writer.weight)
    source = open_source(tiny.save(model, tmp_path))
    sliced = apply_rewrite(Slice(0.4), source, [TOKENS[:150], TOKENS[150:300]], choose_cpu(), lambda _: None)
    assert sliced.plan.steps[0].table.inputs == 40
    assert relative_error(logits_of(sliced), logits_of(source)) < 0.03


def test_the_most_important_channels_go_last(original):
    source = open_source(original)
    name = "model.layers.0.mlp.up_proj.weight"
    outlier = source.weights.checkpoint.tensors[name] = source.weights.checkpoint.tensors[name].copy()
    outlier[7] *= 20
    sorted_up = apply_rewrite(
        SortChannels(), source, [TOKENS[:100]], choose_cpu(), lambda _: None
    ).weights.checkpoint.tensors[name]
    assert np.array_equal(sorted_up[-1], outlier[7])


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox"])
def test_a_sliced_model_with_layer_norms_opens_again(tmp_path, text, model_type):
    folder = tiny.save(tiny.build(model_type), tmp_path / "model")
    (tmp_path / "whole.toml").write_text('recipe = "slicegpt"\nsparsity = 0')
    taut.compress(folder, tmp_path / "out", recipe=tmp_path / "whole.toml", calibration=text)
    assert (
        tiny.typical_error(taut.load(tmp_path / "out").logits(TOKENS[:60]), reference_logits(folder, TOKENS[:60]))
        < 0.05
    )


def test_a_model_that_cannot_be_sliced_is_refused_before_any_work(tmp_path):
    folder = tiny.save(tiny.build("gemma3_text"), tmp_path / "model")
    with pytest.raises(taut.ModelError, match="cannot be sliced"):
        taut.compress(folder, tmp_path / "out", recipe="slicegpt", progress=pytest.fail)


FILE = """recipe = "nf4"
group = 32

[[rules]]
layers = "*.mlp.*"
recipe = "sparsegpt-2of4-q4"
pattern = "6:8"

[[rules]]
layers = "model.layers.0.mlp.gate_proj.weight"
recipe = "lossless"

[[rules]]
layers = "*.1.self_attn.[kv]_proj"
group = 16
"""


def test_a_recipe_file_applies_its_rules_in_order(biased, text, tmp_path):
    (tmp_path / "mine.toml").write_text(FILE)
    printed = output(
        "compress", biased, "-o", tmp_path / "out", "--recipe", tmp_path / "mine.toml", "--calibration", text, "--json"
    )
    assert json.loads(printed)["recipe"] == "mine.toml"
    packed = open_source(tmp_path / "out").weights.packed
    assert packed["model.layers.0.mlp.gate_proj"].exact_dtype is not None
    assert np.bitwise_count(packed["model.layers.0.mlp.up_proj"].masks).sum() == 172 * 72 * 6 // 8
    assert [packed[f"model.layers.1.self_attn.{name}_proj"].grid.group for name in "qkvo"] == [32, 16, 16, 32]
    assert packed["lm_head"].label == "8-bit codes"


@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        (
            'recipe = "hybrid-sparse"\n[[rules]]\nlayers = "*.down_proj"\ndense_share = 0.5',
            "down_proj",
            Hybrid(True, 0.5),
        ),
        ('recipe = "w6a6"\n[[rules]]\nlayers = "*.down_proj"\ngroup = 64', "down_proj", Absmax(6, 8, 64)),
        ('[[rules]]\nlayers = "*_proj"\nrecipe = "w6a6"', "down_proj", Absmax(6, 8)),
        ('[[rules]]\nlayers = "lm_head"\ngroup = 64', "lm_head", Rotated(5, 64)),
        ('[[rules]]\nlayers = "lm_head"\nrecipe = "nf4"', "lm_head", NormalFloat()),
        ('recipe = "t4"\nbits = 3\n[[rules]]\nlayers = "*.down_proj"\nbits = 3.5', "down_proj", Trellis(3.5)),
        ("bipolar = true", "v_proj", Rotated(4, bipolar=True)),
        ('recipe = "lossless"\narchive = true', "lm_head", Lossless(archive=True)),
    ],
)
def test_a_setting_changes_only_itself(original, tmp_path, content, name, expected):
    (tmp_path / "a.toml").write_text(content)
    methods = find_recipe(tmp_path / "a.toml").assign(Inventory.of_plan(open_source(original).plan)).methods
    assert {method for key, method in methods.items() if key.endswith(name)} == {expected}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "a.toml").write_text(FILE)
    other = tmp_path / "à b.TOML"
    other.write_text("\n\n" + FILE.replace("recipe", "Recipe").replace("nf4", "NF4"), encoding, newline="\r\n")
    clean, found = find_recipe(tmp_path / "a.toml"), find_recipe(str(other))
    assert (found.method, found.rules) == (clean.method, clean.rules)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "empty"),
        ("recipe = q4", "not valid TOML"),
        ('recipe = "nf5"', "no recipe 'nf5'.*nf4"),
        ("bit = 4", "no setting 'bit'.*bits, group"),
        ('bits = "4"', "a whole number"),
        ("bits = true", "a whole number"),
        ("bits = 4\nBits = 5", "differ only in their case"),
        ("group = 100", "group is 100; expected one of 32, 64"),
        ('recipe = "low-rank"\nshare = nan', "share is nan"),
        ('recipe = "slicegpt"\nsparsity = 1', "sparsity is 1"),
        ('[rules]\nlayers = "*"', r"\[\[rules\]\]"),
        ("[[rules]]\nbits = 3", "in rule 1: layers is None"),
        (
            '[[rules]]\nlayers = "*"\nbits = 3\n[[rules]]\nlayers = "*"\nrecipe = "slicegpt"',
            "in rule 2: slicegpt changes the whole",
        ),
        ('[[rules]]\nlayers = "*"\nshare = 1', "does not suit model.embed_tokens: there is no setting 'share'"),
        ('[[rules]]\nlayers = "*_proj"\nbits = 9', "does not suit .*q_proj: bits is 9"),
        ('recipe = "spqr"\nthreshold = 1' + "0" * 400, "expected a number"),
        ('[[rules]]\nlayers = "*"', "expected a recipe or a setting"),
        ('[[rules]]\nlayers = "down_proj"\nbits = 3', "matches no matrix.*model.layers.0"),
        ('[[rules]]\nlayers = "*"\nrecipe = "low-rank"', "embed_tokens.*cannot be looked up"),
    ],
)
def test_a_bad_recipe_file_is_refused_before_any_work(original, tmp_path, content, complaint):
    (tmp_path / "bad.toml").write_text(content)
    with pytest.raises(taut.InputError, match=complaint):
        taut.compress(original, tmp_path / "out", recipe=tmp_path / "bad.toml", progress=pytest.fail)
    assert [path.name for path in tmp_path.iterdir()] == ["bad.toml"]


def test_the_listing_has_every_recipe_and_a_wrong_name_gets_a_hint(original, tmp_path):
    assert [line.split()[0] for line in output("recipes").splitlines() if line.startswith("  ")] == list(RECIPES)
    assert json.loads(output("recipes", "--json"))["slicegpt"]["settings"]["sparsity"] == 0.2
    status, _, errors = command("compress", original, "-o", tmp_path / "out", "--recipe", "losless")
    assert (status, errors.count("\n")) == (1, 1)
    assert "such as lossless" in errors
