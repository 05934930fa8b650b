"""A GGUF file's tokenizer, templates and sampling. benchmarks/gguf_tokenizers.py checks real vocabularies."""

import json
from pathlib import Path

import pytest
import tiny
import tokenizers
from gguf import TokenType
from gguf_files import edited, tiny_file

from taut.lm.generate.sampling import read_declared_sampling
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.reader import GgufFile
from taut.lm.models.gguf.splittings import SPLITTINGS
from taut.lm.models.gguf.tokenizer import Vocabulary
from taut.lm.models.source import open_source
from taut.lm.text.prompts import Prompts
from taut.lm.text.templates import read_template_texts

BYTES = [(f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)]
MARKS = [("<unk>", TokenType.UNKNOWN), ("<s>", TokenType.CONTROL), ("</s>", TokenType.CONTROL)]
ALPHABET = [(letter, TokenType.NORMAL) for letter in sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]


def vocabulary(tokens, name="", **keys):
    keys |= {"tokens": [text for text, _ in tokens], "token_type": [int(kind) for _, kind in tokens]}
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"general.name": name}
    return Vocabulary(Metadata(GgufFile(Path("model.gguf"), values, {}), "llama"), len(tokens))


def tokenizer(tokens, **keys):
    return tokenizers.Tokenizer.from_str(json.dumps(vocabulary(tokens, **keys).as_tokenizer()))


def normal(*texts):
    return [(text, TokenType.NORMAL) for text in texts]


def sentencepiece(scores, extra=(), **keys):
    tokens = [*MARKS, *BYTES, *extra, *normal("▁", "a", "b", "c", *scores)]
    return tokenizer(tokens, model="llama", scores=[scores.get(text, 0.0) for text, _ in tokens], **keys)


def test_sentencepiece_joins_the_best_scored_piece_first():
    assert sentencepiece({"ab": -1.0, "bc": -2.0}).encode("abc").tokens == ["<s>", "▁", "ab", "c"]
    assert sentencepiece({"ab": -2.0, "bc": -1.0}).encode("abc").tokens == ["<s>", "▁", "a", "bc"]
    pieces = sentencepiece({"▁a": -1.0})
    encoded = pieces.encode("a é</s>a")
    assert encoded.tokens == ["<s>", "▁a", "▁", "<0xC3>", "<0xA9>", "</s>", "▁a"]
    assert pieces.decode(encoded.ids) == "a é a"
    assert sentencepiece({}, add_space_prefix=False, add_bos_token=False).encode("a b").tokens == ["a", "▁", "b"]


def test_phi3s_tokens_swallow_the_spaces_after_them():
    extra = [("<|end|>", TokenType.CONTROL)]
    assert sentencepiece({}, extra, name="Phi 3").encode("<|end|>\na").tokens[2:] == ["▁", "<0x0A>", "a"]
    assert sentencepiece({}, extra, name="Phi-3 mini").encode("<|end|>\na").tokens[2:] == ["▁", "a"]


def test_gemma4_has_merges_of_pieces_and_always_a_bos():
    tokens = [*MARKS, *BYTES, *normal("▁", "a", "b", "ab", "▁a")]
    gemma = tokenizer(tokens, model="gemma4", merges=["▁ a", "a b"], bos_token_id=1, add_bos_token=False)
    assert gemma.encode("ab ab\n").tokens == ["<s>", "ab", "▁a", "b", "<0x0A>"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-2", "He|'s|ĠHeyYou|Ġ12345|!/|Ċ"),
        ("smollm", "He|'s|ĠHeyYou|Ġ|1|2|3|4|5|!/|Ċ"),
        ("qwen2", "He|'s|ĠHeyYou|Ġ|1|2|3|4|5|!/Ċ"),
        ("llama-bpe", "He|'s|ĠHeyYou|Ġ|123|45|!/Ċ"),
        ("tekken", "He|'s|ĠHey|You|Ġ|1|2|3|4|5|!/Ċ"),
        ("gpt-4o", "He's|ĠHey|You|Ġ|123|45|!/Ċ"),
        ("deepseek-v3", "He|'s|ĠHeyYou|Ġ|123|45|!/Ċ"),
    ],
)
def test_each_pre_tokenizer_cuts_text_in_its_own_way(name, expected):
    cutter = tokenizer(ALPHABET, model="gpt2", pre=name, merges=["a ."]).pre_tokenizer
    assert [piece for piece, _ in cutter.pre_tokenize_str("He's HeyYou 12345!/\n")] == expected.split("|")


def test_every_pre_tokenizer_loses_no_text():
    text = "  Ünï 日本語 ๓ 🙂\r\n\tx=1;  "
    for name in SPLITTINGS:
        own = tokenizer(ALPHABET, model="gpt2", pre=name, merges=["a ."])
        assert own.decode(own.encode(text).ids) == text, name


def test_special_user_defined_and_padding_tokens():
    tokens = [*ALPHABET, ("<|im_end|>", TokenType.NORMAL), ("<think>", TokenType.USER_DEFINED)]
    tokens += [("<|end|>", TokenType.CONTROL), ("[PAD259]", TokenType.UNUSED)]
    keys = {"model": "gpt2", "pre": "qwen2", "merges": ["a ."]}
    own = tokenizer(tokens, **keys)
    assert own.encode("<think><|im_end|><|end|>").ids == [257, 256, 258]
    assert (own.decode([257, 256, 258, 259]), own.get_vocab_size()) == ("<think>", 259)
    assert vocabulary(tokens, **keys, eos_token_id=5, eos_token_ids=[5, 7]).ends == [5, 7, 256, 258]
    harmony = [*tokens[:-1], ("<|return|>", TokenType.CONTROL)]
    assert vocabulary(harmony, **keys).ends == [256, 259]


def test_templates_bos_and_sampling_come_from_the_file(tmp_path, own_cache):
    source, file = tiny_file(tmp_path, num_hidden_layers=1)
    ours, theirs = Prompts(open_source(file)), Prompts(open_source(source))
    messages = [{"role": "user", "content": "Say <end> twice"}]
    assert ours.encode(ours.render(messages)) == theirs.encode(theirs.render(messages))
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template.tool_use": "<s>" + tiny.TOOLS_TEMPLATE}
    keys |= {
        "tokenizer.chat_template.../x": "{{ bos_token }}{{ messages }}",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    changed = open_source(edited(file, tmp_path / "changed.gguf", keys))
    with_bos = Prompts(changed)
    assert with_bos.encode(with_bos.render(messages)) == [tiny.BOS, *ours.encode(ours.render(messages))]
    assert with_bos.encode("a") == [tiny.BOS, *ours.encode("a")]
    assert read_template_texts(with_bos.tokenizer)["tool_use"][1] == "<s>" + tiny.TOOLS_TEMPLATE
    assert read_declared_sampling(changed.folder) == {"temperature": 0.6, "top_k": 20}
