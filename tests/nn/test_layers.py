"""PackedLinear in any PyTorch module."""

import copy
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from packed import KINDS
from steps import exact_inputs
from torch import nn

import taut
import taut.nn
from taut.nn import PackedLinear
from taut.nn.kernel import Kernel, torch_team
from taut.nn.layers import pack


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 3 * super().forward(ids)


class Network(nn.Module):
    """A tied and scaled table, a shared layer, running statistics, and layers whose weights their parent reads."""

    def __init__(self):
        super().__init__()
        self.table, self.head, self.norm = Scaled(50, 40), nn.Linear(40, 50, bias=False), nn.BatchNorm1d(40)
        self.head.weight = self.table.weight
        self.encoder = nn.TransformerEncoderLayer(40, 4, 72, dropout=0, batch_first=True)
        self.first = self.again = nn.Linear(40, 40)
        self.unused = nn.Linear(3, 5)

    def forward(self, ids):
        x = self.encoder(self.again(self.first(self.table(ids)).tanh()))
        return self.head(self.norm(x.mT).mT)


def network(seed=0):
    torch.manual_seed(seed)
    return Network().eval()


IDS = torch.randint(50, (3, 11), generator=torch.Generator().manual_seed(0))


def error(found, expected):
    return float((found.detach() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_multiplies_and_passes_gradients_as_its_decoded_matrix_does(kind):
    random, layer = np.random.default_rng(0), nn.Linear(70, 90)
    pack(layer, Kernel(matrix := KINDS[kind](random, 90, 70)))
    x = torch.tensor(exact_inputs(random, 600, matrix)).reshape(2, 300, 70).requires_grad_()
    found, expected = layer(x), nn.functional.linear(x, torch.tensor(matrix.decode()), layer.bias)
    assert error(found, expected) < 1e-5
    given = torch.randn_like(found)
    for ours, theirs in zip(*(torch.autograd.grad(y, [x, layer.bias], given) for y in (found, expected)), strict=True):
        assert error(ours, theirs) < 1e-5
    with torch.no_grad():
        assert torch.equal(layer(x), found)
        assert torch.equal(layer(x[1, 7]), found[1, 7])


def test_a_module_is_packed_in_place_and_stays_close():
    module = network().train()
    expected, statistics = network()(IDS), module.norm.running_mean.clone()
    assert taut.nn.compress(module, calibration=[IDS, (IDS,), {"ids": IDS}]) is module
    assert module.training
    assert torch.equal(module.norm.running_mean, statistics)
    assert all(
        type(layer) is PackedLinear for layer in (module.first, module.head, module.unused, module.encoder.linear1)
    )
    assert module.table.kernel is module.head.kernel
    assert [name for name, weight in module.named_parameters() if weight.ndim > 1] == [
        "encoder.self_attn.in_proj_weight",
        "encoder.self_attn.out_proj.weight",
    ]
    with torch.no_grad():
        assert 0 < error(module.eval()(IDS), expected) < 0.03


def test_calibration_lowers_the_error_and_rules_name_layers(tmp_path):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(96, 128), nn.ReLU(), nn.Linear(128, 32))
    data = torch.randn(5, 500, 12) @ torch.randn(12, 96) + 0.1 * torch.randn(5, 500, 96)
    plain, calibrated = (
        taut.nn.compress(copy.deepcopy(layers), recipe="q3", calibration=given) for given in (None, iter(data[:4]))
    )
    assert error(calibrated(data[4]), layers(data[4])) < 0.6 * error(plain(data[4]), layers(data[4]))
    (tmp_path / "mine.toml").write_text('recipe = "q3"\n[[rules]]\nlayers = "2"\nrecipe = "lossless"\n')
    taut.nn.compress(layers, recipe=tmp_path / "mine.toml")
    assert [layers[at].kernel.matrix.label for at in (0, 2)] == ["3-bit codes", "float32"]


def test_types_shapes_and_strides_are_those_of_a_linear_layer():
    layer, x = taut.nn.compress(nn.Linear(33, 7)), torch.randn(33, 5).T
    assert torch.equal(layer(x), layer(x.contiguous()))
    assert layer(x[:0]).shape == (0, 7)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        converted = copy.deepcopy(layer).to(dtype)
        assert (converted(x.to(dtype)).dtype, converted.weight.dtype) == (dtype, dtype)
        assert error(converted(x.to(dtype)).float(), layer(x)) < 0.03
    for bad in (torch.ones(2, 32), torch.ones(2, 33, dtype=torch.int64), torch.tensor(1.0)):
        with pytest.raises(taut.InputError, match="33 in the last dimension"):
            layer(bad)
    with pytest.raises(IndexError, match="50 rows"):
        taut.nn.compress(network())(IDS - 1 - IDS.min())


def test_the_weight_can_be_read_but_never_changed_in_silence():
    original = nn.Linear(33, 7)
    layer = taut.nn.compress(copy.deepcopy(original))
    assert (layer.weight.shape, layer.in_features, "8-bit" in repr(layer)) == ((7, 33), 33, True)
    assert error(layer.weight.T @ torch.ones(7), original.weight.sum(0)) < 0.02
    changes = [
        lambda w: w.mul_(2),
        lambda w: w.data.zero_(),
        lambda w: w.__setitem__(0, 1),
        lambda w: setattr(w, "data", w + 1),
    ]
    for change in [*changes, lambda w: torch.add(original.weight.data, 1, out=w), lambda _: layer.reset_parameters()]:
        with pytest.raises(taut.TautError, match="cannot be changed"):
            change(layer.weight)


@pytest.mark.parametrize("backend", [pytest.param("inductor", marks=pytest.mark.slow), "aot_eager"])
def test_it_compiles_as_one_graph_with_gradients(backend):
    torch.manual_seed(0)
    layers = taut.nn.compress(
        nn.Sequential(nn.Embedding(4096, 24), nn.LayerNorm(24), nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 9))
    )
    compiled = torch.compile(layers, fullgraph=True, backend=backend, dynamic=backend != "inductor")
    for ids in [IDS, IDS[:2, :5]][: 1 + (backend != "inductor")]:
        found, expected = compiled(ids), layers(ids)
        assert error(found, expected) < 1e-3
        assert error(*(torch.autograd.grad(y.square().sum(), layers[1].weight)[0] for y in (found, expected))) < 1e-3


def test_the_ops_pass_torchs_own_checks_and_a_trace_holds_no_constant():
    layer, x = taut.nn.compress(nn.Linear(33, 7)), torch.randn(4, 33, requires_grad=True)
    torch.library.opcheck(torch.ops.taut.linear, (x, layer.bias, layer.kernel.handle, 7))
    with torch.no_grad():
        assert torch.equal(torch.fx.experimental.proxy_tensor.make_fx(layer)(x.detach())(2 * x), layer(2 * x))


def test_an_adapter_trains_on_top():
    torch.manual_seed(0)
    base, adapter, x = (
        taut.nn.compress(nn.Linear(32, 32, bias=False), recipe="q4"),
        nn.Linear(32, 32),
        torch.randn(64, 32),
    )
    target, optimizer, losses = base(x.flip(1)), torch.optim.Adam(adapter.parameters(), 0.03), []
    for _ in range(60):
        optimizer.zero_grad()
        (loss := (base(adapter(x)) - target).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.05 * losses[0]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_save_and_load_give_the_same_bits(tmp_path, device):
    module = taut.nn.compress(network(), recipe="q5")
    module.norm.running_mean += 1
    taut.nn.save(module, tmp_path / "net")
    with torch.device(device):
        fresh = network(1)
    assert torch.equal(taut.nn.load(tmp_path / "net", fresh)(IDS), module(IDS))
    assert fresh.table.kernel is fresh.head.kernel
    with pytest.raises(taut.OutputError, match="already holds a model"):
        taut.nn.save(module, tmp_path / "net")
    taut.nn.save(single := taut.nn.compress(nn.Linear(40, 3).bfloat16()), tmp_path / "net", force=True)
    x = torch.randn(40, dtype=torch.bfloat16)
    assert torch.equal(taut.nn.load(tmp_path / "net", nn.Linear(40, 3).bfloat16())(x), single(x))


def test_state_dicts_copies_and_pickles_keep_the_packed_weights():
    module, other, file = taut.nn.compress(network()), taut.nn.compress(network(1), recipe="q2"), io.BytesIO()
    torch.save(module.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for twin in (other, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(IDS), module(IDS))
    with pytest.raises(RuntimeError, match=r"size mismatch for first\.weight"):
        network().load_state_dict(module.state_dict())
    with pytest.raises(RuntimeError, match="this layer is packed"):
        module.load_state_dict(network().state_dict())


def test_a_failure_leaves_the_module_as_it_was(tmp_path):
    module, calls = network(), iter(range(1))
    module.register_forward_pre_hook(lambda *_: None if next(calls, None) is not None else [][0])
    with pytest.raises(taut.InputError, match="fails on calibration input 0"):
        taut.nn.compress(module, calibration=[IDS])  # In the second pass, when `unused` is packed already.
    module._forward_pre_hooks.clear()
    assert module.state_dict().keys() == network().state_dict().keys()
    taut.nn.save(taut.nn.compress(network(1)), tmp_path / "net")
    module.unused = nn.Linear(4, 5)
    with pytest.raises(taut.ModelError, match="as it was when it was saved"):
        taut.nn.load(tmp_path / "net", module)
    assert torch.equal(module(IDS), network()(IDS))


def test_bad_arguments_are_named(tmp_path):
    broken = nn.Linear(2, 2)
    broken.weight.data[0] = torch.nan
    for module, options, complaint in [
        ("a/name", {}, "give a torch.nn.Module"),
        (nn.ReLU(), {}, "no linear layer"),
        (taut.nn.compress(nn.Linear(2, 2)), {}, "compressed already"),
        (nn.Linear(2, 2, device="meta"), {}, "on meta"),
        (broken, {}, "NaN"),
        (network(), {"recipe": "slicegpt"}, "whole language model"),
        (network(), {"calibration": "notes.txt"}, "list of the module's inputs"),
        (network(), {"calibration": []}, "list of the module's inputs"),
    ]:
        with pytest.raises(taut.TautError, match=complaint):
            taut.nn.compress(module, **options)
    with pytest.raises(taut.InputError, match="no packed layer"):
        taut.nn.save(network(), tmp_path / "net")
    assert not [*tmp_path.iterdir()]


def test_it_borrows_torchs_threads_and_any_thread_may_call_it():
    layer, x, before = taut.nn.compress(nn.Linear(300, 700)), torch.randn(40, 300), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = layer(x)
        torch.set_num_threads(3)
        torch.randn(1 << 20).exp()
        threads = len(os.listdir("/proc/self/task"))  # noqa: PTH208
        assert torch.equal(layer(x), alone)
        assert torch_team()
        assert len(os.listdir("/proc/self/task")) <= threads  # noqa: PTH208
        with ThreadPoolExecutor(4) as pool:
            assert all(torch.equal(found, alone) for found in pool.map(layer, [x] * 20))
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_torchs_encoder_is_calibrated_with_a_padding_mask():
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    sample = {"src": torch.randn(3, 9, 32), "src_key_padding_mask": torch.arange(9) >= torch.tensor([[9], [5], [7]])}
    with torch.no_grad():
        expected = model(**sample)[0]
        found = taut.nn.compress(model, recipe="q6", calibration=[sample])(**sample)[0]
    assert (found - expected).norm() < 0.03 * expected.norm()
