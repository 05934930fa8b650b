"""Give tiny models a multi-token prediction head, stored as their releases store it, and run it in plain PyTorch."""

import copy

import numpy as np
import safetensors.torch
import tiny
import tiny_families
import tiny_hybrids
import torch

from taut.kernels.choice import choose_device
from taut.lm.generate.engine import Feed
from taut.lm.generate.head_engine import HeadEngine
from taut.lm.models.draft_head import open_draft_head
from taut.lm.models.source import open_source

PROMPT, DRAFTED = tiny.TOKENS[:70], tiny.TOKENS[70:72]
_DEEPSEEK = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
_QWEN = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
# A head's layers are those of a model with these settings.
LAYERS = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_next": _QWEN | {"mlp_only_layers": []},
    "nemotron_h": {"num_hidden_layers": 2, "layers_block_type": ["full_attention", "moe"]},
}


def _source_of(family):
    return tiny_hybrids if family in tiny_hybrids.SETTINGS else tiny_families


def _final_norm(model):
    return getattr(model.model, "norm", None) or model.model.norm_f


class Headed:
    """This is a model of transformers with a random head, whose layers are transformers' too."""

    def __init__(self, family, **settings):
        self.family, build = family, _source_of(family).build
        self.model, self.layers = build(family, **settings), build(family, **settings | LAYERS[family])
        torch.manual_seed(1)
        self.enorm, self.hnorm = (copy.deepcopy(_final_norm(self.model)) for _ in range(2))
        for parameter in (*self.layers.parameters(), self.enorm.weight, self.hnorm.weight):
            parameter += (0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
        width = self.model.config.hidden_size
        self.joining = 0.1 * torch.randn(width, 2 * width)

    def hidden(self, tokens):
        return self.model.model(input_ids=torch.tensor([tokens])).last_hidden_state[0]

    def head(self, hidden, following):
        """Return the head's hidden states, given the model's and the token after each."""
        embedded = self.model.get_input_embeddings()(torch.tensor(following))
        joined = torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=1) @ self.joining.T
        return self.layers.model(inputs_embeds=joined[None]).last_hidden_state[0]

    def draft_logits(self, tokens, drafted=()):
        """Return the head's logits after the tokens, and after each drafted token."""
        hidden, following = self.hidden(tokens[:-1]), tokens[1:]
        for token in drafted:
            hidden, following = torch.cat([hidden, self.head(hidden, following)[-1:]]), [*following, token]
        return self.model.lm_head(self.head(hidden, following)[-1 - len(drafted) :]).numpy()

    def make_predictable(self):
        """Make the next token depend mostly on the last one, and the head follow that rule as well as it can."""
        for model in (self.model, self.layers):
            for name, parameter in model.named_parameters():
                if name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
                    parameter *= 0.03
        self.model.get_input_embeddings().weight.mul_(8)
        self.model.lm_head.weight.mul_(5)  # A sampled token is then often the likeliest.
        self.model.lm_head.weight[: tiny.END_OF_TURN + 1] = 0  # Replies do not end early.
        self.joining = torch.eye(len(self.joining), 2 * len(self.joining)) + 0.05 * self.joining
        self.enorm.weight.copy_(torch.full_like(self.enorm.weight, float(not self.family.startswith("qwen"))))
        _final_norm(self.layers).weight.copy_(_final_norm(self.model).weight)
        return self

    def tensors(self, scratch):
        """Return the head's tensors under the names of the family's releases."""
        self.layers.save_pretrained(scratch)
        saved = safetensors.torch.load_file(scratch / "model.safetensors")
        layers = {name.partition(".layers.")[2]: tensor for name, tensor in saved.items() if ".layers." in name}
        own = [self.enorm.weight, self.hnorm.weight, self.joining, _final_norm(self.layers).weight]
        if self.family.startswith("qwen"):
            names = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
            tensors = {f"mtp.layers.{name}": tensor for name, tensor in layers.items()}
        elif self.family == "nemotron_h":
            names = [f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")]
            tensors = {f"mtp.layers.{name}": tensor for name, tensor in layers.items()}
        else:
            layer = f"model.layers.{self.model.config.num_hidden_layers}"
            parts = ("enorm", "hnorm", "eh_proj", "shared_head.norm", "embed_tokens", "shared_head.head")
            names = [f"{layer}.{name}" for name in parts]
            own += [self.model.get_input_embeddings().weight, self.model.lm_head.weight]
            tensors = {layer + name.removeprefix("0"): tensor for name, tensor in layers.items()}
        tensors |= {f"{name}.weight": tensor for name, tensor in zip(names, own, strict=True)}
        return {name: tensor.clone() for name, tensor in tensors.items()}

    def save(self, folder):
        (tiny_hybrids.save if _source_of(self.family) is tiny_hybrids else tiny.save)(self.model, folder)
        head = self.tensors(folder.with_name(f"{folder.name}-head"))
        tiny.edit_tensors(folder, lambda tensors: tensors.update(head))
        return folder


def engine_of(model, **options):
    source = open_source(model, **options)
    head = open_draft_head(source, **options)
    return HeadEngine(source.plan, source.weights, choose_device("cpu", 1), head=head)


def drafts_after(engine, sequence, token, drafted=DRAFTED):
    """Return the head's logits after the token, and after each drafted one."""
    found, forced = [], iter(drafted)

    def choose(hidden):
        found.append(engine.logits_of(hidden)[0])
        return next(forced, None)

    engine.draft(sequence, token, choose)
    return np.array(found)


def draft_logits(engine, tokens=PROMPT):
    sequence = engine.new_sequence()
    engine.forward(Feed(sequence, tokens[:-1]))
    return drafts_after(engine, sequence, tokens[-1])
