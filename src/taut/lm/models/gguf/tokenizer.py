"""Turn a GGUF file's vocabulary into a tokenizer.json."""

import re
from typing import Any

from gguf import TokenType

from taut.errors import ModelError
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.splittings import SPLITTINGS

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
KEYS = "tokenizer.ggml."
_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
# A file names at most three end tokens, and often only one. Other programs know the rest by their text.
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>"),
    *("<turn|>", "<|tool_response>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<EOT>"),
    f"<\N{FULLWIDTH VERTICAL LINE}end{SPACE}of{SPACE}sentence\N{FULLWIDTH VERTICAL LINE}>",
)
_MOST_PIECE_CHARACTERS = 512  # Finding a piece's merges takes time in the square of its length.


class Vocabulary:
    """These are a file's tokens, and those among them that have a role."""

    def __init__(self, file: Metadata, size: int) -> None:
        """Read at most `size` tokens. Some files list more than their embedding has rows."""
        self._file = file
        self.kind = file.choice(f"{KEYS}model", ["gpt2", "llama", "gemma4"])
        self._splitting_name = file.text(f"{KEYS}pre", "default")
        self.kind = "gemma4" if self._splitting_name == "gemma4" else self.kind
        self._tokens: list[str] = file.items(f"{KEYS}tokens", str)[:size]
        self._types = self._one_each("token_type", int, default=TokenType.NORMAL)
        self.roles = self._read_roles()
        while self._tokens and self._types[-1] == TokenType.UNUSED and len(self._tokens) - 1 not in self.roles.values():
            del self._tokens[-1], self._types[-1]  # They only pad the embedding.
        self._ids = self._number_tokens()
        self.ends = self._read_ends()
        for number in {*self.ends, *(self.roles[role] for role in ("bos",) if role in self.roles)}:
            if self._types[number] != TokenType.USER_DEFINED and re.fullmatch(r"<.+>|\[.+\]", self._tokens[number]):
                self._types[number] = TokenType.CONTROL  # Early converters marked some as ordinary tokens.

    def _one_each(self, name: str, *kinds: type, default: float | None = None) -> list[Any]:
        count = len(self._tokens)
        values = self._file.items(KEYS + name, *kinds, default=None if default is None else [int(default)] * count)
        if len(values) < count:
            raise self._file.refuse(KEYS + name, f"a value for each of the {count:,} tokens")
        return values[:count]

    def _read_roles(self) -> dict[str, int]:
        defaults = _SENTENCEPIECE_IDS if self.kind == "llama" else {}
        ids = {role: self._file.get(f"{KEYS}{name}_token_id", defaults.get(role)) for role, name in _ROLES.items()}
        return {role: number for role, number in ids.items() if type(number) is int and 0 <= number < len(self._tokens)}

    def _number_tokens(self) -> dict[str, int]:
        ids: dict[str, int] = {}
        repeated = []
        for number, text in enumerate(self._tokens):
            if not text or text in ids:
                repeated += [text] if text and self._types[number] != TokenType.UNUSED else []
                while not text or text in ids:
                    text = self._tokens[number] = f"{text}[PAD{number}]"
                self._types[number] = TokenType.UNUSED
            ids[text] = number
        if repeated:
            self._file.notes.append(
                f"lists tokens twice, such as {repeated[0]!r:.40}. Only the first is used for each."
            )
        return ids

    def _read_ends(self) -> list[int]:
        named = [self.roles[role] for role in ("eos", "eot", "eom") if role in self.roles]
        listed = self._file.items(f"{KEYS}eos_token_ids", int, default=[])
        # In the Harmony format, <|end|> closes a message that others follow.
        known = [text for text in _END_TOKENS if text != "<|end|>" or "<|return|>" not in self._ids]
        numbers = [*named, *listed, *(self._ids[text] for text in known if text in self._ids)]
        return [number for number in dict.fromkeys(numbers) if 0 <= number < len(self._tokens)]

    def text_of(self, role: str) -> str | None:
        return self._tokens[self.roles[role]] if role in self.roles else None

    def adds(self, role: str) -> bool:
        """Return whether every text gets the token "bos" or "eos"."""
        splitting = SPLITTINGS.get(self._splitting_name)
        usual = role == "bos" and (self.kind != "gpt2" or bool(splitting and splitting.adds_bos))
        # Early files of Gemma 4 wrongly say that it takes no BOS.
        wanted = self._file.flag(f"{KEYS}add_{role}_token", usual) or (usual and self.kind == "gemma4")
        return wanted and role in self.roles

    def as_tokenizer(self) -> dict[str, Any]:
        """Return the contents of tokenizer.json."""
        for name in ("scores", "merges", "add_space_prefix"):  # Some converters write them for every kind.
            self._file.has(KEYS + name)
        parts = self._byte_level() if self.kind == "gpt2" else self._pieces()
        parts["model"] = {"type": "BPE", "vocab": self._ids} | parts["model"]
        return {"version": "1.0", "added_tokens": self._added_tokens(), "post_processor": self._processor()} | parts

    def _added_tokens(self) -> list[dict[str, Any]]:
        # GGUF cannot say that a token swallows the spaces after it, so Phi-3's are known by the model's name.
        swallows = bool(re.search("(?i)phi-?3", self._file.text("general.name", ""))) and self.kind == "llama"
        flags = {"single_word": False, "lstrip": False, "normalized": False}
        return [
            {"id": number, "content": text, "special": kind != TokenType.USER_DEFINED}
            | {"rstrip": swallows and text not in ("<unk>", "<s>", "<|endoftext|>"), **flags}
            for number, (text, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        ]

    def _processor(self) -> dict[str, Any] | None:
        added = {role: self._tokens[self.roles[role]] for role in ("bos", "eos") if self.adds(role)}
        if not added:
            return None

        def around(sequence: str) -> list[dict[str, Any]]:
            marks = {role: [{"SpecialToken": {"id": text, "type_id": 0}}] for role, text in added.items()}
            return [*marks.get("bos", []), {"Sequence": {"id": sequence, "type_id": 0}}, *marks.get("eos", [])]

        return {
            "type": "TemplateProcessing",
            "single": around("A"),
            "pair": around("A") + around("B"),
            "special_tokens": {
                text: {"id": text, "ids": [self._ids[text]], "tokens": [text]} for text in added.values()
            },
        }

    def _listed_merges(self) -> list[tuple[str, str]]:
        ids, merges = self._ids, []
        for merge in self._file.items(f"{KEYS}merges", str):
            left, right = merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]
            if cut > 0 and left in ids and right in ids and left + right in ids:
                merges.append((left, right))
        return merges

    def _scored_merges(self) -> list[tuple[str, str]]:
        """Return the merges of SentencePiece, which always joins the neighbours that make the best-scored piece."""
        ids, scores = self._ids, self._one_each("scores", float, int)
        ranked = [
            (-score, -cut, -len(piece), piece[:cut], piece[cut:])
            for piece, score, kind in zip(self._tokens, scores, self._types, strict=True)
            if kind in (TokenType.NORMAL, TokenType.USER_DEFINED) and len(piece) <= _MOST_PIECE_CHARACTERS
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        return [merge[3:] for merge in sorted(ranked)]

    def _byte_level(self) -> dict[str, Any]:
        if not (splitting := SPLITTINGS.get(name := self._splitting_name)):
            found = "names no pre-tokenizer" if name == "default" else f"has the pre-tokenizer {name!r:.60}"
            raise ModelError(
                f"{self._file.path} {found}, and taut knows {', '.join(SPLITTINGS)}. "
                "Use a newer GGUF file of the model, or its original folder."
            )
        composes = self._file.flag(f"{KEYS}normalizer.nfc", splitting.composes)
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": splitting.pre_tokenizer(),
            "decoder": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True},
            "model": {"merges": self._listed_merges(), "ignore_merges": splitting.ignores_merges},
        }

    def _pieces(self) -> dict[str, Any]:
        file = self._file
        prefixes = self.kind == "llama" and file.flag(f"{KEYS}add_space_prefix", True)
        scheme = file.choice(f"{KEYS}metaspace.prepend_scheme", ["always", "first", "never"], "always")
        scheme = scheme if prefixes else "never"
        marking = [{"type": "Prepend", "prepend": SPACE}] if scheme == "always" else []
        marking += [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]  # type: ignore[dict-item]
        decoding: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
        decoding += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        decoding += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if scheme != "never" else []
        at_start = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
        merges = self._scored_merges() if self.kind == "llama" else self._listed_merges()
        return {
            "normalizer": None if scheme == "first" else {"type": "Sequence", "normalizers": marking},
            "pre_tokenizer": at_start if scheme == "first" else None,
            "decoder": {"type": "Sequence", "decoders": decoding},
            "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": self.text_of("unk")},
        }
