"""Keep a message's content as text, even where it spells a token that the chat template uses for structure.

Before the template runs, the first character of each such token in the content is replaced by a secret number. So the
tokens that are still spelt out afterwards are the template's own, and only those are encoded as tokens.
"""

import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import groupby
from typing import Any

from taut.lm.text.tokenizer import Tokenizer

# Digits pass through a template's filters unchanged, and no client ever sees these.
_ESCAPE, _ALIAS = (str(10**19 + secrets.randbelow(9 * 10**19)) for _ in range(2))
_ESCAPED = re.compile(_ESCAPE + r"(\d{7})")


def any_of(words: Iterable[str]) -> str:
    """Return a pattern for the longest of the words. As a prefix tree, it is equally fast for any number of them."""
    words = sorted(set(words))
    if len(words) < 2:
        return re.escape(words[0]) if words else "(?!)"
    groups = groupby(filter(None, words), key=lambda word: word[0])
    branches = "|".join(re.escape(first) + any_of(word[1:] for word in group) for first, group in groups)
    return f"(?:{branches})" + "?" * ("" in words)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value


def escaper(tokens: Collection[str]) -> Callable[[str], str]:
    pattern = re.compile(f"(?={any_of(tokens)}).", re.DOTALL)  # One token may begin inside another.
    return lambda text: pattern.sub(lambda found: f"{_ESCAPE}{ord(found[0]):07}", text)


def unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1])), text)


class EscapedEncoder:
    """An encoder for text in which some occurrences of `tokens` are escaped."""

    def __init__(self, tokenizer: Tokenizer, tokens: Collection[str]) -> None:
        self._tokenizer, self._pattern = tokenizer, re.compile(any_of(tokens))
        self._aliases = {token: f"{_ALIAS}{tokenizer.added_tokens[token]:08}" for token in tokens}
        self._ids = {tokenizer.added_tokens[token] for token in tokens}
        self._lock = threading.Lock()
        self._renamed: Tokenizer | None = None

    def encode(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            ids = self._tokenizer.encode(text, add_special_tokens=False)
            # A normalizer can make a token of other characters, such as full-width ones.
            if sum(map(self._ids.__contains__, ids)) <= len(self._pattern.findall(text)):
                return ids
        # Encoding the stretches between tokens one by one would change how spaces next to the tokens are treated.
        with self._lock:
            self._renamed = self._renamed or self._tokenizer.renamed(self._aliases)
        aliased = self._pattern.sub(lambda found: self._aliases[found[0]], text)
        return self._renamed.encode(unescaped(aliased), add_special_tokens=False)
