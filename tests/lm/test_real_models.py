import re

import pytest
from tiny import reference_logits

import taut
from taut.lm.source import open_source

pytestmark = pytest.mark.hub
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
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


@pytest.mark.slow
def test_a_compressed_chat_model_still_answers(tmp_path):
    report = taut.compress(SMOL, tmp_path / "out")
    assert report.folder_bytes < 82e6
    assert report.kl < 0.06
    assert "Paris" in taut.load(tmp_path / "out").chat([{"role": "user", "content": "What is the capital of France?"}])
