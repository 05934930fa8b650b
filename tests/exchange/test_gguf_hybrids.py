"""GGUF files of the families with recurrent layers: quantized ones, those of other converters, and refused exports."""

import gguf
import gguf_models
import numpy as np
import pytest
import tiny
from gguf_files import contents, edited, exported, write

import taut
from taut.errors import ModelError, OutputError
from taut.lm.exchange.export import export_model
from taut.lm.models.gguf.splittings import SPLITTINGS
from taut.lm.models.source import open_source

pytestmark = [
    pytest.mark.usefixtures("own_cache"),
    pytest.mark.filterwarnings("ignore:.*(vision|visual|images).*:taut.TautWarning"),
]


def logits(model):
    return taut.load(model, threads=1).logits(tiny.TOKENS[:60])


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    files = {}

    def find(name):
        if name not in files:
            folder = tmp_path_factory.mktemp("hybrid")
            files[name] = exported(gguf_models.save(name, folder / "original"), folder / "model.gguf")
        return files[name]

    return find


def mixed_types(name):
    return "F32" if "conv1d" in name or "norm" in name else "Q8_0" if "gate" in name or "alpha" in name else "Q4_0"


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "granite4"])
def test_quantized_matrices_keep_every_value(tmp_path, file_of, name):
    """The parts of one matrix get different types, and the small projections that steer a scan are quantized too."""
    file = write(tmp_path / "mixed.gguf", *contents(file_of(name)), mixed_types)
    packed, floats = open_source(file), open_source(write(tmp_path / "decoded.gguf", *contents(file)))
    assert packed.weights.packed.keys() == packed.plan.linears().keys()
    for linear in packed.plan.linears().values():
        assert np.array_equal(packed.weights.matrix(linear).decode(), floats.weights.dense(linear))
    for own, shape in packed.plan.plain_tensors():
        assert np.array_equal(*(source.weights.tensor(own, *shape) for source in (packed, floats)))
    assert tiny.typical_error(logits(file), logits(tmp_path / "decoded.gguf")) < 0.08  # The kernels round their inputs.


def test_qwens_heads_have_llama_cpps_order(file_of):
    """A round trip would pass with any order. The model has two groups of three heads."""
    file = file_of("qwen3_5")
    weights, tensors, heads = open_source(file.with_name("original")).weights, contents(file)[1], [0, 3, 1, 4, 2, 5]
    assert np.array_equal(tensors["blk.0.ssm_a"], -np.exp(weights.vector("model.layers.0.linear_attn.A_log", 6))[heads])
    output = weights.tensor("model.layers.0.linear_attn.out_proj.weight", 128, 192).reshape(128, 6, 32)
    assert np.array_equal(tensors["blk.0.ssm_out.weight"].reshape(128, 6, 32), output[:, heads])


def test_joined_projections_and_a_draft_layer_change_nothing(tmp_path, file_of):
    keys, tensors = contents(file_of("qwen3_5"))
    separate = write(tmp_path / "separate.gguf", keys, tensors, lambda name: mixed_types(name).replace("Q4", "Q8"))
    for layer in ("blk.0", "blk.2"):
        joined = {"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}
        for name, parts in joined.items():
            tensors[f"{layer}.{name}.weight"] = np.concatenate([tensors.pop(f"{layer}.{p}.weight") for p in parts])
    tensors |= {name.replace("blk.1.", "blk.3."): values for name, values in tensors.items()}
    keys |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    keys["qwen35.attention.recurrent_layers"] += [False]
    file = write(tmp_path / "joined.gguf", keys, tensors, lambda name: mixed_types(name).replace("Q4", "Q8"))
    with pytest.warns(taut.TautWarning, match=r"11 tensors for images, audio or draft tokens, such as blk\.3"):
        assert np.array_equal(logits(file), logits(separate))


@pytest.mark.parametrize(
    ("name", "keys", "renamed"),
    [
        ("qwen3_5", {"attention.recurrent_layers": None}, {}),
        (
            "qwen3_5_moe",
            {"attention.recurrent_layers": None, "full_attention_interval": None, "feed_forward_length": 0}
            | {"attention.head_count_kv": [0, 2, 0], "ssm.v_head_reordered": True, "rope.mrope_interleaved": True},
            {"ssm_dt.bias": "ssm_dt"},
        ),
        ("lfm2", {"feed_forward_length": 96}, {"token_embd_norm": "output_norm"}),
        (
            "nemotron_h, latent",
            {"moe_latent_size": None, "attention.layer_norm_rms_epsilon": None},
            {"latent_down": "latent_in", "latent_up": "latent_out"},
        ),
    ],
)
def test_older_files_and_ollamas_are_read(tmp_path, file_of, name, keys, renamed):
    own, tensors = contents(file_of(name))
    for usual, other in renamed.items():
        tensors = {tensor.replace(usual, other): values for tensor, values in tensors.items()}
    own |= {f"{own['general.architecture']}.{key}": value for key, value in keys.items()}
    assert np.array_equal(logits(write(tmp_path / "other.gguf", own, tensors)), logits(file_of(name)))


def test_the_first_files_of_qwen3_next_are_read(tmp_path, file_of):
    file, tensors = file_of("qwen3_next"), {}
    weights = open_source(file.with_name("original")).weights
    for layer in (0, 2):
        tensors |= dict.fromkeys([f"blk.{layer}.attn_qkv.weight", f"blk.{layer}.attn_gate.weight"])
        own = f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"
        tensors[f"blk.{layer}.ssm_in.weight"] = np.array(weights.tensor(own, 512, 128))
    assert np.array_equal(logits(edited(file, tmp_path / "first.gguf", tensors=tensors)), logits(file))


@pytest.mark.parametrize(
    ("keys", "tensors", "problem"),
    [
        ({"ssm.v_head_reordered": False}, {}, "sets ssm.v_head_reordered to False"),
        ({"ssm.inner_size": 100}, {}, "sets ssm.inner_size to 100; expected a multiple of the 6 heads"),
        ({"ssm.group_count": 4}, {}, "a divisor of the 6 heads"),
        ({"nextn_predict_layers": 3}, {}, "sets nextn_predict_layers to 3"),
        ({}, {"blk.0.ssm_a": np.ones(6, np.float32)}, "blk.0.ssm_a has values that it cannot have"),
        ({}, {"blk.1.ssm_beta_alpha.weight": np.ones((6, 128), np.float32)}, r"ssm_beta_alpha.weight has the shape"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(tmp_path, file_of, keys, tensors, problem):
    keys = {f"qwen35.{key}": value for key, value in keys.items()}
    with pytest.raises(ModelError, match=problem):
        open_source(edited(file_of("qwen3_5"), tmp_path / "bad.gguf", keys, tensors))


@pytest.mark.parametrize(
    ("name", "changes", "feature"),
    [
        ("qwen3_next", {"mlp_only_layers": [1]}, "layers without experts"),
        ("qwen3_next", {"linear_key_head_dim": 16}, "DeltaNet keys and values of different sizes"),
        ("granite4, dense", {"layer_types": ["linear_attention"] * 3}, "no attention layer"),
        ("lfm2_moe", {"routed_scaling_factor": 1.5}, "routed_scaling_factor set to 1.5"),
        ("mamba2", {"time_step_limit": (0.0, 0.5)}, "limits on its time steps"),
        ("mamba2", {"use_bias": True}, "a bias in backbone.layers.0.mixer.in_proj"),
        ("nemotron_h, experts", {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"]}, "both"),
        ("falcon_h1", {"mamba_norm_before_gate": True}, "a norm before the gate"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, name, changes, feature):
    with pytest.raises(OutputError, match=f"it has {feature}"):
        exported(gguf_models.save(name, tmp_path / "original", **changes), tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "changes"), [("mamba2", {"use_conv_bias": False}), ("lfm2_moe", {"use_expert_bias": False})]
)
def test_a_bias_that_llama_cpp_needs_is_written_as_zeros(tmp_path, name, changes):
    source = gguf_models.save(name, tmp_path / "original", **changes)
    file = exported(source, tmp_path / "model.gguf")
    tensors = contents(file)[1]
    assert not tensors["blk.1.ssm_conv1d.bias" if name == "mamba2" else "blk.1.exp_probs_b.bias"].any()
    assert tiny.relative_error(logits(file), logits(source)) < 1e-4


def compressed_and_exported(tmp_path, source, recipe):
    (tmp_path / "prose.txt").write_text(tiny.PROSE)
    taut.compress(source, tmp_path / "out", recipe=recipe, calibration=tmp_path / "prose.txt", threads=1)
    export_model(tmp_path / "out", tmp_path / "model.gguf", lambda _: None, "gguf")
    return open_source(tmp_path / "out"), open_source(tmp_path / "model.gguf")


@pytest.mark.filterwarnings("ignore:The rows of some matrices:taut.TautWarning")
def test_k_quants_are_fitted_in_the_order_of_llama_cpps_heads(tmp_path):
    """Heads of 64 columns change places, which would split blocks of 256."""
    heads = {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    source = gguf_models.save("qwen3_5", tmp_path / "original", **heads)
    folder, file = compressed_and_exported(tmp_path, source, "gguf-q4_k")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert kinds["blk.0.ssm_out.weight"].endswith("_K")
    for name, matrix in folder.weights.packed.items():
        assert np.array_equal(matrix.decode(), file.weights.packed[name].decode())
    output = folder.plan.linears()["model.layers.0.linear_attn.out_proj"]
    assert tiny.relative_error(folder.weights.dense(output), open_source(source).weights.dense(output)) < 0.15
    assert tiny.typical_error(logits(tmp_path / "model.gguf"), logits(tmp_path / "out")) < 0.08


@pytest.mark.filterwarnings("ignore:The rows of some matrices:taut.TautWarning")
def test_falcons_multipliers_go_into_the_scales_of_its_blocks(tmp_path):
    source = gguf_models.save("falcon_h1", tmp_path / "original", intermediate_size=256)
    folder, file = compressed_and_exported(tmp_path, source, "gguf-q4_k")
    for part, factor in {"feed_forward.down_proj": 0.5, "self_attn.k_proj": 0.4 * 0.9, "mamba.out_proj": 0.6}.items():
        own, written = (each.weights.packed[f"model.layers.0.{part}"].decode() for each in (folder, file))
        assert tiny.relative_error(written, factor * own) < 2**-11
    assert tiny.typical_error(logits(tmp_path / "model.gguf"), logits(tmp_path / "out")) < 0.08


def test_a_multiplier_that_the_scales_cannot_hold_is_refused(tmp_path):
    source = gguf_models.save("falcon_h1", tmp_path / "original", key_multiplier=1e-5)
    with pytest.raises(OutputError, match=r"multipliers in the weights of \S+k_proj, and the scales of Q8_0 cannot"):
        compressed_and_exported(tmp_path, source, "gguf-q8_0")
    assert not (tmp_path / "model.gguf").exists()


def test_falcon_gets_llama_cpps_pre_tokenizer_whichever_it_has(tmp_path):
    source = gguf_models.save("falcon_h1", tmp_path / "original")
    steps = [{"type": "Punctuation", "behavior": "Isolated"}, *SPLITTINGS["gpt-2"].pre_tokenizer()["pretokenizers"]]
    tiny.edit_json(source / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    with pytest.warns(taut.TautWarning, match="splits text by its rule falcon-h1"):
        file = exported(source, tmp_path / "model.gguf")
    assert contents(file)[0]["tokenizer.ggml.pre"] == "falcon-h1"
