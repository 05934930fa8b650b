"""A checkpoint's multi-token prediction head computes what its reference does, from every kind of file."""

import functools

import numpy as np
import pytest
import tiny
import tiny_heads
import torch
import transformers
from tiny_heads import DRAFTED, PROMPT, draft_logits, drafts_after, engine_of
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.head_engine import HeadState


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        headed = tiny_heads.Headed(family)
        return headed, headed.save(tmp_path_factory.mktemp(family) / "model")

    return save


@pytest.mark.parametrize("family", tiny_heads.LAYERS)
def test_a_head_agrees_with_pytorch_and_changes_no_logit(saved, family):
    headed, folder = saved(family)
    engine = engine_of(folder)
    assert tiny.relative_error(draft_logits(engine), headed.draft_logits(PROMPT, DRAFTED)) < 2e-3
    plain = Engine(engine.plan, engine.weights, engine.device)
    found, expected = (
        own.forward(Feed(own.new_sequence(), PROMPT, 3), Feed(own.new_sequence(), PROMPT[5:9]))
        for own in (engine, plain)
    )
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_a_head_agrees_with_that_of_transformers(saved, family):
    folder = saved(family)[1]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]  # It expects the layer's number in a release.
    tokens, positions = torch.tensor([PROMPT]), torch.arange(1, len(PROMPT))[None]
    with torch.inference_mode():
        hidden = model(tokens[:, :-1], output_hidden_states=True).hidden_states[-1]
        cache = MtpCache(config=model.config.get_mtp_config())
        expected = MtpModel.from_pretrained(model)(tokens[:, 1:], hidden, None, positions, cache)[1][0]
    assert tiny.relative_error(draft_logits(engine_of(folder))[:1], expected) < 2e-3


def test_drafts_do_not_depend_on_how_the_tokens_arrive(saved):
    engine = engine_of(saved("glm4_moe")[1])
    sequence, other = engine.new_sequence(), engine.new_sequence()
    engine.forward(Feed(sequence, PROMPT[:35], 0), Feed(other, PROMPT[9:50]))
    engine.forward(Feed(other, PROMPT[:2]), Feed(sequence, PROMPT[35:40]))
    for stop in range(40, len(PROMPT) - 2, 2):  # Each step accepts one draft token, and rejects two.
        drafts_after(engine, sequence, PROMPT[stop])
        engine.forward(Feed(sequence, [*PROMPT[stop : stop + 2], 7, 8], 4))
        sequence.rewind(stop + 2)
        sequence, before = sequence.fork(), sequence
        engine.forward(Feed(before, [9] * 3))
    engine.forward(Feed(sequence, PROMPT[len(sequence.tokens) : -1]))
    assert np.array_equal(drafts_after(engine, sequence, PROMPT[-1]), draft_logits(engine))


def test_a_head_goes_on_from_a_shared_prefix_and_its_memory_is_counted(saved):
    engine = engine_of(saved("glm4_moe")[1])
    plain, sequence = Engine(engine.plan, engine.weights, engine.device), engine.new_sequence()
    growth = sequence.growth_bytes(len(PROMPT))
    engine.forward(Feed(sequence, PROMPT))
    assert plain.bytes_for(70) < engine.used_bytes <= growth
    engine.forward(Feed(sequence, DRAFTED))
    assert sequence[HeadState].entries.tokens == [*PROMPT[1:], DRAFTED[0]]
    assert plain.bytes_for(72) < engine.bytes_for(72) < engine.used_bytes == sequence.nbytes <= engine.peak_bytes(72)
    sequence.rewind(30)
    engine.forward(Feed(sequence, PROMPT[30:-1]))
    assert np.array_equal(drafts_after(engine, sequence, PROMPT[-1]), draft_logits(engine))
    del sequence
    assert engine.used_bytes == 0
