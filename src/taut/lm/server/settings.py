"""What an operator chooses."""

from dataclasses import dataclass

from taut.errors import InputError, check_integer, check_number
from taut.lm.generate.cache_settings import CacheSettings, read_settings
from taut.sizes import parse_size

MOST_REQUEST_BYTES = 4_000_000
MOST_HELD_LOGPROBS = 500_000  # For one request, until its response is written.
MOST_HELD_BYTES = 256_000_000  # For all clients together: requests being read, and responses being gathered or sent.
PATIENCE_SECONDS = 60  # For a client that has stopped sending its request or reading its response.
GRACE_SECONDS = 10  # The time that replies in progress get after SIGTERM.


@dataclass(frozen=True)
class ServerSettings:
    """The options of `taut serve`, other than its address."""

    model: str
    name: str | None = None
    api_key: str | None = None
    max_streams: int = 32
    max_queue: int = 256
    cache_memory: int | str = "4GB"
    idle_seconds: float | None = None
    draft: str | None = None
    lookup: bool = True
    kv: str = "f16"
    kv_budget: int | None = None
    kv_policy: str | None = None
    kv_store: str | None = None
    threads: int | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        check_integer("max_streams", self.max_streams, 1, 1024)
        check_integer("max_queue", self.max_queue, 0, 100_000)
        if self.idle_seconds is not None:
            check_number("idle_seconds", self.idle_seconds, 0, 1e6, "seconds")
        if (key := self.api_key) is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise InputError("The API key is empty, or has a space or a letter that is not ASCII. Give another one.")
        if self.name is not None and not (isinstance(self.name, str) and self.name.isprintable() and self.name):
            raise InputError(f"The name is {self.name!r:.60}; give text that can be printed.")
        _ = self.cache, self.cache_bytes

    @property
    def cache(self) -> CacheSettings:
        return read_settings(self.kv, self.kv_budget, self.kv_policy, self.kv_store)

    @property
    def cache_bytes(self) -> int:
        return parse_size(self.cache_memory)

    @property
    def idle_limit(self) -> float:
        """A conversation that can be restored need not hold its pages for long."""
        return (30 if self.kv_store else 600) if self.idle_seconds is None else self.idle_seconds
