"""Collect the Prometheus metrics that /metrics shows."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from taut.lm.generate.admission import Stream
from taut.lm.generate.generation import Generation
from taut.lm.generate.scheduler import Observer

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics(Observer):
    def __init__(self) -> None:
        own = self.registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("taut_requests", "Requests to /v1, by HTTP status.", ["status"], registry=own)
        self.replies = Counter("taut_replies", "Replies that have ended, by outcome.", ["outcome"], registry=own)
        self.prompt_tokens = Counter("taut_prompt_tokens", "Prompt tokens, cached or prefilled.", registry=own)
        self.cached_tokens = Counter("taut_cached_tokens", "Prompt tokens that were already cached.", registry=own)
        self.generated_tokens = Counter("taut_generated_tokens", "Tokens generated in replies.", registry=own)
        self.draft_tokens = Counter("taut_guessed_tokens", "Draft tokens that were proposed.", registry=own)
        self.accepted_tokens = Counter("taut_accepted_tokens", "Draft tokens that were accepted.", registry=own)
        self.preemptions = Counter("taut_preemptions", "Times that a reply gave up its KV cache.", registry=own)
        self.running = Gauge("taut_running_replies", "Replies in the batch.", registry=own)
        self.waiting = Gauge("taut_waiting_replies", "Replies in the queue.", registry=own)
        self.cache_bytes = Gauge("taut_cache_bytes", "KV cache in use, idle conversations included.", registry=own)
        self.cache_limit = Gauge("taut_cache_limit_bytes", "The cap on the KV cache.", registry=own)
        self.idle = Gauge("taut_idle_conversations", "Idle conversations that keep their KV cache.", registry=own)
        self.offloaded_bytes = Gauge("taut_parked_bytes", "Size of the offloaded conversations.", registry=own)
        self.first_token = Histogram(
            "taut_first_token_seconds", "Time from a request to its first token.", buckets=_SECONDS, registry=own
        )
        self.step = Histogram("taut_step_seconds", "Time for one step of the batch.", buckets=_SECONDS, registry=own)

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
