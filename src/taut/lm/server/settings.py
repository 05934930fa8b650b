"""Define the server's options and its fixed limits."""

from dataclasses import dataclass

from taut.errors import InputError, check_integer, check_number
from taut.lm.generate.cache_settings import CacheSettings, read_settings
from taut.sizes import parse_size

MOST_REQUEST_BYTES = 4_000_000
MOST_HELD_LOGPROBS = 500_000  # One request may hold this many until its response is written.
MOST_HELD_BYTES = 256_000_000  # The requests and responses of all clients together may hold this much.
PATIENCE_SECONDS = 60  # A client that neither sends nor reads is dropped after this long.
GRACE_SECONDS = 10  # Replies in progress get this long to finish after SIGTERM.


@dataclass(frozen=True)
class ServerSettings:
    """These are the options of `taut serve`, other than its address."""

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
        """Return the seconds to keep an idle conversation's KV cache, which are fewer if it can be restored."""
        return (30 if self.kv_store else 600) if self.idle_seconds is None else self.idle_seconds
