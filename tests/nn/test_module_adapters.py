"""Adapters, wrapped names and pruned weights in the models that `taut compress` packs for PyTorch."""

import adapters
import pytest
import tiny
import torch
import transformers

import taut
import taut.nn

SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 1, "num_attention_heads": 4}


def packed(source, tmp_path):
    assert taut.compress(source, tmp_path / "out", recipe="lossless", threads=1).cosine > 0.9999
    assert not (tmp_path / "out/adapter_config.json").exists()
    return taut.nn.load(tmp_path / "out")


@pytest.mark.parametrize(
    ("place", "settings"),
    [
        ("base", {"use_dora": True}),
        ("adapter", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("adapter", {"trainable_token_indices": [5, 6]}),
    ],
)
def test_a_language_models_adapter_is_merged(tmp_path, place, settings):
    base = tiny.save(tiny.build("olmo2", tie_word_embeddings=True), tmp_path / "base")
    expected = adapters.logits(adapters.tune(base, tmp_path / place, **settings))
    assert tiny.relative_error(adapters.logits(packed(tmp_path / place, tmp_path)), expected) < 1e-4
    assert (tmp_path / "out/tokenizer.json").exists()


def test_a_convolution_and_a_classifier_are_merged(tmp_path):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=9, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "base")
    model = transformers.ViTForImageClassification.from_pretrained(tmp_path / "base")
    tuned = adapters.adapt(
        model, target_modules=r".*(embeddings\.projection|query|q_proj)", modules_to_save=["classifier"]
    )
    adapters.save(tuned, tmp_path / "adapter")
    images = torch.randn(2, 3, 16, 16)
    with torch.no_grad():
        assert tiny.relative_error(packed(tmp_path / "adapter", tmp_path)(images)[0], tuned(images)[0]) < 1e-4


def test_the_names_that_torch_compile_leaves(tmp_path):
    folder = tiny.save(model := tiny.build("olmo2"), tmp_path / "base")
    tiny.edit_tensors(folder, lambda tensors: tensors.update({f"_orig_mod.{n}": tensors.pop(n) for n in [*tensors]}))
    assert tiny.relative_error(adapters.logits(packed(folder, tmp_path)), adapters.logits(model)) < 1e-4


def test_a_model_that_attends_both_ways_is_packed_for_pytorch(original, copy, tmp_path):
    tiny.edit_json((folder := copy(original)) / "config.json", is_causal=False)
    found = adapters.logits(packed(folder, tmp_path))
    assert tiny.relative_error(found, tiny.reference_logits(folder, adapters.TOKENS)) < 1e-4


def test_a_pruned_module_keeps_its_zeros_or_is_told():
    def pruned():
        torch.manual_seed(0)
        layer = torch.nn.Linear(64, 32)
        layer.weight.data[:, ::2] = 0
        return torch.nn.Sequential(layer)

    taut.nn.compress(pruned(), recipe="nf4")
    with pytest.warns(taut.TautWarning, match="This Sequential is pruned, and q8 gives"):
        taut.nn.compress(pruned())
