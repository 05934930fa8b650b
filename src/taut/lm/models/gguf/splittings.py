"""List the pre-tokenizers of byte-level BPE by the names that GGUF files give them, for both import and export."""

from dataclasses import dataclass, replace
from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_OPENER, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SHORT_NAMES: dict[str, dict[str, Any]] = {
    "words": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
    "bytes": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
    "digits": {"type": "Digits", "individual_digits": True},
}


@dataclass(frozen=True)
class Splitting:
    steps: tuple[str, ...]  # Each is a regular expression whose matches are cut out, or one of the short names.
    ignores_merges: bool = False  # A word that is in the vocabulary becomes that token.
    adds_bos: bool = False  # This holds for a file that does not say.
    composes: bool = False  # The original tokenizer puts text in the form NFC, which few files record.

    def pre_tokenizer(self) -> dict[str, Any]:
        """Return the entry for tokenizer.json."""
        cut = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [_SHORT_NAMES.get(step) or cut | {"pattern": {"Regex": step}} for step in self.steps]
        return {"type": "Sequence", "pretokenizers": steps}


def step_name(step: dict[str, Any]) -> str:
    """Return what a `Splitting` calls a step of a pre-tokenizer in tokenizer.json."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern
    return str(step.get("type"))


def _words(digits: str, marks: str = "") -> Splitting:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    others = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return Splitting((f"{_CONTRACTIONS}|{_OPENER}{letters}+|{digits}|{others}|{_SPACES}", "bytes"))


def _cased_words(digits: str, end: str = "") -> Splitting:
    words = f"{_OPENER}{_UPPER}*{_LOWER}+{end}|{_OPENER}{_UPPER}+{_LOWER}*{end}"
    return Splitting((rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}", "bytes"))


_DEEPSEEK_WORDS = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
_DEEPSEEK_CODER = (
    "[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    "digits",
    "bytes",
)
_KINDS = {
    "gpt-2 phi-2 granite-docling": Splitting(("words",)),
    "olmo mpt": Splitting(("words",), composes=True),
    "smollm refact starcoder command-r": Splitting(("digits", "words")),
    "qwen2 deepseek-r1-qwen": replace(_words(_DIGIT), composes=True),
    "qwen35": replace(_words(_DIGIT, r"\p{M}"), composes=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": replace(
        _words(_THREE_DIGITS), ignores_merges=True, adds_bos=True
    ),
    "glm4": replace(_words(_THREE_DIGITS), ignores_merges=True),
    "dbrx smaug-bpe chatglm-bpe": _words(_THREE_DIGITS),
    "tekken pixtral": replace(_cased_words(_DIGIT), ignores_merges=True, adds_bos=True),
    "gpt-4o llama4": _cased_words(_THREE_DIGITS, f"{_CONTRACTIONS}?"),
    "deepseek-v3": Splitting((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_WORDS, "bytes")),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
}
# An export takes the first name that fits.
SPLITTINGS = {name: splitting for names, splitting in _KINDS.items() for name in names.split()}
