"""Each architecture with recurrent layers equals transformers, under the names and keys of its releases."""

import json
import math
from functools import partial

import adapters
import numpy as np
import pytest
import tiny
import tiny_hybrids
import torch
from commands import output
from serving import served
from tiny import TOKENS, reference_logits, relative_error

import taut
from taut.graph.gradients.walk import walk_back
from taut.graph.torch_executor import run_steps
from taut.kernels.cpu import choose_cpu
from taut.lm.compression import sensitivity
from taut.lm.compression.rewrites import apply_rewrite
from taut.lm.exchange.export import export_model
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import open_source
from taut.recipes.catalogue import RECIPES
from taut.recipes.rewrites import Balance, Slice, SortChannels

CACHE_ROUNDING = 3e-3
DENSE_GRANITE = {"num_local_experts": 0, "num_experts_per_tok": 0}
VARIANTS = {
    "qwen3_5_text, tied": {"tie_word_embeddings": True, "attention_bias": True, "hidden_act": "gelu"},
    "qwen3_next, plain shares": {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2},
    "olmo_hybrid, RoPE": {"rope_parameters": {"rope_theta": 500.0}, "linear_allow_neg_eigval": False},
    "granitemoehybrid, no experts": DENSE_GRANITE | {"mamba_n_groups": 1, "mamba_proj_bias": True},
    "granitemoehybrid, no Mamba": DENSE_GRANITE
    | {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"},
    "lfm2, biases": {"conv_bias": True, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": False},
    "lfm2_moe, plain router": {"use_expert_bias": False, "norm_topk_prob": False},
    "lfm3, plain": {"use_sandwich_norm": False, "use_attention_gate": False},
    "mamba2, clipped": {"time_step_limit": (0.2, 0.5), "n_groups": 1, "use_bias": True, "tie_word_embeddings": True},
    "nemotron_h, latent experts": {"moe_latent_size": 40, "mlp_bias": True, "n_group": 2, "topk_group": 1},
    "falcon_h1, no norm": {"mamba_rms_norm": False, "mamba_proj_bias": True, "mlp_bias": True},
    "falcon_h1, norm first": {"mamba_norm_before_gate": True, "projectors_bias": True, "attention_bias": True},
}


def saved(name, folder):
    model = tiny_hybrids.build(name.partition(",")[0], **VARIANTS.get(name, {}))
    return model, tiny_hybrids.save(model, folder)


@pytest.mark.parametrize("name", [*tiny_hybrids.SETTINGS, *VARIANTS])
def test_the_engine_and_its_twin_equal_transformers_however_the_tokens_arrive(name, tmp_path):
    model, folder = saved(name, tmp_path)
    source, tokens = open_source(folder), TOKENS[:70]
    plan, expected = source.plan, reference_logits(folder, tokens)
    engine = Engine(plan, source.weights, choose_cpu(1))
    found = engine.forward(Feed(engine.new_sequence(), tokens, len(tokens)))
    assert relative_error(found, expected) < CACHE_ROUNDING
    assert relative_error(run_steps(plan.steps, source.weights, tokens)[plan.result.buffer], expected) < CACHE_ROUNDING
    sequence = engine.new_sequence()
    assert np.array_equal(np.vstack([engine.forward(Feed(sequence, [token], 1)) for token in tokens]), found)
    router_biases = sum(buffer.numel() for own, buffer in model.named_buffers() if own.endswith("bias"))
    assert plan.weight_count() == model.num_parameters() + router_biases


@pytest.mark.parametrize("name", tiny_hybrids.SETTINGS)
def test_the_backward_pass_is_autograd(name, tmp_path):
    (model, folder), embedded = saved(name, tmp_path), []
    source, draw = open_source(folder), torch.randn(30, tiny.VOCABULARY)
    model.get_input_embeddings().register_forward_hook(lambda _, __, rows: embedded.append(rows.requires_grad_()))
    (model(torch.tensor([TOKENS[:30]]), use_cache=False).logits[0] * draw).sum().backward()
    buffers = sensitivity.run_steps(source.plan.steps, source.weights, TOKENS[:30], {}, choose_cpu(1))
    *_, (embed, (gradient,), _) = walk_back(source.plan, source.weights, buffers, draw.numpy(), choose_cpu(1))
    assert np.linalg.norm(gradient * embed.factor - embedded[0].grad[0].numpy()) < 0.01 * np.linalg.norm(gradient)


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "lfm3", "nemotron_h"])
def test_an_adapter_is_merged_compressed_and_exported(name, tmp_path):
    _, base = saved(name, tmp_path / "base")
    targets = ["in_proj", "in_proj_qkv", "in_proj_a", "g_proj", "q_proj"]
    expected = adapters.logits(adapters.tune(base, tmp_path / "adapter", target_modules=targets))
    assert relative_error(taut.load(base, threads=1).logits(adapters.TOKENS), expected) > 10 * CACHE_ROUNDING
    taut.compress(tmp_path / "adapter", tmp_path / "out", recipe="lossless", threads=1)
    assert relative_error(taut.load(tmp_path / "out", threads=1).logits(adapters.TOKENS), expected) < CACHE_ROUNDING
    export_model(tmp_path / "out", tmp_path / "hf", lambda _: None)
    assert relative_error(reference_logits(tmp_path / "hf", adapters.TOKENS), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_next", "output_gate_type", "sigmoid"),
        ("qwen3_next", "attn_output_gate", False),
        ("qwen3_next", "linear_num_key_heads", 4),
        ("qwen3_next", "linear_conv_kernel_dim", 18),
        ("qwen3_next", "layer_types", [["linear_attention"]] * 3),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "mamba_d_head", 11),
        ("mamba2", "rms_norm", False),
        ("mamba2", "time_step_limit", [0.5, 0.1]),
        ("mamba2", "time_step_limit", [0.0, math.nan]),
        ("nemotron_h", "hybrid_override_pattern", "M-*X"),
        ("nemotron_h", "sliding_window", 9),
        ("falcon_h1", "mamba_use_mlp", False),
        ("falcon_h1", "ssm_multipliers", [1.0]),
    ],
)
def test_what_is_not_applied_is_refused_by_name(name, key, value, tmp_path):
    _, folder = saved(name, tmp_path)
    tiny.edit_json(folder / "config.json", **{key: value})
    with pytest.raises(taut.ModelError, match=f"sets {key} to"):
        open_source(folder)


def test_convolutions_that_transformers_split_in_thirds_are_refused(tmp_path):
    with pytest.raises(taut.ModelError, match=r"\(56, 56, 56\) channels.*\(24, 24, 120\)"):
        open_source(tiny.save(tiny_hybrids.build("olmo_hybrid"), tmp_path))


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_a_compressed_tensors_export_leaves_the_plain_matrices_unpacked(name, tmp_path):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "head_dim": 32,
        "linear_value_head_dim": 64,
        "mamba_head_dim": 64,
    }
    sizes |= {"layers_block_type": ["linear_attention", "mlp", "full_attention"]} if name == "nemotron_h" else {}
    folder = tiny_hybrids.save(tiny_hybrids.build(name, **sizes), tmp_path / "model")
    (tmp_path / "text").write_text(tiny.PROSE)
    taut.compress(folder, tmp_path / "out", recipe="w8a16", calibration=tmp_path / "text", threads=1)
    for to in ("hf", "compressed-tensors"):
        export_model(tmp_path / "out", tmp_path / to, lambda _: None, to)
    expected = reference_logits(tmp_path / "hf", TOKENS[:30])
    assert relative_error(reference_logits(tmp_path / "compressed-tensors", TOKENS[:30]), expected) < 1e-4
    written, read = (open_source(tmp_path / name) for name in ("out", "compressed-tensors"))
    for linear in written.plan.linears().values():
        assert np.array_equal(read.weights.matrix(linear).decode(), written.weights.matrix(linear).decode())


@pytest.mark.slow
def test_reports_number_the_layers_as_the_checkpoint_does(tmp_path):
    _, folder = saved("nemotron_h", tmp_path / "model")
    (text := tmp_path / "text").write_text(tiny.PROSE)
    assert json.loads(output("info", folder, "--json"))["layers"] == 4
    assert json.loads(output("analyze", folder, "--text", text, "--chunks", 1, "--json"))["layer_numbers"] == [2]
    compared = output(
        "compare", folder, "--recipes", "q8", "--calibration", text, "-o", tmp_path / "page.html", "--json"
    )
    _, *layers, _ = json.loads(compared)["points"][1]["layer_errors"]
    assert [{name.split(".")[2] for name in layer} for layer in layers] == [{"0"}, {"1"}, {"2"}, {"3"}]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::taut.TautWarning")  # The tiny rows are not whole blocks of some formats.
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_works_or_refuses_by_name(recipe, tmp_path):
    (text := tmp_path / "text").write_text(tiny.PROSE)
    for name in ("qwen3_next", "falcon_h1"):
        _, folder = saved(name, tmp_path / name)
        compress = partial(taut.compress, folder, folder / "out", recipe=recipe, calibration=text, threads=1)
        if recipe in ("slicegpt", "hybrid-sparse"):
            with pytest.raises(taut.ModelError, match=r"mixture of experts|does not know this model's step \w+"):
                compress()
            continue
        assert (compress().kl == 0) == recipe.startswith("lossless")
        source = open_source(folder / "out")
        assert source.weights.packed.keys() == source.plan.linears().keys()


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "mamba2"])
def test_a_budget_is_met(name, tmp_path):
    _, folder = saved(name, tmp_path / "model")
    (text := tmp_path / "text").write_text(tiny.PROSE * 2)
    assert 0 < taut.compress(folder, tmp_path / "out", max_kl=0.05, calibration=text, threads=1).kl <= 0.05


@pytest.mark.parametrize(
    ("rewrite", "name"),
    [
        *((Balance(0.5), name) for name in ("qwen3_5_text", "lfm2, biases", "falcon_h1, no norm", "mamba2, clipped")),
        *((rewrite, "granitemoehybrid, no Mamba") for rewrite in (Slice(0), SortChannels())),
    ],
)
def test_a_rewrite_changes_the_weights_and_not_the_logits(rewrite, name, tmp_path):
    def logits(source):
        return run_steps(source.plan.steps, source.weights, TOKENS[:30])[source.plan.result.buffer]

    model, _ = saved(name, tmp_path)
    for parameter in (parameter for own, parameter in model.named_parameters() if "norm" in own):
        parameter[::5] *= 8  # Balancing then has outlier channels to scale.
    source = open_source(tiny_hybrids.save(model, tmp_path))
    changed = apply_rewrite(rewrite, source, [TOKENS[:100]], choose_cpu(1), lambda _: None)
    down = [linear for linear in source.plan.linears().values() if linear.role in ("down", "output")]
    assert any(not np.array_equal(source.weights.dense(each), changed.weights.dense(each)) for each in down)
    assert relative_error(logits(changed), logits(source)) < CACHE_ROUNDING


@pytest.mark.slow
def test_a_model_without_attention_or_a_context_length_is_served(tmp_path):
    _, folder = saved("mamba2", tmp_path / "tiny")
    tiny.edit_json(folder / "config.json", "max_position_embeddings")
    with served(folder) as client:
        reply = client.complete(tiny.PROSE[:300], max_tokens=20).choices[0].text
    assert reply == taut.load(folder).generate(tiny.PROSE[:300], max_tokens=20)
