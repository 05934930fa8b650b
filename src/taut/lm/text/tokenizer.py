"""Turn text into token ids and back, exactly as the model's tokenizer.json says."""

import copy
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import tokenizers

from taut.errors import InputError, ModelError
from taut.store.text import FETCH_AGAIN, read_object, read_text

_PIECE_CHARACTERS = 16_384  # Encoding a piece of this length takes a few milliseconds and megabytes.


def has_tokenizer(folder: Path) -> bool:
    """Return False for a bare set of weights. A folder with only some of a tokenizer's files has a damaged one."""
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as problem:
        raise InputError(f"The text is not valid Unicode at character {problem.start}. Give it as UTF-8.") from None


class Tokenizer:
    def __init__(self, folder: Path, vocabulary: int) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise ModelError(
                f"{path} is missing, and taut needs it to work with text. {FETCH_AGAIN} If the model has only an older "
                "tokenizer, load and save that with transformers' AutoTokenizer. If it has only Mistral's tekken.json, "
                "use a GGUF file of the model."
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
        listed = {key: value for key, value in named.items() if key.endswith("_token")}
        for group in ("model_specific_special_tokens", "extra_special_tokens"):
            listed |= named[group] if isinstance(named.get(group), dict) else {}
        self.special_tokens: dict[str, str] = {}  # The keys are the names that a chat template uses.
        for key, value in listed.items():
            match value:
                case str(content) | {"content": str(content)}:
                    self.special_tokens[key] = content

    def _add_declared_tokens(self) -> None:
        """Add the tokens that some models list only in tokenizer_config.json."""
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
        ids = self._ids(text, add_special_tokens)
        if ids and (largest := max(ids)) >= self._vocabulary:
            raise InputError(
                f"The text uses the token {self._tokenizer.id_to_token(largest)!r} (id {largest}), but the model has "
                f"embeddings for only {self._vocabulary} tokens. Remove it from the text, or resize the embedding."
            )
        return ids

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        _check_unicode(text)
        try:
            if len(text) > _PIECE_CHARACTERS:  # Only the batch methods let other threads run meanwhile.
                return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as problem:
            raise InputError(f"The model's tokenizer cannot encode the text ({problem}). Change the text.") from None

    def is_far_longer(self, text: str, tokens: int) -> bool:
        """Return whether the text clearly has more than this many tokens. It is encoded only as far as needed."""
        _check_unicode(text)
        if len(text) <= 8 * _PIECE_CHARACTERS:
            return False
        for start in range(0, len(text), _PIECE_CHARACTERS):
            tokens -= len(self._ids(text[start : start + _PIECE_CHARACTERS], False)) - 32  # A cut may add a few.
            if tokens < 0:
                return True
        return False

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """Return the tokens that are matched whole, before the rest of a text is split."""
        return {token.content: number for number, token in self._tokenizer.get_added_tokens_decoder().items()}

    @cached_property
    def hidden_tokens(self) -> dict[int, str]:
        """Return the special tokens, which `decode` leaves out."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    def renamed(self, names: Mapping[str, str]) -> "Tokenizer":
        """Return a copy in which these added tokens are spelt differently, and keep their ids."""
        spec = json.loads(self.as_json())
        for token in spec["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        model = spec["model"]
        if isinstance(model["vocab"], list):
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
            model["unk_token"] = names.get(model.get("unk_token"), model.get("unk_token"))
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
        other = copy.copy(self)
        other._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return other

    def decode(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        """Return the text of these ids. Ids that only pad the embedding give none, nor do special tokens by default."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not with_special))

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def as_json(self) -> str:
        return str(self._tokenizer.to_str())

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        """Return whether each token of `other` has the same id here.

        Special tokens are ignored, since a base model and its chat model often name them differently.
        """
        mine, theirs = (side._tokenizer.get_vocab(with_added_tokens=False) for side in (self, other))
        special = {*self._tokenizer.get_added_tokens_decoder(), *other._tokenizer.get_added_tokens_decoder()}
        return all(mine.get(token) == number for token, number in theirs.items() if number not in special)

    def token_id(self, role: str) -> int | None:
        content = self.special_tokens.get(f"{role}_token")
        return None if content is None else self._tokenizer.token_to_id(content)

    @property
    def opening(self) -> list[int]:
        """Return the tokens that the tokenizer puts before every text: its BOS, or none."""
        encoding = self._tokenizer.encode("")
        return [token for token in encoding.ids[:1] if token == self.token_id("bos") or self.token_id("bos") is None]
