"""What /metrics shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics:
    def __init__(self) -> None:
        own = self.registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("taut_requests", "Requests to /v1, by HTTP status.", ["status"], registry=own)
        self.replies = Counter("taut_replies", "Replies that have ended, by how.", ["outcome"], registry=own)
        self.prompt_tokens = Counter("taut_prompt_tokens", "Tokens in the prompts that were read.", registry=own)
        self.cached_tokens = Counter("taut_cached_tokens", "Of those, the ones that the cache held.", registry=own)
        self.generated_tokens = Counter("taut_generated_tokens", "Tokens in replies.", registry=own)
        self.guessed_tokens = Counter("taut_guessed_tokens", "Tokens guessed by look-up or by the draft.", registry=own)
        self.accepted_tokens = Counter("taut_accepted_tokens", "Of those, the right ones.", registry=own)
        self.preemptions = Counter("taut_preemptions", "Times that a reply gave up its pages and waited.", registry=own)
        self.running = Gauge("taut_running_replies", "Replies in the batch.", registry=own)
        self.waiting = Gauge("taut_waiting_replies", "Replies in the queue.", registry=own)
        self.cache_bytes = Gauge("taut_cache_bytes", "Of the pages in use, idle conversations included.", registry=own)
        self.cache_limit = Gauge("taut_cache_limit_bytes", "The cap on those.", registry=own)
        self.idle = Gauge("taut_idle_conversations", "Conversations that keep their pages for reuse.", registry=own)
        self.parked_bytes = Gauge("taut_parked_bytes", "Of the conversations that are coded for rest.", registry=own)
        self.first_token = Histogram(
            "taut_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=own
        )
        self.step = Histogram("taut_step_seconds", "Of one pass over the batch.", buckets=_SECONDS, registry=own)
