"""Every field of transformers' config classes gives transformers' result, or is refused.

The fields are read from the classes, so one that a new release of transformers adds is tested too.
"""

import dataclasses
import json
import re
import warnings

import pytest
import tiny
import tiny_families
import tiny_hybrids
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

import taut
from taut.lm.models.architectures import ARCHITECTURES, build_plan
from taut.lm.models.source import open_source, read_config

TOKENS = tiny.TOKENS[:24]
ALTERNATING = ["sliding_attention", "full_attention"]
WINDOW = {"sliding_window": 9}
QWEN = WINDOW | {"use_sliding_window": True}
# Options are switched on here, so that the keys which depend on them have an effect.
SETTINGS = {
    "gemma3_text": WINDOW | {"head_dim": 32, "layer_types": ALTERNATING},
    "ministral": WINDOW | {"head_dim": 18},
    "mistral": WINDOW,
    "qwen2": QWEN | {"max_window_layers": 1},
    "qwen3": QWEN | {"max_window_layers": 1, "head_dim": 24},
    "qwen3_moe": QWEN,
}
QUICK = {*SETTINGS, "gpt2", "gpt_neox", "granite", "granitemoe", "llama", "mixtral", "phi3"}  # The others need --slow.
SETTINGS |= dict(tiny_families.FAMILIES.values())
SETTINGS["smollm3"] = SETTINGS["smollm3"] | QWEN
ONLY_WRAPPED = ("qwen3_vl_text", "qwen3_vl_moe_text")  # transformers has no class that generates with these alone.
# Other values for the fields whose own value suggests none.
OTHER_VALUES = {
    **dict.fromkeys(["hidden_act", "hidden_activation", "activation_function", "summary_activation"], "relu"),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 7),
    **dict.fromkeys(["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"], 0.01),
    **dict.fromkeys(["final_logit_softcapping", "attn_logit_softcapping"], 2.0),
    **dict.fromkeys(["sliding_window", "pretraining_tp"], 3),
    "architectures": ["AutoModelForCausalLM"],
    "dtype": "float16",
    "head_dim": 18,
    "id2label": {"0": "no", "1": "yes"},
    "label2id": {"no": 0, "yes": 1},
    "layer_types": ALTERNATING[::-1],
    "max_window_layers": 0,
    "mlp_layer_types": ["dense", "dense"],
    "q_lora_rank": 18,
    "mlp_only_layers": [0],
    "moe_layers": [0],
    **dict.fromkeys(["mlp_hidden_act", "mamba_hidden_act"], "relu"),
    **{key: ["linear_attention", "mlp"] for key in ("layers_block_type", "mtp_layers_block_type")},
    "full_attn_idxs": [0],
    "mamba_ssm_cache_dtype": "float16",
    "mlp_multipliers": [1.5, 0.7],
    "moe_latent_size": 8,
    "norm_eps": 0.01,
    "position_embedding_type": "rope",
    "ssm_multipliers": [1.5, 1.2, 0.9, 0.6, 0.3],
    "time_step_limit": [0.2, 0.9],
    "no_rope_layers": [0, 1],
    "use_bidirectional_attention": "all",
    "problem_type": "regression",
    "rope_parameters": None,
    "summary_type": "last",
    "transformers_version": "4.0.0",
}
# Keys that transformers or some architecture reads, though they are not fields of every class.
STRAY_KEYS = {
    "is_causal": False,
    "per_layer_config": {"0": {"rms_norm_eps": 0.01}},
    "layer_types": ALTERNATING[::-1],
    "partial_rotary_factor": 0.5,
    "rope_theta": 50.0,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "num_experts": 3,
    "sliding_window_pattern": 2,
}
TRAINED = {"original_max_position_embeddings": 16}
ROPES = {
    "proportional": {"partial_rotary_factor": 0.25, "factor": 2.0},
    "default": {},
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 2.0},
    "llama3": TRAINED | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0},
    "longrope": TRAINED | {"short_factor": [1.5] * 9, "long_factor": [3.0] * 9},
}
OTHER_ROPE_VALUES = {
    "rope_theta": 50.0,
    "rope_type": "default",
    "partial_rotary_factor": 0.5,
    "factor": 3.0,
    "original_max_position_embeddings": 32,
    "attention_factor": 1.5,
    "beta_fast": 2.0,
    "beta_slow": 0.1,
    "short_factor": [2.0] * 9,
    "long_factor": [6.0] * 9,
    "low_freq_factor": 0.25,
    "high_freq_factor": 1.5,
    "mscale": 3.0,
    "mscale_all_dim": 3.0,
    "truncate": False,
    "mrope_section": [3, 3, 3],
}


class Trial:
    """One set of weights, to run under many configs."""

    def __init__(self, model_type, folder):
        build = tiny_hybrids.build if model_type in tiny_hybrids.SETTINGS else tiny.build
        self.model = tiny_families.with_usual_scores(build(model_type, **SETTINGS.get(model_type, {})))
        self.folder = tiny.save(self.model, folder)
        if model_type == "olmo_hybrid":
            tiny.edit_tensors(folder, tiny_hybrids.split_convolutions)
        self.values = json.loads((folder / "config.json").read_text())

    def write(self, values):
        (self.folder / "config.json").write_text(json.dumps(values))

    def reference(self):
        config = transformers.AutoConfig.from_pretrained(self.folder)
        config.return_dict = True
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        state = self.model.state_dict()
        if not torch.equal(*(table.weight for table in self.tables(self.model))):
            model.get_output_embeddings().weight = torch.nn.Parameter(self.model.get_output_embeddings().weight.clone())
        model.load_state_dict(state, strict=False)
        with torch.inference_mode():
            return model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()

    @staticmethod
    def tables(model):
        return model.get_input_embeddings(), model.get_output_embeddings()

    def outcome(self, values):
        self.write(values)
        try:
            with warnings.catch_warnings(action="ignore"):  # Of unused tensors, which fewer layers leave.
                read_config(self.folder)  # This raises where taut.load would fall back to transformers.
                found = taut.load(self.folder, threads=1).logits(TOKENS)
        except taut.ModelError as refusal:
            return f"refused: {refusal}"
        try:
            expected = self.reference()
        except Exception as problem:
            return f"invalid: {problem}"
        return "same" if tiny.relative_error(found, expected) < 3e-3 else "wrong"


def another_value(name, value):
    if isinstance(value, bool):
        return not value
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    assert isinstance(value, int | float), f"Add a value for the new field {name} to OTHER_VALUES."
    return value / 2 + 0.01 if isinstance(value, float) else value // 2 or 2


def assert_used_or_refused(outcomes):
    for key, outcome in outcomes.items():
        assert outcome == "same" or (outcome.startswith("refused") and "config.json" in outcome), f"{key}: {outcome}"
    assert [*outcomes.values()].count("same") >= len(outcomes) / 3


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in ARCHITECTURES
        if name not in ONLY_WRAPPED
    ],
)
def trial(request, tmp_path_factory):
    return Trial(request.param, tmp_path_factory.mktemp(request.param))


def own_fields(config):
    """Those of the base class are tried on one architecture only."""
    shared = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    names = [field.name for field in dataclasses.fields(config)]
    return [name for name in names if config.model_type == "llama" or name not in shared]


def test_a_changed_field_is_used_or_refused(trial):
    config, outcomes = trial.model.config, {}
    assert trial.outcome(trial.values) == "same"
    for name in own_fields(config):
        # A saved list of layers would hide the keys that it follows from.
        values = {key: value for key, value in trial.values.items() if key != "layer_types" or "window_l" not in name}
        if name == "layer_types":
            values.pop("per_layer_config", None)  # It follows from them.
            values |= {"global_head_dim": 32} if config.model_type.startswith("gemma4") else {}
        key = name if name in values else config.attribute_map.get(name, name)
        outcomes[key] = trial.outcome(
            values | {key: another_value(name, vars(config)[name if name in vars(config) else key])}
        )
    # Without its window, transformers cannot run the layers that are listed as sliding.
    assert_used_or_refused(
        {key: each for key, each in outcomes.items() if (key, each[:7]) != ("use_sliding_window", "invalid")}
    )


def test_a_key_from_another_class_is_treated_as_transformers_treats_it(trial):
    values = {key: value for key, value in trial.values.items() if key != "rope_parameters"}
    strays = STRAY_KEYS.keys() - {*own_fields(trial.model.config)}
    if values["model_type"] == "olmo3":
        strays.remove("rope_theta")  # The model has one base, which transformers gives to its global layers only.
    outcomes = {key: trial.outcome(values | {key: STRAY_KEYS[key]}) for key in sorted(strays)}
    assert_used_or_refused({key: each for key, each in outcomes.items() if not each.startswith("invalid")})
    assert all(outcomes[key].startswith("refused") for key in ("is_causal", "per_layer_config"))


def test_an_absent_field_has_the_default_that_transformers_gives_it(trial):
    trial.write(trial.values)
    weights = open_source(trial.folder).weights

    def plan_of(values):
        trial.write(values)
        plan = build_plan(read_config(trial.folder), weights)
        plan.check(weights)
        return plan.context, repr([(step, [e.steps for e in getattr(step, "experts", ())]) for step in plan.steps])

    for name in trial.values.keys() - {"model_type"}:
        values = {key: value for key, value in trial.values.items() if key != name}
        try:
            found = plan_of(values)
        except taut.ModelError:
            continue
        completed = transformers.AutoConfig.from_pretrained(trial.folder).to_dict()
        without_addresses = [re.sub(r" at 0x\w+", "", str(plan)) for plan in (found, plan_of(completed))]
        assert without_addresses[0] == without_addresses[1], name


@pytest.mark.parametrize("rope_type", ["default", *ROPE_INIT_FUNCTIONS])
def test_each_rope_parameter_is_used_or_refused(rope_type, tmp_path):
    trial, section = Trial("llama", tmp_path), {"rope_type": rope_type, "rope_theta": 1e4} | ROPES.get(rope_type, {})
    outcome = trial.outcome(trial.values | {"rope_parameters": section})
    if rope_type not in ROPES:
        assert outcome.startswith("refused") and rope_type in outcome
        return
    assert outcome == "same"
    outcomes = {
        key: trial.outcome(trial.values | {"rope_parameters": section | {key: OTHER_ROPE_VALUES[key]}})
        for key in RopeParameters.__annotations__
    }
    # With any scaling, transformers' Llama fails on a head that rotates only in part.
    assert_used_or_refused(
        {k: each for k, each in outcomes.items() if (k, each[:7]) != ("partial_rotary_factor", "invalid")}
    )
