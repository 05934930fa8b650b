import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import taut
from taut.lm.generate.sampling import Sampler, Sampling
from taut.lm.text.reply import Detokenizer, StopStrings
from taut.lm.text.tokenizer import Tokenizer


@pytest.fixture
def model(compressed):
    return taut.load(compressed)


@pytest.fixture
def script(monkeypatch):
    """Make a model emit the given tokens, whatever its logits."""

    def start(tokens):
        remaining = iter(tokens)
        monkeypatch.setattr(Sampler, "choose", lambda *_: next(remaining))

    return start


def test_greedy_text_equals_transformers(original):
    model = taut.load(original)
    ids = torch.tensor([model.encode("Once upon")])
    expected = tiny.build().generate(ids, max_new_tokens=30, do_sample=False)[0, ids.shape[1] :]
    decoded = transformers.AutoTokenizer.from_pretrained(original).decode(expected, skip_special_tokens=True)
    assert model.generate("Once upon", max_tokens=30, temperature=0) == decoded


def test_a_seed_repeats_and_streaming_changes_nothing(model):
    options = {"max_tokens": 40, "temperature": 1.0, "top_p": 0.9, "seed": 7}
    text = model.generate("Hi", **options)
    assert "".join(model.stream("Hi", **options)) == text
    assert model.generate("Hi", **options | {"seed": 8}) != text


def test_a_reused_prefix_changes_nothing_and_is_not_prefilled_twice(model, compressed, monkeypatch):
    model.generate("a shared start, then this", max_tokens=5)
    fed, forward = [], model._engine.forward
    monkeypatch.setattr(model._engine, "forward", lambda feed: fed.append(len(feed.tokens)) or forward(feed))
    for prompt in ("a shared start, then that", "a shared", "other"):
        assert model.generate(prompt, max_tokens=9) == taut.load(compressed).generate(prompt, max_tokens=9)
    assert fed[0] == 2


def test_context_limits(model, script):
    script(model.encode("xyz") * 9)
    for length, text in [(157, "xyz"), (159, "x")]:
        reply = model.stream("a" * length)
        assert ("".join(reply), reply.finish_reason) == (text, "length")
    for length in (160, 161):
        with pytest.raises(taut.InputError, match=f"{length} tokens.*160"):
            model.stream("a" * length)


@pytest.mark.parametrize("end", [tiny.EOS, tiny.END_OF_TURN])
@pytest.mark.usefixtures("short_sampled_text")
def test_any_end_token_stops_also_after_compression(original, copy, tmp_path, monkeypatch, end):
    folder = copy(original)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.END_OF_TURN, 200])
    taut.compress(folder, tmp_path / "out")
    model = taut.load(tmp_path / "out")
    remaining = iter([*model.encode("ok"), end, *model.encode("no")])
    monkeypatch.setattr(Sampler, "choose", lambda *_: next(remaining))
    reply = model.stream("a")
    assert ("".join(reply), reply.finish_reason) == ("ok", "stop")


def test_a_character_split_across_tokens_is_held_back(model, script):
    tokens = model.encode("a🙂b")
    script(tokens)
    assert list(model.stream("x", max_tokens=6)) == ["a", "🙂", "b"]
    script(tokens)
    assert list(model.stream("x", max_tokens=3)) == ["a", "\N{REPLACEMENT CHARACTER}"]


def test_a_row_that_only_pads_the_embedding_gives_no_text(model, script):
    script([*model.encode("a"), tiny.VOCABULARY - 1, *model.encode("b")])
    assert model.generate("x", max_tokens=3) == "ab"


def test_a_token_without_an_embedding_is_an_error_only_when_used(original, copy):
    folder = copy(original)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"<extra{number}>" for number in range(12)])
    tokenizer.save(str(folder / "tokenizer.json"))
    model = taut.load(folder)
    assert model.encode("<extra10>") == [tiny.VOCABULARY - 1]
    with pytest.raises(taut.InputError, match=r"<extra11>.*270"):
        model.generate("<extra11>")


def test_sentencepiece_spacing_and_byte_fallback(tmp_path):
    pieces = ["<s>", "▁Hello", "▁world", *(f"<0x{byte:02X}>" for byte in "é".encode())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    detokenizer = Detokenizer(Tokenizer(tmp_path, 5), [1])
    assert [detokenizer.add(token) for token in (2, 0, 1, 3, 4, 3, 4, 3)] == [
        " world",
        "",
        " Hello",
        "",
        "é",
        "",
        "é",
        "",
    ]
    assert detokenizer.rest() == "\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize(
    ("stop", "text", "reason"), [("o t", "one tw", "stop"), (["zz", "threes"], "one two three", "length")]
)
def test_stop_strings(model, script, stop, text, reason):
    script(model.encode("one two three"))
    reply = model.stream("x", max_tokens=13, stop=stop)
    assert ("".join(reply), reply.finish_reason) == (text, reason)


@given(st.lists(st.text("ab", max_size=4), max_size=8), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_the_cut_does_not_depend_on_the_pieces(pieces, stops):
    whole = "".join(pieces)
    ends = (
        whole[: end - max(map(len, hit))]
        for end in range(len(whole) + 1)
        if (hit := [s for s in stops if whole[:end].endswith(s)])
    )
    matcher, passed = StopStrings(stops), ""
    for piece in pieces:
        passed += "" if matcher.found else matcher.add(piece)
    assert passed + matcher.held == next(ends, whole)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"top_k": 9, "top_p": 0.8, "repetition_penalty": 1.6},
    ],
)
def test_sampling_draws_from_transformers_distribution(options):
    logits = np.random.default_rng(0).normal(0, 2.5, 600).astype(np.float32)
    history, sampling = np.argsort(logits)[-3:].tolist(), Sampling(**{"temperature": 1.0, "seed": 0} | options)
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or 600),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits[None]))
    expected, sampler = 4000 * scores.softmax(-1)[0].numpy(), Sampler(sampling)
    counts = np.bincount([sampler.choose(logits, history) for _ in range(4000)], minlength=600)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": -1},
        {"max_tokens": 2.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": "5"},
        {"seed": -1},
        {"stop": ""},
        {"stop": [1]},
        {"temprature": 1},
    ],
)
def test_bad_options_are_named_before_any_streaming(model, options):
    with pytest.raises(taut.InputError, match=next(iter(options))):
        model.stream("a", **options)


def test_an_empty_prompt_starts_from_bos(model):
    assert model.generate("", max_tokens=8) == model.generate("<s>", max_tokens=8)


def test_nan_logits_are_an_error_not_text(original, copy):
    folder = copy(original)
    tiny.edit_tensors(folder, lambda tensors: tensors["model.norm.weight"][3].fill_(np.nan))
    with pytest.raises(taut.ModelError, match="nan"):
        taut.load(folder).generate("a")


@pytest.mark.parametrize("schema", [{}, True])
def test_an_empty_schema_allows_any_json(model, monkeypatch, schema):
    """The model would write the text to its end, but the schema lets nothing follow a whole value."""
    wanted, forward = model.encode("a[1, null] and so on"), model._engine.forward

    def prefer_wanted(feed):
        logits = forward(feed)
        logits[0, wanted[len(feed.sequence.tokens)]] += 50
        return logits

    monkeypatch.setattr(model._engine, "forward", prefer_wanted)
    reply = model.stream("a", json_schema=schema)
    assert ("".join(reply), reply.finish_reason) == ("[1, null]", "stop")


@pytest.mark.parametrize(
    "schema", [False, '{"type": "object"}', {"const": {1}}, {"const": np.nan}, {"const": "\ud800"}, {"type": "thing"}]
)
def test_a_bad_schema_is_named_before_any_streaming(model, schema):
    with pytest.raises(taut.InputError, match="json_schema"):
        model.stream("a", json_schema=schema)


def test_json_that_is_cut_short_gives_a_warning(model):
    with pytest.warns(taut.TautWarning, match="before its JSON was complete") as caught:
        assert model.generate("a", json_schema={"const": [1, 2]}, max_tokens=2) == "[1"
    assert caught[0].filename == __file__
