"""Collect the Prometheus metrics that /metrics shows."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from taut.lm.generate.admission import Admission, Stream
from taut.lm.generate.generation import Generation
from taut.lm.generate.scheduler import Observer

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


@dataclass(eq=False)
class Usage:
    """One loaded model's share of the gauges."""

    streams: Admission
    cache_limit: int
    cache_bytes: int = 0
    idle_conversations: int = 0
    offloaded_bytes: int = 0


class Metrics(Observer):
    """Each figure is the sum over all models."""

    def __init__(self) -> None:
        self.usages: set[Usage] = set()
        own = self.registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("taut_requests", "Requests to the APIs, by HTTP status.", ["status"], registry=own)
        self.replies = Counter("taut_replies", "Replies that have ended, by outcome.", ["outcome"], registry=own)
        self.prompt_tokens = Counter("taut_prompt_tokens", "Prompt tokens, cached or prefilled.", registry=own)
        self.cached_tokens = Counter("taut_cached_tokens", "Prompt tokens that were already cached.", registry=own)
        self.generated_tokens = Counter("taut_generated_tokens", "Tokens generated in replies.", registry=own)
        self.draft_tokens = Counter("taut_guessed_tokens", "Draft tokens that were proposed.", registry=own)
        self.accepted_tokens = Counter("taut_accepted_tokens", "Draft tokens that were accepted.", registry=own)
        self.preemptions = Counter("taut_preemptions", "Times that a reply gave up its KV cache.", registry=own)
        self.loads = Counter("taut_model_loads", "Times that a model was loaded.", registry=own)
        self.memory_bytes = Gauge("taut_memory_bytes", "Memory that counts towards --memory.", registry=own)
        self._add_sum("taut_loaded_models", "Models in memory.", lambda _: 1)
        self._add_sum("taut_running_replies", "Replies in the batch.", lambda usage: len(usage.streams.running))
        self._add_sum("taut_waiting_replies", "Replies in the queue.", lambda usage: len(usage.streams.waiting))
        self._add_sum("taut_cache_bytes", "KV cache in use, idle conversations included.", attrgetter("cache_bytes"))
        self._add_sum("taut_cache_limit_bytes", "The cap on the KV cache.", attrgetter("cache_limit"))
        self._add_sum(
            "taut_idle_conversations", "Idle conversations that keep their KV cache.", attrgetter("idle_conversations")
        )
        self._add_sum("taut_parked_bytes", "Size of the offloaded conversations.", attrgetter("offloaded_bytes"))
        self.first_token = Histogram(
            "taut_first_token_seconds", "Time from a request to its first token.", buckets=_SECONDS, registry=own
        )
        self.step = Histogram("taut_step_seconds", "Time for one step of the batch.", buckets=_SECONDS, registry=own)

    def _add_sum(self, name: str, meaning: str, share: Callable[[Usage], int]) -> None:
        Gauge(name, meaning, registry=self.registry).set_function(lambda: sum(map(share, [*self.usages])))

    def on_logits(self, stream: Stream, added: int, drafted: int) -> None:
        generation = stream.generation
        if drafted:
            self.draft_tokens.inc(drafted)
            self.accepted_tokens.inc(max(0, added - 1))
        self.generated_tokens.inc(added)
        if generation.generated == added and (added or generation.outcome):
            self.first_token.observe(time.monotonic() - stream.arrived)
            self.prompt_tokens.inc(len(generation.prompt))
            self.cached_tokens.inc(generation.cached_tokens)

    def on_preemption(self) -> None:
        self.preemptions.inc()

    def on_end(self, generation: Generation) -> None:
        self.replies.labels(generation.outcome or "cancelled").inc()
