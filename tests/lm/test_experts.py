"""Mixtures of experts: equal to transformers, and compressed with care for the experts that text seldom reaches."""

import itertools

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from ggml_blocks import random_rows
from packed import KINDS, random_grouped, weights_of
from steps import Steps
from tiny import MIXTURES, TOKENS, reference_logits

import taut
from taut.formats.ggml.repack import to_matrix
from taut.formats.ggml.types import GGML_NAMES
from taut.graph.plan import Plan, RouterRule
from taut.graph.routing import Routing, route
from taut.graph.values import Linear
from taut.kernels.cpu import Cpu, choose_cpu
from taut.lm.exchange.export import export_model
from taut.lm.generate.engine import Engine
from taut.lm.measure.speed import Speed, measure_limits
from taut.lm.models.source import open_source


def row_errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def mixture(cpu, make, count=7, chosen=3, normalized=True, width=40, inner=24):
    random = np.random.default_rng(0)

    def expert(number):
        def build(plan, x):
            gate, up = plan.project(x, *(Linear(f"{number}.{role}", role, inner, width) for role in ("gate", "up")))
            plan.linear(plan.activate("silu", gate, up), Linear(f"{number}.down", "down", width, inner))

        return Plan.mapping(width, build)

    experts = [*map(expert, range(count))]
    packed = {name: make(random, w.outputs, w.inputs) for own in experts for name, w in own.linears().items()}
    router = random.normal(0, 0.3, (count, width)).astype(np.float32)
    router[0] += 0.5 * np.sign(router[0])

    def build(plan, x):
        plan.mix(
            [x], "experts", Linear("router", "router", count, width), experts, chosen, RouterRule(normalized=normalized)
        )

    return Steps(cpu, weights_of({"router.weight": router}, packed), [width], build)


def four_bits(random, outputs, inputs):
    return random_grouped(random, outputs, inputs, 4, 32, 32)


@pytest.mark.parametrize(
    ("make", "chosen", "normalized"),
    [(four_bits, 3, True), (KINDS["composite"], 1, False), (KINDS["lossless"], 7, True)],
)
def test_the_step_equals_its_twin_whatever_is_in_the_batch(cpu, make, chosen, normalized):
    steps, x = (
        mixture(cpu, make, 7, chosen, normalized),
        np.random.default_rng(1).normal(size=(70, 40)).astype(np.float32),
    )
    whole = steps.native(x)
    # Now and then an input rounds to the next int8 on one side alone.
    assert np.quantile(row_errors(whole, steps.twin(x)), 0.9) < 1e-4
    assert all(np.array_equal(steps.native(x[:rows]), whole[:rows]) for rows in (1, 2, 9))


def test_experts_in_gguf_types_that_round_their_inputs_differently(cpu):
    names = itertools.cycle(["IQ4_XS", "Q4_K", "Q6_K", "Q2_K", "MXFP4", "IQ4_NL", "Q5_1"])

    def blocks(random, outputs, inputs):
        name = next(names)
        return to_matrix(GGML_NAMES[name], random_rows(random, name, outputs, inputs))

    steps = mixture(cpu, blocks, 4, 2, width=256, inner=256)
    x = np.random.default_rng(1).normal(size=(30, 256)).astype(np.float32)
    whole = steps.native(x)
    assert np.quantile(row_errors(whole, steps.twin(x)), 0.9) < 1e-4
    assert all(np.array_equal(steps.native(x[:rows]), whole[:rows]) for rows in (1, 2, 9))


RULES = [
    RouterRule("sigmoid", factor=2.5, selection_bias="bias", groups=4, chosen_groups=2),
    RouterRule("sigmoid", normalized=False, scales_input=True),
    RouterRule(normalized=False, groups=3, chosen_groups=1),
    RouterRule(expert_factors="factors", selection_bias="bias"),
]


@pytest.mark.parametrize("rule", RULES)
def test_each_router_rule_equals_its_twin_and_the_numpy_routing(cpu, rule):
    random, count = np.random.default_rng(0), 12
    shapes = {"router.weight": (count, 30), "router.bias": count, "bias": count, "factors": count}
    shapes |= {f"{number}.weight": (count, count) for number in range(count)}
    tensors = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}

    def expert(number):
        linear = Linear(str(number), "up", count, count)
        return Plan.mapping(count, lambda plan, x: plan.activate("gelu", plan.linear(x, linear)))

    def build(plan, *inputs):
        plan.mix(inputs, "experts", Linear("router", "router", count, 30, True), [*map(expert, range(count))], 3, rule)

    steps = Steps(cpu, weights_of(tensors), [count, 30], build)
    x, routed = (random.normal(size=(70, width)).astype(np.float32) for width in (count, 30))
    found, (step,) = steps.native(x, routed), steps.plan.steps
    assert tiny.relative_error(found, steps.twin(x, routed)) < 1e-5
    routing, expected = route(step, steps.weights, routed), np.zeros_like(x)
    for number in range(count):
        fed, factors = routing.feed(step, number, rows := np.flatnonzero(routing.chosen[:, number]), x)
        expected[rows] += factors * torch.nn.functional.gelu(torch.tensor(fed @ tensors[f"{number}.weight"].T)).numpy()
    assert tiny.relative_error(found, expected) < 1e-5
    routed[3, 0] = np.nan
    assert np.isnan(steps.native(x, routed)).any(axis=1).tolist() == [row == 3 for row in range(70)]


def test_the_thread_count_changes_no_bit_and_a_nan_stays_in_its_row():
    x = np.random.default_rng(1).normal(size=(300, 40)).astype(np.float32)
    x[5, 3], x[6] = np.nan, np.inf
    first, *others = (mixture(Cpu(choose_cpu().tier, threads), four_bits).native(x) for threads in (1, 2, 5))
    assert all(np.array_equal(first, other, equal_nan=True) for other in others)
    assert np.flatnonzero(~np.isfinite(first).all(axis=1)).tolist() == [5, 6]


MODELS = [(name, {}) for name in MIXTURES] + [("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]})]


@pytest.mark.parametrize(("model_type", "settings"), MODELS)
@pytest.mark.parametrize("original_names", [True, False])
def test_a_model_equals_transformers_and_so_does_its_compressed_copy(tmp_path, model_type, settings, original_names):
    model = tiny.build(model_type, **settings)
    folder = tiny.save(model, tmp_path / "model", save_original_format=original_names)
    expected = reference_logits(folder, TOKENS[:150])
    # The cache's rounding may tip a near tie between two experts, which changes that token.
    assert np.quantile(row_errors(taut.load(folder).logits(TOKENS[:150]), expected), 0.95) < 3e-3
    assert open_source(folder).plan.weight_count() == model.num_parameters()
    (tmp_path / "text").write_text(tiny.PROSE)
    assert taut.compress(folder, tmp_path / "q8", recipe="q8", calibration=tmp_path / "text").kl < 0.02
    found = taut.load(tmp_path / "q8").logits(TOKENS[:150])
    export_model(tmp_path / "q8", tmp_path / "hf", lambda _: None)
    assert (
        max(np.median(row_errors(found, each)) for each in (expected, reference_logits(tmp_path / "hf", TOKENS[:150])))
        < 0.05
    )


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
def test_lossless_gives_back_every_tensor(tmp_path, model_type):
    folder = tiny.save(tiny.build(model_type).to(torch.bfloat16), tmp_path / "model")
    taut.compress(folder, tmp_path / "out", recipe="lossless")
    export_model(tmp_path / "out", tmp_path / "back", lambda _: None)
    before, after = (safetensors.torch.load_file(each / "model.safetensors") for each in (folder, tmp_path / "back"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.filterwarnings("ignore:.*leans on damping:taut.TautWarning")
@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
def test_experts_that_no_token_reaches_are_fitted_without_data(tmp_path, model_type):
    folder = tiny.save(tiny.build(model_type, num_local_experts=8, num_experts_per_tok=1), tmp_path / "model")
    (tmp_path / "text").write_text("four")
    with pytest.warns(taut.TautWarning, match=r"never reached \d+ of the experts"):
        taut.compress(folder, tmp_path / "out", calibration=tmp_path / "text")
    original, packed = open_source(folder), open_source(tmp_path / "out").weights.packed
    for name, linear in original.plan.linears().items():
        weights = original.weights.dense(linear)
        assert np.linalg.norm(packed[name].decode() - weights) < 0.2 * np.linalg.norm(weights)


def test_a_rare_expert_also_gets_the_tokens_that_it_just_missed():
    shares = np.array([[0.1], [0.4], [0.05], [0.3], [0.2]])
    routing = Routing(np.arange(5)[:, None] == 2, shares)
    assert [routing.tokens_for(0, least).tolist() for least in (1, 3, 9)] == [[2], [1, 2, 3], [0, 1, 2, 3, 4]]


def test_a_budget_is_met_and_the_speed_counts_only_chosen_experts(tmp_path):
    folder = tiny.save(tiny.build("granitemoe"), tmp_path / "model")
    (tmp_path / "text").write_text(tiny.PROSE)
    assert 5.5 < taut.compress(folder, tmp_path / "out", bits=6, calibration=tmp_path / "text").bits_per_weight <= 6
    source = open_source(tmp_path / "out")
    limits = measure_limits(
        Engine(source.plan, source.weights, choose_cpu()), Speed(1, 0, 0, 1, "", 1, 1, [], [], 0, 0)
    )
    sizes = {name: matrix.nbytes for name, matrix in source.weights.packed.items() if "embed" not in name}
    read = sum(size / (3 if "moe" in name else 1) for name, size in sizes.items()) + 2 * 6 * 72 * 4
    assert limits.bandwidth_share * limits.bandwidth_bytes_per_s == pytest.approx(read)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ({"num_local_experts": 10**6}, "num_local_experts"),
        ({"num_local_experts": 7}, "lacks model.layers.0.block_sparse_moe.experts.6"),
        ({"num_local_experts": 5}, "gate.weight with shape"),
    ],
)
def test_a_config_that_disagrees_with_its_experts_is_refused(tmp_path, change, complaint):
    tiny.edit_json(tiny.save(tiny.build("mixtral"), tmp_path) / "config.json", **change)
    with pytest.raises(taut.ModelError, match=complaint):
        taut.load(tmp_path)


@pytest.mark.parametrize("recipe", ["slicegpt", "hybrid-sparse"])
def test_rewrites_that_do_not_know_experts_refuse_them(tmp_path, recipe):
    with pytest.raises(taut.ModelError, match="mixture of experts"):
        taut.compress(tiny.save(tiny.build("mixtral"), tmp_path / "model"), tmp_path / "out", recipe=recipe)
