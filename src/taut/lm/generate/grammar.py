"""Constrain a reply to a JSON schema or to a tool call, with llguidance."""

import copy
import hashlib
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from taut.errors import InputError
from taut.lm.calls.grammars import ReplyFormat, write_argument_grammar, write_grammar
from taut.lm.calls.lark import Lark
from taut.lm.calls.schemas import Schema
from taut.lm.text.chat import ChatOptions, Rendered
from taut.lm.text.tokenizer import Tokenizer
from taut.system.process import succeeds_within_limits

_TRIAL_SECONDS = 10
_MOST_REMEMBERED = 10_000
# The trial has a fraction of a normal thread's stack, and a limit on its memory.
_TRIAL = """
import sys, threading
from llguidance import LLMatcher
threading.stack_size(1 << 20)
threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
"""


class SchemaError(InputError):
    """A schema cannot be enforced. `param` names the option that it came from."""

    def __init__(self, message: str, param: str = "") -> None:
        super().__init__(message)
        self.param = param


def may_reason_first(rendered: Rendered, options: ChatOptions, *, is_limited: bool) -> bool:
    """Say whether reasoning may come before a constrained answer.

    A caller that limits the reply's length has left no room for reasoning, unless it asks for some.
    """
    return rendered.is_reasoning or (rendered.may_reason and (options.asks_for_reasoning or not is_limited))


def _compiles_safely(grammar: str) -> bool:
    """Try the grammar in another process, since a long chain of references overflows llguidance's stack."""
    return succeeds_within_limits(_TRIAL, grammar.encode(), seconds=_TRIAL_SECONDS, memory_bytes=1 << 30)


def _reason(matcher: LLMatcher) -> str:
    """Return llguidance's complaint, without its place in a grammar that the user never sees."""
    reason = matcher.get_error().strip().partition("\n")[0].rstrip(".")
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|^NoExtensionBias$", "", reason)[:300]


@dataclass(frozen=True)
class Grammar:
    text: str
    param: str  # The grammar comes from this option.

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.text.encode()).digest()


class Constraint:
    """A constraint follows one reply through a grammar, and says which tokens may come next."""

    def __init__(self, matcher: LLMatcher, vocabulary: int, end_tokens: frozenset[int], param: str) -> None:
        self._matcher, self._vocabulary, self._param = matcher, vocabulary, param
        self._end_tokens = [token for token in end_tokens if token < vocabulary]

    def copy(self) -> "Constraint":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def allowed(self) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = bits[: self._vocabulary].astype(bool)
        allowed[self._end_tokens] = self._matcher.is_accepting()
        if self._matcher.is_error() or not allowed.any():
            raise self._failure()
        return allowed

    def take(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise self._failure()

    def accepts(self, tokens: list[int]) -> bool:
        """Say whether these tokens would complete the text, without consuming them."""
        matcher = self._matcher.deep_copy()
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def _failure(self) -> SchemaError:
        reason = _reason(self._matcher) or "no token fits"
        return SchemaError(f"The reply cannot follow the schema: {reason}. Simplify the schema.", self._param)


class Vocabulary:
    """This compiles grammars for one tokenizer. It reads every token's bytes on first use, which takes a second."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._size, self._end_tokens = tokenizer, size, end_tokens
        self._lock = threading.Lock()
        self._tried: set[bytes] = set()
        self._guide: LLTokenizer | str | None = None  # A string says why the tokenizer cannot be used.

    def load(self) -> LLTokenizer | str:
        """Return llguidance's tokenizer, or the reason why there is none."""
        with self._lock:
            if self._guide is None:
                size = max(self._size, self._tokenizer.size)
                try:
                    ends = [token for token in sorted(self._end_tokens) if token < size]
                    self._guide = LLTokenizer(self._tokenizer.as_json(), size, ends or None)
                except ValueError as problem:
                    self._guide = str(problem).partition("\n")[0][:200]
            return self._guide

    def bytes_of(self, token: int) -> bytes:
        if isinstance(guide := self.load(), str) or token >= self._tokenizer.size:
            return self._tokenizer.decode([token]).encode()
        return guide.decode_bytes([token]).removeprefix(b"\xff" * guide.is_special_token(token))

    def _loaded(self, param: str) -> LLTokenizer:
        if isinstance(guide := self.load(), str):
            raise SchemaError(f"This model's tokenizer cannot be held to a schema: {guide}. Leave out {param}.", param)
        return guide

    def grammar(self, reply_format: ReplyFormat, param: str) -> Grammar:
        return self._written(partial(write_grammar, reply_format=reply_format), param)

    def argument_grammar(self, functions: Mapping[str, Schema]) -> Grammar:
        return self._written(partial(write_argument_grammar, functions=functions), "tools")

    def accepts(self, constraint: Constraint, text: str) -> bool:
        return constraint.accepts(self._loaded("tools").greedy_tokenize(text))

    def _written(self, write: Callable[[Lark], str], param: str) -> Grammar:
        guide, added = self._loaded(param), self._tokenizer.added_tokens
        by_id = {token: number for token, number in added.items() if guide.is_special_token(number)}
        try:
            text = LLMatcher.grammar_from_lark(write(Lark(by_id, self._end_tokens)))
        except InputError as problem:
            raise SchemaError(str(problem), param) from None
        return Grammar(text, param)

    def has_tried(self, grammar: Grammar) -> bool:
        """Say whether the grammar is known to compile safely, so that `constraint` is quick."""
        return grammar.digest in self._tried

    def constraint(self, grammar: Grammar) -> Constraint:
        param = grammar.param
        if not self.has_tried(grammar):
            if not _compiles_safely(grammar.text):
                raise SchemaError(f"The schema in {param} is too deep or too large to compile. Simplify it.", param)
            if len(self._tried) >= _MOST_REMEMBERED:
                self._tried.clear()
            self._tried.add(grammar.digest)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._loaded(param), grammar.text, log_level=0, limits=limits)
        if matcher.is_error():
            raise SchemaError(f"The schema in {param} cannot be used: {_reason(matcher)}. Correct it.", param)
        return Constraint(matcher, self._size, self._end_tokens, param)
