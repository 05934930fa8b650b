"""Text as people have it: each format and layout, the sample of a long file, and what is said of the rest."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import tokenizers
import transformers
from tiny import PROSE

import taut
from taut.lm.calibration.chunks import chunks_of, cut_chunks
from taut.lm.calibration.sampled_text import OWN_TEXT
from taut.lm.compression.effort import EFFORTS
from taut.lm.compression.texts import Texts
from taut.lm.documents import reading, tokens
from taut.lm.documents.reading import read_documents
from taut.lm.measure.evaluation import read_chunks
from taut.lm.models.source import open_source
from taut.lm.text.tokenizer import Tokenizer
from taut.nn.samples import read_samples

TEXTS = ['Café, "one"; two', "over\ntwo lines\t\N{GRINNING FACE}", "x" * 200_000]
ROWS = [{"text": text} for text in TEXTS]
CHAT = [{"role": "user", "content": "Add these.\n\n1, 2"}, {"role": "assistant", "content": "3"}]
FORMATS = ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.jsonl.gz", "a.json.bz2", "a.CSV.xz"]


def write(path, rows, encoding="utf-8", delimiter=None):
    endings = [ending.lower() for ending in path.suffixes]
    if endings == [".parquet"]:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    if endings[0] in (".csv", ".tsv"):
        table = csv.writer(text := io.StringIO(), delimiter=delimiter or {".csv": ",", ".tsv": "\t"}[endings[0]])
        table.writerow(rows[0])
        table.writerows([json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows)
        content = text.getvalue()
    else:
        content = json.dumps(rows, indent=1) if endings[0] == ".json" else "\n".join(map(json.dumps, rows))
    pack = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}.get(endings[-1], bytes)
    path.write_bytes(pack(content.encode(encoding)))
    return path


@pytest.fixture(scope="module")
def tokenizer(original):
    return Tokenizer(original, tiny.VOCABULARY)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_texts(tmp_path, name, encoding):
    assert read_documents(write(tmp_path / name, ROWS, encoding)) == TEXTS


@pytest.mark.parametrize(
    "content",
    ['["a", "b"]', '{\n "text": "a"\n}\n{\n "text": "b"\n}', '[{"text": "a", "id": 18446744073709551616}, "b"]'],
)
def test_other_shapes_of_json(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    assert read_documents(tmp_path / "a.json") == ["a", "b"]


def test_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, b'[{"text": "a"}, {"text": "b"}]')
    os.close(writer)
    assert read_documents(Path(f"/dev/fd/{reader}")) == ["a", "b"]
    os.close(reader)


@pytest.mark.parametrize("name", FORMATS[:5])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"conversations": [{"from": "Human", "value": CHAT[0]["content"]}, {"from": "gpt", "value": "3"}]},
        {"prompt": CHAT[0]["content"], "completion": "3"},
        {"prompt": CHAT[0]["content"], "response": 3},
        {"instruction": "Add these.", "input": "1, 2", "output": "3"},
        {"instruction": CHAT[0]["content"], "input": "", "output": "3"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_conversations_get_the_ids_that_transformers_gives(original, tokenizer, tmp_path, name, record):
    reference = transformers.AutoTokenizer.from_pretrained(original)
    expected = reference.apply_chat_template(CHAT, return_dict=False)
    assert chunks_of(read_documents(write(tmp_path / name, [record] * 2)), tokenizer, 512) == [expected * 2]


def test_a_message_cannot_end_its_turn_and_bos_is_not_doubled(tmp_path):
    tiny.save_tokenizer(tmp_path, adds_bos=True, template="{{ bos_token }}" + tiny.TEMPLATE)
    file = write(tmp_path / "a.jsonl", [{"prompt": "a<end>b", "completion": "c"}])
    (chunk,) = chunks_of(read_documents(file), Tokenizer(tmp_path, tiny.VOCABULARY), 512)
    assert (chunk[0], chunk.count(tiny.BOS), chunk.count(tiny.END_OF_TURN)) == (tiny.BOS, 1, 2)


def test_tools_reach_the_template_and_a_rejected_conversation_is_named(tmp_path):
    tiny.save_tokenizer(tmp_path, template=tiny.TOOLS_TEMPLATE)
    tokenizer = Tokenizer(tmp_path, tiny.VOCABULARY)
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    good = {"system": "Hi", "messages": [CHAT[0], call], "tools": [{"type": "function", "function": {"name": "f"}}]}
    bad = {"messages": [CHAT[0], {"role": "system", "content": "late"}]}
    with pytest.warns(taut.TautWarning, match=r"a\.jsonl, line 2 .*system message must be first"):
        (chunk,) = chunks_of(read_documents(write(tmp_path / "a.jsonl", [good, bad])), tokenizer, 512)
    assert tokenizer.decode(chunk).startswith("[tool]f\n[system]Hi")
    assert '"arguments": {"x": 1}' in tokenizer.decode(chunk)
    with pytest.raises(taut.InputError, match="line 1"):
        chunks_of(read_documents(write(tmp_path / "a.jsonl", [bad])), tokenizer, 512)


def test_without_a_template_conversations_are_plain_text(tmp_path):
    tiny.save_tokenizer(tmp_path, template=None)
    tokenizer = Tokenizer(tmp_path, tiny.VOCABULARY)
    with pytest.warns(taut.TautWarning, match="no chat template"):
        (chunk,) = chunks_of(read_documents(write(tmp_path / "a.jsonl", [{"messages": CHAT}])), tokenizer, 512)
    assert tokenizer.decode(chunk) == "Add these.\n\n1, 2\n\n3"


@pytest.mark.parametrize(("name", "place"), [("a.jsonl", "line 2"), ("a.csv", "line 3"), ("a.parquet", "row 2")])
def test_unused_columns_and_empty_rows_are_named(tmp_path, name, place):
    with pytest.warns(taut.TautWarning) as said:
        found = read_documents(write(tmp_path / name, [{"url": "u", "text": "a"}, {"url": "v", "text": None}]))
    assert found == ["a"]
    assert str(said[0].message).endswith("reads 'text' and not: 'url'.")
    assert str(said[1].message).endswith(f"{name}, {place}.")


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "a.csv").write_text('My export;\r\n\r\nQuestion ;Answer;\r\n"a;b";c, d;\r\n;;\r\n', "utf-8-sig")
    with pytest.warns(taut.TautWarning, match=r"above the header: .*a\.csv, line 1\.$"):
        assert [chat.as_text() for chat in read_documents(tmp_path / "a.csv")] == ["a;b\n\nc, d"]


def test_a_tsv_file_of_one_column_may_hold_commas(tmp_path):
    assert read_documents(write(tmp_path / "a.tsv", [{"text": "a, b; c"}])) == ["a, b; c"]


def test_quotes_are_text_in_a_tsv_file_that_quotes_no_cell(tmp_path):
    texts = ['"Yes"', '"Well," she said.', '"It goes on', "here."]
    (tmp_path / "a.tsv").write_text("\n".join(["text", *texts]))
    assert read_documents(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize("packed", ["messages", "calls"])
def test_parquet_may_hold_each_message_call_and_tool_as_json(tmp_path, packed):
    """The datasets library stores them so when their fields differ."""
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    message, tool = {"role": "assistant", "content": "", "tool_calls": [call]}, {"function": {"name": "add"}}
    stored = json.dumps(message) if packed == "messages" else message | {"tool_calls": [json.dumps(call)]}
    (chat,) = read_documents(write(tmp_path / "a.parquet", [{"messages": [stored], "tools": [json.dumps(tool)]}]))
    assert chat.unpack() == ([message], [tool])


@pytest.mark.parametrize("content", ['{"a": "b"}\n{"a": "c"}\n', '{\n "a": "b"\n}', '[\n {"a": "b"}\n]', "[1, 2]"])
def test_json_in_no_known_layout_is_scored_on_as_plain_text(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    with pytest.warns(taut.TautWarning, match=r"as plain text.*a\.json"):
        assert reading.read_first_documents(tmp_path / "a.json", 100) == [content]
    assert reading.read_first_documents(write(tmp_path / "a.json", [{"text": "b"}]), 100) == ["b"]


def test_tables_without_a_known_column(tmp_path):
    (tmp_path / "a.csv").write_text(content := "sentence,kind\nWhy?,question\n")
    with pytest.warns(taut.TautWarning, match="whole as plain text.*sentence,kind"):
        assert read_documents(tmp_path / "a.csv") == [content]
    assert read_documents(write(tmp_path / "a.parquet", [{"sentence": "a"}])) == ["a"]
    with pytest.raises(taut.InputError, match=r"Parquet.*'title', 'body'"):
        read_documents(write(tmp_path / "a.parquet", [{"title": "a", "body": "b"}]))


def test_a_folder_is_read_in_order_and_what_is_skipped_is_named(tmp_path):
    for name in ("sub", ".git"):
        (tmp_path / name).mkdir()
    files = {"b.md": b"b", "a.txt": b"a", ".git/HEAD": b"no", "c.png": b"\x89PNG\0", "info.json": b'{"rows": 1}'}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    write(tmp_path / "sub/c.jsonl.gz", [{"text": "c"}])
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.warns(taut.TautWarning, match=r"\.git \(hidden.*c\.png.*info\.json.*loop.*pipe"):
        assert read_documents(tmp_path) == ["a", "b", "c"]
    (tmp_path / "sub/d.jsonl").write_text('{"text": "d"}\n{"te')
    with pytest.raises(taut.InputError, match=r"d\.jsonl, line 2"):
        read_documents(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(taut.InputError, match="holds no text"):
        read_documents(tmp_path / "empty")


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.txt", b"a\nb\ncaf\xe9", "line 3.*UTF-8.*0xe9"),
        ("a.txt", "ab".encode("utf-16")[:-1], "damaged"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "a\\ud83d"}', "line 3.*surrogate"),
        ("a.json", b'[{"text": "a"}, {"text": "a\\ud83d b"}]', "item 2.*surrogate"),
        ("a.json", b'[{"text": "a"}, {"text": "a\\ude00 b"}]', "item 2.*surrogate"),
        ("a.jsonl", b'{"prompt": "a"}\n{"messages": [{"role": "user", "content": "\\ud83d"}]}', "line 2.*surrogate"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1.*expected a string"),
        ("a.jsonl", b'{"messages": "hi"}', "line 1.*list of messages"),
        ("a.jsonl", b'{"messages": [{"role": "user", "says": "a"}]}', "line 1.*says"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "line 1.*image"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"},\n{"text" "c"}]', "line 3.*item 3"),
        ("a.json", b'[{"text": "a"},\n{"text": "b', "line 2, item 2.*Unterminated"),
        ("a.json", b'[{"text": "a"}, 5]', "item 2, is 5"),
        ("a.json", b'{"data": [{"text": "a"}]}', "'data'"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2.*expected ','"),
        ("a.csv", b"text\na\nb, c\n", "line 3.*2 cells"),
        ("a.csv", b'text\na\n"b\nc\n', "line 3.*not a valid row"),
        ("a.csv", b"text,Text\na,b\n", "several columns"),
        ("a.txt.gz", gzip.compress(PROSE.encode())[:-20], "ended before"),
        ("a.txt.gz", b"plain", "Not a gzipped"),
        ("a.parquet", b"PAR1 and no more", "as Parquet"),
        ("a.zip", b"PK\3\4\0\0", "CSV, TSV or Parquet"),
    ],
)
def test_an_error_names_the_file_and_the_place(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(taut.InputError, match=f"{name}.*{complaint}"):
        read_documents(tmp_path / name)


@pytest.mark.parametrize("name", ["a.txt", *FORMATS[:3], "a.parquet"])
def test_a_long_file_is_sampled_evenly_in_bounded_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reading, "_MOST_CHARACTERS", 400_000)
    monkeypatch.setattr("taut.store.text._PEEKED_CHARACTERS", 10_000)
    rows = [{"text": f"<{number}> " + "word " * 400} for number in range(5000)]
    if name == "a.txt":
        (tmp_path / name).write_text("".join(row["text"] for row in rows))
    else:
        write(tmp_path / name, rows)
    first = read_documents(tmp_path / name)
    tracemalloc.start()
    again, peak = read_documents(tmp_path / name), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert again == first
    assert peak < 3_000_000  # Of 10,000,000 characters.
    numbers = [int(word[1:-1]) for word in " ".join(first).split() if word[0] + word[-1] == "<>"]
    assert numbers == sorted(set(numbers))
    counts = np.histogram(numbers, bins=4, range=(0, 5000))[0]
    assert counts.min() > 0.7 * counts.max()


@pytest.mark.parametrize("kind", ["bytes", "words", "whole text"])
def test_encoding_in_batches_gives_the_tokens_of_the_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tokens, "_BATCH_CHARACTERS", 300)
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "bytes":
        trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:  # As in Llama 2, tokens of the whole text may span several words.
        trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=kind == "words")
    documents = [PROSE, "", "  indented\n\n\n" + "z" * 900, PROSE[::-1]]
    trained.train_from_iterator(documents, tokenizers.trainers.BpeTrainer(vocab_size=120, show_progress=False))
    trained.save(str(tmp_path / "tokenizer.json"))
    expected = cut_chunks(trained.encode("\n\n".join(documents)).ids, [], 16)
    assert chunks_of(documents, Tokenizer(tmp_path, 120), 16) == expected


def test_a_text_that_repeats_itself_is_not_scored_on_what_was_fitted(original, tmp_path):
    source, file = open_source(original), tmp_path / "a.txt"
    assert Texts(source, {}, file, [PROSE[:160] * 20], EFFORTS["normal"]).held_out.origin == OWN_TEXT
    texts = Texts(source, {}, file, [PROSE[:160] * 19 + PROSE[160:320]], EFFORTS["normal"])
    assert (texts.held_out.origin, len(texts.held_out.chunks)) == ("a.txt", 1)


def test_scoring_and_compressing_take_a_data_set(original, tmp_path):
    source, lines = open_source(original), PROSE.splitlines()
    (tmp_path / "a.txt").write_text("\n\n".join(lines))
    table = write(tmp_path / "a.parquet", [{"text": line} for line in lines])
    assert read_chunks(source, source, table, 3) == read_chunks(source, source, tmp_path / "a.txt", 3)
    chats = write(tmp_path / "chat.jsonl.gz", [{"prompt": line, "completion": line} for line in lines])
    assert tiny.END_OF_TURN in read_chunks(source, source, chats, 1)[0]
    report = taut.compress(original, tmp_path / "out", calibration=chats, threads=1)
    total = sum(2 * len(line) + len("[user]_\n[assistant]_\n") for line in lines)
    assert (report.held_out, report.calibration_tokens) == ("chat.jsonl.gz", (total // 160 - 4) * 160)


def test_a_pytorch_module_gets_conversations_through_its_template(original, tokenizer, tmp_path):
    file = write(tmp_path / "a.parquet", [{"messages": CHAT}] * 10)
    samples = read_samples(tiny.build(), original, file)
    assert [tuple(sample["input_ids"].shape) for sample in samples] == [(1, 128)] * 2
    assert tokenizer.decode(samples[0]["input_ids"][0].tolist()).startswith("[user]Add these.")


def test_images_that_are_not_read_are_named(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("a.png", "b.tiff", "labels.csv"):
        (tmp_path / name).touch()
    with pytest.raises(taut.TautWarning, match=r"and not: b\.tiff; more\.$"):
        read_samples(SimpleNamespace(main_input_name="pixel_values"), tmp_path, tmp_path)
