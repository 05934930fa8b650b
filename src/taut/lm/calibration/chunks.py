"""Cut text into chunks of tokens, as llama.cpp's llama-perplexity does."""

from typing import TYPE_CHECKING

from taut.lm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from taut.lm.documents.records import Document

CHUNK_TOKENS = 512


def cut_chunks(tokens: list[int], opening: list[int], size: int) -> list[list[int]]:
    """Return the whole chunks. A model that expects a BOS token gets one in place of each chunk's first token."""
    tokens = opening + tokens
    return [opening + tokens[start + len(opening) : start + size] for start in range(0, len(tokens) - size + 1, size)]


def without_middle(tokens: list[int], most: int) -> list[int]:
    """Shorten a prompt by dropping what follows its first token, which in a chat is the template's system prompt."""
    return tokens[:1] + tokens[max(1, len(tokens) - most + 1) :]


def chunks_of(documents: "list[Document]", tokenizer: Tokenizer, size: int) -> list[list[int]]:
    """Encode the documents and cut them into chunks. A text shorter than `size` gives one short chunk."""
    from taut.lm.documents.tokens import encode_documents, template_for  # Running a model must not wait for this.

    if not (tokens := encode_documents(documents, tokenizer, template_for(documents, tokenizer))):
        return []
    return cut_chunks(tokens, tokenizer.opening, size) or [tokenizer.opening + tokens]
