"""Supply calibration text for a model that is too large to sample its own.

Sampling reads the whole model for each token, which from a disk would take longer than all the rest.
"""

from pathlib import Path

from taut.lm.calibration.chunks import chunks_of
from taut.lm.documents.reading import read_documents, spread
from taut.lm.text.tokenizer import Tokenizer

BUILT_IN_TEXT = "taut's built-in text"  # Reports give this as its origin.
_FOLDER = Path(__file__).with_name("built_in")  # A language model wrote this text, for taut.


def built_in_chunks(tokenizer: Tokenizer, size: int, held_out: int, fitting: int, *, chats: bool) -> list[list[int]]:
    """Return `held_out` chunks from all over the text, and then up to `fitting` of the others."""
    documents = [each if chats or isinstance(each, str) else each.as_text() for each in read_documents(_FOLDER)]
    chunks = chunks_of(documents, tokenizer, size)
    spare = spread(chunks[1:], held_out)
    return spare + spread([chunk for chunk in chunks if chunk not in spare], fitting)
