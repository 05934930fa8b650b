"""Hold a request that is ready to run, and count and time its replies."""

from collections import Counter
from dataclasses import dataclass, field

from taut.lm.generate.generation import Client, Event, Generation
from taut.lm.generate.grammar import Grammar
from taut.lm.generate.prompt_compression import Outcome
from taut.lm.server.bodies import Json
from taut.lm.server.requests import Request
from taut.lm.server.toolbox import Toolbox
from taut.lm.text.reply import StopStrings

MOST_UNREAD_EVENTS = 256


@dataclass(eq=False)
class HttpClient(Client):
    """This counts the events of one response. The scheduler's thread posts them, and the event loop writes them."""

    streams: bool = True
    posted: int = 0
    written: int = 0

    @property
    def notices_pauses(self) -> bool:
        return self.streams

    @property
    def is_behind(self) -> bool:
        return self.posted - self.written > MOST_UNREAD_EVENTS


class NamingStops(StopStrings):
    """These stop strings also say which of them ended the reply."""

    matched: str | None = None

    def add(self, text: str) -> str:
        whole, passed = self.held + text, super().add(text)
        if self.found and not self.matched:
            self.matched = min((stop for stop in self.stops if whole.startswith(stop, len(passed))), key=len)
        return passed


@dataclass
class Job:
    """A job is a request that has been checked and is ready to run."""

    streams: bool
    choices_per_prompt: int
    unused: list[str]  # These fields of the request have no effect.
    client: HttpClient = field(default_factory=HttpClient)
    generations: list[Generation] = field(default_factory=list)  # Each choice has one.
    stops: list[NamingStops] = field(default_factory=list)  # Each choice has its own.
    echoes: list[str] = field(default_factory=list)  # Each choice's text starts with one of these.
    toolbox: Toolbox | None = None
    grammars: list[Grammar] = field(default_factory=list)  # The first is the reply's; a second checks calls.
    reasoning_tokens: Counter[int] = field(default_factory=Counter)  # A choice's reasoning ends after this many.
    compressed: list[Outcome] = field(default_factory=list)  # With prompt compression, each long message has one.

    @classmethod
    def of(cls, request: Request) -> "Job":
        return cls(request.stream, request.n, request.unknown, HttpClient(request.stream))

    @property
    def nbytes(self) -> int:
        return 40 * self.prompt_tokens + sum(len(grammar.text) for grammar in self.grammars)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(generation.prompt) for generation in self.generations[:: self.choices_per_prompt])

    @property
    def cached_tokens(self) -> int:
        return sum(generation.cached_tokens for generation in self.generations[:: self.choices_per_prompt])

    @property
    def generated_tokens(self) -> int:
        return sum(generation.generated for generation in self.generations)

    @property
    def prefill_seconds(self) -> float:
        """Return the time until every choice had its first token, which includes any wait in the queue."""
        return max(generation.first_token_at - generation.asked_at for generation in self.generations)

    @property
    def decode_seconds(self) -> float:
        if not (begun := [generation for generation in self.generations if generation.generated]):
            return 0.0
        return max(own.last_token_at for own in begun) - min(own.first_token_at for own in begun)

    def timings(self) -> Json:
        """Return llama.cpp's `timings`. A choice's first token comes from prefill, so the decode rate leaves it out."""
        prefilled, prefill, decode = self.prompt_tokens - self.cached_tokens, self.prefill_seconds, self.decode_seconds
        decoded = sum(max(0, generation.generated - 1) for generation in self.generations)
        return {
            "cache_n": self.cached_tokens,
            "prompt_n": prefilled,
            "prompt_ms": round(1000 * prefill, 3),
            "prompt_per_second": round(prefilled / prefill, 3) if prefill else 0.0,
            "predicted_n": self.generated_tokens,
            "predicted_ms": round(1000 * decode, 3),
            "predicted_per_second": round(decoded / decode, 3) if decode else 0.0,
        }

    def is_cut_short(self, index: int, event: Event) -> bool:
        """Say whether this event ends a choice at its limit, while it may have had more to say or to call."""
        return event.finish == "length" and not self.generations[index].parser.has_all_calls
