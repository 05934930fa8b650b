"""Find the markers that enclose a model's reasoning."""

import contextlib
import re
from dataclasses import dataclass

from taut.errors import InputError
from taut.lm.text.templates import Template
from taut.lm.text.tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SWITCHES = ("enable_thinking", "thinking")  # Templates turn reasoning on and off by these variables.
FIELDS = ("reasoning_content", "thinking", "reasoning")  # A message may carry its reasoning under these names.
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.opening) > text.rfind(self.closing)


THINK = Reasoning("<think>", "</think>")
# These serve templates that do not show an earlier turn's reasoning, or that put more than a marker after it.
_KNOWN = (
    THINK,
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
)


def infer_reasoning(template: Template, tokenizer: Tokenizer) -> Reasoning | None:
    """Render a turn that has reasoning, and see what encloses it. Failing that, look for well-known markers."""
    turn = {"role": "assistant", "content": "tautanswer"} | dict.fromkeys(FIELDS, "tautthought")
    with contextlib.suppress(InputError):
        messages = [{"role": "user", "content": "Hi"}, turn]
        text = template.run({"messages": messages, "tools": None, "add_generation_prompt": False})
        if found := re.search(rf"({TAG})\s*tautthought\s*({TAG})\s*tautanswer", text):
            return Reasoning(found[1], found[2])
    written = [pair for pair in _KNOWN if pair.opening in template.text or pair.closing in template.text]
    return next(iter(written or [pair for pair in _KNOWN if pair.closing in tokenizer.added_tokens]), None)
