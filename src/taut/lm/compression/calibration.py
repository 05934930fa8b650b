"""Text to calibrate on, and other text to score on: from a file, or written by the model itself."""

import contextlib
from collections.abc import Callable

import numpy as np

from taut.errors import InputError
from taut.lm.documents.reading import read_documents, spread
from taut.lm.documents.records import Document
from taut.lm.documents.tokens import encode_documents, template_for
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.sampling import Sampler, Sampling
from taut.lm.measure.evaluation import cut_chunks
from taut.lm.text.chat import ChatTemplate
from taut.lm.text.tokenizer import Tokenizer

__all__ = ["chunks_of", "openings", "read_documents", "spread", "write_texts"]

_WRITING_CACHE_BYTES = 2_000_000_000


def chunks_of(documents: list[Document], tokenizer: Tokenizer, size: int) -> list[list[int]]:
    """A text shorter than one chunk is a single short one."""
    if not (tokens := encode_documents(documents, tokenizer, template_for(documents, tokenizer))):
        return []
    return cut_chunks(tokens, tokenizer.opening, size) or [tokenizer.opening + tokens]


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
