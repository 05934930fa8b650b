"""Text to token ids and back, exactly as the model's tokenizer.json says."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from taut.errors import InputError, ModelError
from taut.store.text import FETCH_AGAIN, read_object, read_text

_SPECIAL_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def has_tokenizer(folder: Path) -> bool:
    """False for a bare set of weights; a folder with only some of a tokenizer's files is a damaged one."""
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))


class Tokenizer:
    def __init__(self, folder: Path, vocabulary: int) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise ModelError(
                f"{path} is missing, and taut needs it to work with text. {FETCH_AGAIN} If the model has only an older "
                "tokenizer, load and save that with transformers' AutoTokenizer."
            )
        text = read_text(path, ModelError)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as problem:  # The library raises nothing narrower.
            raise ModelError(f"{path} is not a valid tokenizer ({problem}). {FETCH_AGAIN}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._vocabulary = vocabulary
        self.folder = folder
        self.settings = read_object(folder / "tokenizer_config.json", optional=True)
        self._add_declared_tokens()
        named = read_object(folder / "special_tokens_map.json", optional=True) | {
            key: value for key, value in self.settings.items() if value is not None
        }
        self.special_tokens: dict[str, str] = {}
        for key in (f"{role}_token" for role in _SPECIAL_ROLES):
            match named.get(key):
                case str(content) | {"content": str(content)}:
                    self.special_tokens[key] = content

    def _add_declared_tokens(self) -> None:
        """Some models list their newest tokens only in tokenizer_config.json."""
        declared = self.settings.get("added_tokens_decoder")
        while isinstance(declared, dict):
            match declared.get(str(self._tokenizer.get_vocab_size())):
                case {"content": str(content), **entry} if content and self._tokenizer.token_to_id(content) is None:
                    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
                    token = tokenizers.AddedToken(content, **{flag: bool(entry.get(flag)) for flag in flags})
                    self._tokenizer.add_tokens([token])
                case _:
                    return

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as problem:
            raise InputError(f"The text is not valid Unicode at character {problem.start}. Give it as UTF-8.") from None
        try:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as problem:
            raise InputError(f"The model's tokenizer cannot encode the text ({problem}). Change the text.") from None
        if ids and (largest := max(ids)) >= self._vocabulary:
            raise InputError(
                f"The text uses the token {self._tokenizer.id_to_token(largest)!r} (id {largest}), but the model has "
                f"embeddings for only {self._vocabulary} tokens. Remove it from the text, or resize the embedding."
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and ids that only pad the embedding, give no text."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def as_json(self) -> str:
        return str(self._tokenizer.to_str())

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        """Special tokens aside, which a base model and its chat model often name differently."""
        mine, theirs = (side._tokenizer.get_vocab(with_added_tokens=False) for side in (self, other))
        special = {*self._tokenizer.get_added_tokens_decoder(), *other._tokenizer.get_added_tokens_decoder()}
        return all(mine.get(token) == number for token, number in theirs.items() if number not in special)

    def token_id(self, role: str) -> int | None:
        content = self.special_tokens.get(f"{role}_token")
        return None if content is None else self._tokenizer.token_to_id(content)

    @property
    def opening(self) -> list[int]:
        """What the tokenizer puts before every text: its BOS, or nothing."""
        encoding = self._tokenizer.encode("")
        return [token for token in encoding.ids[:1] if token == self.token_id("bos") or self.token_id("bos") is None]
