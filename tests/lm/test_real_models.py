import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax
from tiny import reference_logits

import taut
from taut.lm.models.source import open_source

pytestmark = pytest.mark.hub
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
TEXT = (
    "The lighthouse keeper kept a log of every ship that passed. In 1911 he counted 4,302 of them, most bound for "
    "the southern ports with timber and salt fish, and he noted the weather beside each name. "
) * 3


def load_if_served(name):
    """A mirror of the Hub may lack any model but GPT-2."""
    try:
        return taut.load(name)
    except taut.ModelError as problem:
        if name != GPT2 and re.search("404 Not Found|access is denied|no public model", str(problem)):
            pytest.skip(str(problem))
        raise


@pytest.mark.parametrize("name", [SMOL, "EleutherAI/pythia-160m", GPT2])
def test_predictions_equal_transformers(name):
    import torch

    model = load_if_served(name)
    tokens = model.encode(TEXT)
    p = torch.tensor(reference_logits(open_source(name).folder, tokens)).double().log_softmax(-1)
    q = torch.tensor(model.logits(tokens)).double().log_softmax(-1)
    assert (p.exp() * (p - q)).sum(-1).mean() < 1e-4


def test_the_default_recipe_keeps_a_real_models_predictions(tmp_path):
    """The KL is 0.015, where plain codes give 0.025. It never skips, since every mirror has the model.

    The model writes its own calibration text, which differs between instruction sets, and so does the text behind the
    report's figure. The tight bound is therefore on a fixed text, which was written for this test.
    """
    report = taut.compress(DISTILGPT2, tmp_path / "out")
    assert report.folder_bytes < 50.5e6
    assert report.kl < 0.05  # It depends on the text that the model happens to write.
    paragraphs = Path(__file__).with_name("unseen.txt").read_text().split("\n\n")
    model = taut.load(tmp_path / "out")
    tokens = model.encode("\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs))
    p, q = (log_softmax(each.logits(tokens).astype(np.float64), axis=1) for each in (taut.load(DISTILGPT2), model))
    assert (np.exp(p) * (p - q)).sum(axis=1).mean() < 0.02


@pytest.mark.slow
def test_a_compressed_chat_model_still_answers(tmp_path):
    report = taut.compress(SMOL, tmp_path / "out")
    assert report.folder_bytes < 75e6
    assert np.mean([*report.kl_by_kind.values()]) < 0.055  # It is 0.045, on fixed text.
    assert "Paris" in taut.load(tmp_path / "out").chat([{"role": "user", "content": "What is the capital of France?"}])
