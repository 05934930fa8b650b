"""Sample calibration text from the model itself, in a mix like real use: prose, chat, code, mathematics, languages."""

import contextlib
import itertools
import tomllib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from taut.errors import InputError
from taut.lm.calibration.chunks import without_middle
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.sampling import Sampler, Sampling
from taut.lm.text.chat import ChatTemplate
from taut.lm.text.tokenizer import Tokenizer

OWN_TEXT = "the model's own text"  # Reports give this as the origin of sampled text.
_KV_CACHE_BYTES = 2_000_000_000
# A text of "any" kind starts from a random token, which reaches what a model knows and the openings leave out. The
# length is a prime, so that texts taken at even steps still have every kind.
# Of the first eight texts, which are held out, every second one is scored.
_MIX = ["chat", "prose", "mathematics", "chat", "prose", "code", "any", "languages"]
_MIX += ["prose", "code", "chat", "languages", "prose"]
_TEXTS_A_CHUNK = 2  # Short texts cover more subjects, and more of them fit in a batch.
_HELD_OUT_OPENINGS = 2  # Only held-out texts get the first openings of each kind.
_OPENINGS_A_TEXT = 3  # A text that ends early goes on with another opening.
Openings = list[list[int]]


def openings(
    chunks: int, vocabulary: int, tokenizer: Tokenizer | None, template: ChatTemplate | None, held_out: int = 0
) -> list[Openings]:
    """Return the openings of each text that this many chunks need. The first `held_out` chunks share none."""
    written = tomllib.loads(Path(__file__).with_name("openings.toml").read_text(encoding="utf-8"))
    start, random = tokenizer.opening if tokenizer else [], np.random.default_rng(0)

    def encode(kind: str, number: int, is_held_out: bool) -> list[int]:
        if tokenizer and kind in written:
            own = written[kind][:_HELD_OUT_OPENINGS] if is_held_out else written[kind][_HELD_OUT_OPENINGS:]
            text = own[number % len(own)]
            with contextlib.suppress(InputError):
                if kind == "chat" and template:
                    return template.encode([{"role": "user", "content": text}])
                text = f"Question: {text}\nAnswer:" if kind == "chat" else text
                if tokens := tokenizer.encode(text, add_special_tokens=False):
                    return [*start, *tokens]
        return [*start, int(random.integers(vocabulary))]

    numbers = {kind: itertools.count() for kind in _MIX}
    texts = [(kind, next(numbers[kind])) for kind in itertools.islice(itertools.cycle(_MIX), chunks * _TEXTS_A_CHUNK)]
    return [
        [encode(kind, number - 5 * turn, at < held_out * _TEXTS_A_CHUNK) for turn in range(_OPENINGS_A_TEXT)]
        for at, (kind, number) in enumerate(texts)
    ]


def sample_chunks(
    engine: Engine,
    starts: list[Openings],
    ends: Collection[int],
    size: int,
    advance: Callable[[float], None],
    room: int = _KV_CACHE_BYTES,
) -> list[list[int]]:
    """Continue the openings at temperature 1, in batches, and join the texts into chunks of `size` tokens.

    `ends` are the tokens that end a text. A batch's state takes at most `room` bytes, which does not change the texts.
    """
    length = -(-size // _TEXTS_A_CHUNK)
    waiting: list[Iterator[list[int]]] = [(without_middle(opening, length // 2) for opening in own) for own in starts]
    texts = [next(own) for own in waiting]
    advance(0.0)
    samplers = [Sampler(Sampling(temperature=1.0, seed=index)) for index in range(len(texts))]
    batch_size = max(1, min(_KV_CACHE_BYTES, room) // engine.bytes_for(length))
    for batch in np.array_split(np.arange(len(texts)), -(-len(texts) // batch_size)):
        sequences = {index: engine.new_sequence() for index in batch.tolist()}
        while sequences:
            feeds = [Feed(sequence, texts[index][len(sequence.tokens) :]) for index, sequence in sequences.items()]
            for index, logits in zip(sequences, engine.forward(*feeds), strict=True):
                token = samplers[index].choose(logits, ())
                texts[index] = [*texts[index], token, *(next(waiting[index], []) if token in ends else [])][:length]
            sequences = {index: sequence for index, sequence in sequences.items() if len(texts[index]) < length}
            del feeds  # Frees the pages of the finished texts.
            advance(sum(map(len, texts)) / (length * len(texts)))
    joined = (itertools.chain(*texts[at : at + _TEXTS_A_CHUNK]) for at in range(0, len(texts), _TEXTS_A_CHUNK))
    return [[*tokens][:size] for tokens in joined]
