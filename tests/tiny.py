"""Build, save and edit two-layer transformers models with random weights."""

import copy
import json

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 270  # It holds three special tokens, 256 bytes, and rows that only pad the embedding.
BOS, EOS, END_OF_TURN = 0, 1, 2
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}[tool]{{ tool.function.name }}\n{% endfor %}{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('A system message must be first') }}"
    "{% endif %}[{{ message.role }}]{{ message.content }}{% for call in message.tool_calls or [] %}"
    "{{ call.function | tojson }}{% endfor %}<end>\n{% endfor %}[assistant]"
)
MIXTURES = ["mixtral", "qwen3_moe", "granitemoe"]
TOKENS = np.random.default_rng(0).integers(3, 259, size=400).tolist()
PROSE = "".join(f"Line {number} tells how {number * 37 % 101} ferries crossed at dawn.\n" for number in range(60))


def build(model_type="llama", **settings):
    """Build a model in which no size is a multiple of a tile or a group, and no norm or bias is neutral."""
    return randomized(transformers.AutoModelForCausalLM, config_of(model_type, **settings))


def config_of(model_type, **settings):
    if model_type == "gpt2":
        sizes = {"n_embd": 72, "n_inner": 172, "n_layer": 2, "n_head": 4, "n_positions": 160}
    else:
        sizes = {"hidden_size": 72, "intermediate_size": 172, "num_hidden_layers": 2, "num_attention_heads": 4}
        sizes["max_position_embeddings"] = 160
        sizes |= {"hidden_size": 96} if model_type == "gpt_neox" else {"num_key_value_heads": 2}
    if model_type in MIXTURES:
        sizes |= {"num_local_experts": 6, "num_experts_per_tok": 2}
        sizes |= {"moe_intermediate_size": 44, "norm_topk_prob": True} if model_type == "qwen3_moe" else {}
    if model_type.startswith("granite"):
        sizes |= {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.0,
        }
    ids = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes | ids | settings))


def randomized(auto_class, config):
    torch.manual_seed(0)
    model = auto_class.from_config(config).eval().requires_grad_(False)
    learned = [buffer for name, buffer in model.named_buffers() if name.endswith(("_scalar", "correction_bias"))]
    for parameter in [*model.parameters(), *learned]:
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
        else:
            parameter.normal_(std=0.12)
    return model


def save_tokenizer(folder, *, adds_bos=False, template=TEMPLATE):
    specials = ["<s>", "</s>", "<end>"]
    vocabulary = specials + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    if adds_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def edit_json(path, *removed, **changes):
    values = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in removed} | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def reference_logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].numpy()


def typical_error(found, expected):
    """Return the relative error of the median row."""
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


def relative_error(found, expected):
    """Return the relative error of the worst row."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
