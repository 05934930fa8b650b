"""The newer families without recurrent layers equal transformers, alone and inside their multimodal wrappers."""

import json

import numpy as np
import pytest
import safetensors.torch
import tiny
import tiny_families
import torch
from tiny import TOKENS
from tiny_families import FAMILIES, WRAPPERS, logits_of

import taut
from taut.graph.gradients.walk import walk_back
from taut.graph.steps import Embed
from taut.graph.torch_executor import run_steps
from taut.kernels.cpu import choose_cpu
from taut.lm.compression import activations
from taut.lm.compression.rewrites import apply_rewrite
from taut.lm.exchange.export import export_model
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import open_source
from taut.recipes.rewrites import Balance

TEXT = TOKENS[:150]


def row_errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_close(found, expected, *, has_experts):
    """Allow for the KV cache's rounding. It may tip a near tie between two experts, which changes that token."""
    assert np.quantile(row_errors(np.asarray(found), expected), 0.95 if has_experts else 1) < 3e-3


def assert_runs_like(model, folder):
    source, expected = open_source(folder), logits_of(model, TEXT)
    engine, plan = Engine(source.plan, source.weights, choose_cpu()), source.plan
    whole = engine.forward(Feed(engine.new_sequence(), TEXT, len(TEXT)))
    assert_close(whole, expected, has_experts=plan.mixtures)
    sequence = engine.new_sequence()
    assert np.array_equal(np.vstack([engine.forward(Feed(sequence, [token])) for token in TEXT]), whole)
    assert np.array_equal(engine.forward(Feed(engine.new_sequence(), TEXT)), whole[-1:])
    assert_close(run_steps(plan.steps, source.weights, TEXT)[plan.result.buffer], expected, has_experts=plan.mixtures)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_equals_transformers_at_once_and_token_by_token(name, tmp_path):
    model = tiny_families.build(name)
    assert_runs_like(model, tiny.save(model, tmp_path))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_runs_its_text_model_and_comes_back_whole_from_lossless(name, tmp_path):
    model = tiny_families.build_wrapper(name)
    assert_runs_like(model, tiny.save(model, tmp_path / "model"))
    assert_comes_back_from_lossless(tmp_path / "model", tmp_path)


def assert_comes_back_from_lossless(folder, tmp_path):
    taut.compress(folder, tmp_path / "out", recipe="lossless")
    assert np.array_equal(taut.load(tmp_path / "out").logits(TEXT), taut.load(folder).logits(TEXT))
    export_model(tmp_path / "out", tmp_path / "back", lambda _: None)
    before, after = (safetensors.torch.load_file(each / "model.safetensors") for each in (folder, tmp_path / "back"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_compresses_to_a_budget_and_exports(name, tmp_path):
    model = tiny_families.build(name)
    folder = tiny.save(model, tmp_path / "model")
    (tmp_path / "text").write_text(tiny.PROSE)
    report = taut.compress(folder, tmp_path / "out", size="10MB", calibration=tmp_path / "text")
    assert report.kl < 0.02
    found = taut.load(tmp_path / "out").logits(TEXT)
    export_model(tmp_path / "out", tmp_path / "hf", lambda _: None)
    for expected in (model, type(model).from_pretrained(tmp_path / "hf", dtype=torch.float32)):
        assert np.median(row_errors(found, logits_of(expected, TEXT))) < 0.1


@pytest.mark.parametrize("name", FAMILIES)
def test_the_backward_pass_equals_autograd(name, tmp_path):
    model, tokens = tiny_families.build(name), TOKENS[:30]
    source, outputs = open_source(tiny.save(model, tmp_path)), []
    pull = np.random.default_rng(0).normal(size=(len(tokens), tiny.VOCABULARY)).astype(np.float32)
    model.set_attn_implementation("eager")
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: outputs.append(output.requires_grad_()))
    model(torch.tensor([tokens])).logits[0].backward(torch.tensor(pull))
    buffers = activations.run_steps(source.plan.steps, source.weights, tokens, {}, choose_cpu())
    visits = walk_back(source.plan, source.weights, buffers, pull, choose_cpu())
    *_, found = (visit.gradients[0] for visit in visits if isinstance(visit.step, Embed))
    assert tiny.relative_error(found, outputs[0].grad[0]) < 0.01


@pytest.mark.parametrize("name", ["gemma4", "gemma4, experts", "olmo3", "gpt_oss", "deepseek_v3", "mistral3"])
def test_balancing_changes_no_tensor_that_another_step_reads(name, tmp_path):
    def logits(source):
        return run_steps(source.plan.steps, source.weights, TEXT[:30])[source.plan.result.buffer].numpy()

    model = tiny_families.build(name) if name in FAMILIES else tiny_families.build_wrapper(name)
    for own, parameter in model.named_parameters():
        if own.endswith(("layernorm.weight", "up_proj.weight", "v_proj.weight")):
            parameter[::5] *= 8  # Balancing then has outlier channels to scale.
    source = open_source(tiny.save(model, tmp_path))
    changed = apply_rewrite(Balance(0.5), source, [TEXT], choose_cpu(1), lambda _: None)
    linears = source.plan.linears().values()
    assert any(not np.array_equal(source.weights.dense(each), changed.weights.dense(each)) for each in linears)
    assert row_errors(logits(changed), logits(source)).max() < 1e-4


def test_gemma4_as_published_has_keys_for_its_global_layers_and_tensors_that_shared_layers_ignore(tmp_path):
    for name, keys in [("gemma4", {}), ("gemma4, experts", {"num_global_key_value_heads": 1})]:
        model = tiny_families.build(name)
        folder = tiny.save(model, tmp_path / name)
        tiny.edit_json(folder / "config.json", "per_layer_config", global_head_dim=48, **keys)
        if name == "gemma4":
            tiny.edit_tensors(
                folder, lambda own: own.update({"model.layers.3.self_attn.k_norm.weight": torch.ones(48)})
            )
        assert_runs_like(model, folder)


def test_olmo3_as_published_scales_only_the_rope_of_its_global_layers(tmp_path):
    model = tiny_families.build("olmo3")
    scaling = FAMILIES["olmo3"][1]["rope_scaling"]
    tiny.edit_json(tiny.save(model, tmp_path) / "config.json", "rope_parameters", rope_theta=5e5, rope_scaling=scaling)
    assert_runs_like(model, tmp_path)


def test_only_the_declared_layers_are_taken_for_a_multi_token_head(tmp_path):
    folder = tiny.save(tiny_families.build("glm4_moe"), tmp_path)
    extra = {f"model.layers.{layer}.eh_proj.weight": torch.ones(2, 2) for layer in (2, 3)}
    tiny.edit_tensors(folder, lambda tensors: tensors.update(extra))
    with (
        pytest.warns(taut.TautWarning, match=r"multi-token head .* has model.layers.2.eh_proj.weight with shape"),
        pytest.warns(taut.TautWarning, match=r"not used: model.layers.3.eh_proj.weight\."),
    ):
        taut.load(folder)


def test_qwen3_vl_as_published_has_transposed_experts(tmp_path):
    model = tiny_families.build_wrapper("qwen3_vl_moe")
    folder = tiny.save(model, tmp_path / "model")
    tiny.edit_tensors(folder, lambda own: own.update({n: t.mT.contiguous() for n, t in own.items() if "experts" in n}))
    assert_runs_like(model, folder)
    assert_comes_back_from_lossless(folder, tmp_path)


def test_a_wrapper_takes_its_end_tokens_from_both_configs(tmp_path):
    folder = tiny.save(tiny_families.build_wrapper("gemma3"), tmp_path)
    (folder / "generation_config.json").unlink()
    tiny.edit_json(folder / "config.json", eos_token_id=[2])
    assert json.loads((folder / "config.json").read_text())["text_config"]["eos_token_id"] == 1
    assert open_source(folder).end_tokens == {1, 2}
