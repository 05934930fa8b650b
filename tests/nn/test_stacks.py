"""Experts that transformers stacks are packed one by one, and are saved and loaded that way."""

import copy
import io
import json

import pytest
import tiny
import torch
import transformers

import taut
import taut.nn
from taut.lm.exchange.export import export_model
from taut.nn.layers import Packed
from taut.nn.stacks import is_unstacked, stacked_experts, unstack

CHOSEN = {"num_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "olmoe": CHOSEN,
    "jamba": CHOSEN | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 18},  # Biases, transposed, interleaved.
    "nemotron_h": {"layers_block_type": ["attention", "moe"], "n_routed_experts": 4, "moe_intermediate_size": 44},
}
IDS = torch.tensor([tiny.TOKENS[:40]])
CALIBRATION = [torch.tensor([tiny.TOKENS[at : at + 80]]) for at in range(40, 360, 80)]


def logits(model):
    with torch.no_grad():
        return model(IDS).logits[0]


@pytest.mark.parametrize("kind", MODELS)
def test_experts_are_packed_saved_and_loaded(tmp_path, kind):
    original = tiny.build(kind, **MODELS[kind])
    model = copy.deepcopy(original)
    for experts in stacked_experts(model).values():
        unstack(experts)
    assert tiny.relative_error(logits(model), logits(original)) < 1e-5

    model = taut.nn.compress(copy.deepcopy(original), recipe="lossless")
    assert tiny.relative_error(logits(model), logits(original)) < 1e-4
    model = taut.nn.compress(copy.deepcopy(original), recipe="q4")
    for name in stacked_experts(original):
        assert all(isinstance(layer, Packed) for layer in model.get_submodule(name).down_proj)
        assert all(weight.ndim < 3 for weight in model.get_submodule(name).parameters())
    assert not any(isinstance(layer, Packed) for name, layer in model.named_modules() if name.endswith("router"))

    taut.nn.save(model, tmp_path / "packed")
    assert json.loads((tmp_path / "packed" / "taut.json").read_text())["version"] == 5
    # Jamba takes another path through its layers once from_pretrained has set this.
    model.config._is_quantized = original.config._is_quantized = True
    torch.save(model, pickled := io.BytesIO())
    for again in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed"),
        taut.nn.load(tmp_path / "packed", original),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
        copy.deepcopy(model),
    ):
        assert torch.equal(logits(again), logits(model))

    export_model(tmp_path / "packed", tmp_path / "plain", lambda share: None)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    for name, experts in stacked_experts(exported).items():
        found = experts.down_proj[3].T if experts.is_transposed else experts.down_proj[3]
        torch.testing.assert_close(found, model.get_submodule(name).down_proj[3].weight + 0)
    assert len(stacked_experts(exported)) == len([*filter(is_unstacked, model.modules())]) > 0


def test_each_expert_is_fitted_to_the_rows_that_it_gets():
    def build():
        """Build one layer of experts, whose inputs have a few strong directions that calibration can protect."""
        return tiny.build("olmoe", **CHOSEN).model.layers[0].mlp

    random = torch.Generator().manual_seed(0)
    mix = torch.randn(8, 72, generator=random)
    seen, unseen = (torch.randn(2, 1, 600, 8, generator=random) @ mix).unbind()
    errors = [
        (taut.nn.compress(build(), recipe="q3", calibration=data)(unseen) - build()(unseen)).norm()
        for data in (seen, None)
    ]
    assert errors[0] < 0.6 * errors[1]


def test_a_budget_counts_the_experts_and_a_failure_leaves_them_stacked(tmp_path):
    model = tiny.build("olmoe", **CHOSEN)
    before = logits(model)
    with pytest.raises(taut.InputError):
        taut.nn.compress(model, size=1000, calibration=CALIBRATION)
    assert len(stacked_experts(model)) == 2 and torch.equal(logits(model), before)
    size = model.num_parameters()  # That is 8 bits a weight, and the experts alone took over three times as much.
    taut.nn.save(taut.nn.compress(model, size=size, calibration=CALIBRATION), tmp_path / "packed")
    assert sum(path.stat().st_size for path in (tmp_path / "packed").iterdir()) <= size


def test_experts_outside_the_interface_are_named():
    with pytest.warns(taut.TautWarning, match=r"experts in model\.layers\.0.*stay unpacked"):
        taut.nn.compress(tiny.build("jetmoe", kv_channels=18, num_local_experts=3))
