"""Adapters that PEFT makes for the tiny models, with random values in place of training."""

import warnings

import peft
import tiny
import torch
import transformers

TOKENS = [5, 6, 7, *tiny.TOKENS[:20]]
TOLERANCE = 3e-3  # The cache is rounded to 16 bits.


def adapt(model, config=None, **settings):
    torch.manual_seed(1)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(model, config or peft.LoraConfig(**usual | settings)).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.08 * torch.randn_like(parameter)
    return tuned


def save(tuned, folder, **options):
    with warnings.catch_warnings(action="ignore"):
        tuned.save_pretrained(folder, **options)
    return tuned


def tune(base, folder, config=None, **settings):
    return save(adapt(transformers.AutoModelForCausalLM.from_pretrained(base), config, **settings), folder)


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens]))[0][0].float().numpy()
