"""Text to calibrate on, and other text to score on: from a file, or written by the model itself."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from taut.errors import InputError
from taut.lm.chat import ChatTemplate
from taut.lm.engine import Engine, Feed
from taut.lm.evaluation import cut_chunks
from taut.lm.sampling import Sampler, Sampling
from taut.lm.tokenizer import Tokenizer
from taut.store.text import read_text

_WRITING_CACHE_BYTES = 2_000_000_000
_MOST_CHARACTERS = 4_000_000  # A longer file is sampled evenly before it is tokenized.


def read_documents(path: Path) -> list[str]:
    """The `text` fields of a JSON Lines file, or all of a plain one."""
    text = read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty. Give some text, or leave out the calibration file.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not isinstance(_parse(lines[0][1]), dict):
        return [text]
    documents = []
    for number, line in lines:
        match _parse(line):
            case {"text": str(document)}:
                documents.append(document)
            case _:
                raise InputError(
                    f'{path}, line {number}, is {line!r:.60}; expected one JSON object a line, like {{"text": "..."}}. '
                    "Correct the line, or give plain text."
                )
    return documents


def _parse(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def chunks_of(documents: list[str], tokenizer: Tokenizer, size: int) -> list[list[int]]:
    """A text shorter than one chunk is a single short one."""
    text = "\n\n".join(documents)
    if len(text) > _MOST_CHARACTERS:
        starts = range(0, len(text), len(text) // 100)[:100]
        text = "\n\n".join(text[start : start + _MOST_CHARACTERS // 100] for start in starts)
    tokens = tokenizer.encode(text, add_special_tokens=False) if text.strip() else []
    if not tokens:
        return []
    return cut_chunks(tokens, tokenizer.opening, size) or [tokenizer.opening + tokens]


def spread(chunks: list[list[int]], count: int) -> list[list[int]]:
    """At most `count`, evenly from first to last."""
    count = min(count, len(chunks))
    return [chunks[index * len(chunks) // count] for index in range(count)]


def openings(
    count: int, vocabulary: int, tokenizer: Tokenizer | None, template: ChatTemplate | None
) -> list[list[int]]:
    """A random first token gives each text its own subject. Every fourth text of a chat model is a conversation."""
    start = tokenizer.opening if tokenizer else []
    conversation = []
    if tokenizer and template:
        with contextlib.suppress(InputError):
            before_content = template.render([{"role": "user", "content": "\0"}]).partition("\0")[0]
            conversation = tokenizer.encode(before_content, add_special_tokens=False)
    firsts = np.random.default_rng(0).integers(vocabulary, size=count).tolist()
    return [conversation if conversation and index % 4 == 3 else [*start, first] for index, first in enumerate(firsts)]


def write_texts(
    engine: Engine, starts: list[list[int]], size: int, advance: Callable[[float], None]
) -> list[list[int]]:
    """Samples at temperature 1, many texts in a batch, until each has `size` tokens."""
    texts = [start[: size // 2] for start in starts]
    advance(0.0)
    samplers = [Sampler(Sampling(temperature=1.0, seed=index)) for index in range(len(texts))]
    fitting = max(1, _WRITING_CACHE_BYTES // engine.layout.bytes_for(size))
    for batch in np.array_split(np.arange(len(texts)), -(-len(texts) // fitting)):
        sequences = {index: engine.new_sequence() for index in batch.tolist()}
        while sequences:
            feeds = [Feed(sequence, texts[index][len(sequence.tokens) :]) for index, sequence in sequences.items()]
            for index, logits in zip(sequences, engine.forward(*feeds), strict=True):
                texts[index].append(samplers[index].choose(logits, ()))
            sequences = {index: sequence for index, sequence in sequences.items() if len(texts[index]) < size}
            del feeds  # Frees the pages of the finished texts.
            advance(sum(map(len, texts)) / (size * len(texts)))
    return texts
