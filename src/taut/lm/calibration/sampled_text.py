"""Sample calibration text from the model itself."""

import contextlib
from collections.abc import Callable

import numpy as np

from taut.errors import InputError
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.sampling import Sampler, Sampling
from taut.lm.text.chat import ChatTemplate
from taut.lm.text.tokenizer import Tokenizer

OWN_TEXT = "the model's own text"  # Reports give this as the origin of sampled text.
_KV_CACHE_BYTES = 2_000_000_000


def openings(
    count: int, vocabulary: int, tokenizer: Tokenizer | None, template: ChatTemplate | None
) -> list[list[int]]:
    """Return the first tokens of `count` texts.

    A random first token gives each text its own subject. Every fourth text of a chat model is a conversation.
    """
    start = tokenizer.opening if tokenizer else []
    conversation = []
    if tokenizer and template:
        with contextlib.suppress(InputError):
            before_content = template.render([{"role": "user", "content": "\0"}]).partition("\0")[0]
            conversation = tokenizer.encode(before_content, add_special_tokens=False)
    firsts = np.random.default_rng(0).integers(vocabulary, size=count).tolist()
    return [conversation if conversation and index % 4 == 3 else [*start, first] for index, first in enumerate(firsts)]


def sample_texts(
    engine: Engine, starts: list[list[int]], size: int, advance: Callable[[float], None], room: int = _KV_CACHE_BYTES
) -> list[list[int]]:
    """Continue the texts at temperature 1, in batches, until each has `size` tokens.

    A batch's state takes at most `room` bytes. The size of the batches does not change the texts.
    """
    texts = [start[: size // 2] for start in starts]
    advance(0.0)
    samplers = [Sampler(Sampling(temperature=1.0, seed=index)) for index in range(len(texts))]
    batch_size = max(1, min(_KV_CACHE_BYTES, room) // engine.bytes_for(size))
    for batch in np.array_split(np.arange(len(texts)), -(-len(texts) // batch_size)):
        sequences = {index: engine.new_sequence() for index in batch.tolist()}
        while sequences:
            feeds = [Feed(sequence, texts[index][len(sequence.tokens) :]) for index, sequence in sequences.items()]
            for index, logits in zip(sequences, engine.forward(*feeds), strict=True):
                texts[index].append(samplers[index].choose(logits, ()))
            sequences = {index: sequence for index, sequence in sequences.items() if len(texts[index]) < size}
            del feeds  # Frees the pages of the finished texts.
            advance(sum(map(len, texts)) / (size * len(texts)))
    return texts
