"""Define the server's options and its fixed limits."""

import math
import re
from dataclasses import dataclass

from taut.errors import InputError, check_integer, check_number
from taut.lm.generate.cache_settings import CacheSettings, read_settings
from taut.lm.generate.opening import NO_DRAFT
from taut.lm.generate.prompt_compression import check_options
from taut.sizes import parse_size

MOST_REQUEST_BYTES = 4_000_000
MOST_HELD_LOGPROBS = 500_000  # One request may hold this many until its response is written.
MOST_HELD_BYTES = 256_000_000  # The requests and responses of all clients together may hold this much.
PATIENCE_SECONDS = 60  # A client that neither sends nor reads is dropped after this long.
GRACE_SECONDS = 10  # Replies in progress get this long to finish after SIGTERM.
CACHE_MEMORY = "4GB"
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"(\d{{1,20}}(?:\.\d{{1,20}})?)({'|'.join(_UNIT_SECONDS)}|$)"
_FOR_EVER_SECONDS = 1e9  # Any longer time would overflow a timer.


def read_duration(name: str, value: float | str) -> float:
    """Read seconds, or a duration as Ollama spells it, such as 1h30m. A negative one never ends."""
    if isinstance(value, str):
        if not re.fullmatch(rf"-?(?:{_TERM}){{1,8}}", value):
            raise InputError(f"{name} is {value!r:.40}; give seconds, a duration like 5m or 1h30m, or -1 for no limit.")
        seconds = sum(float(count) * _UNIT_SECONDS[unit or "s"] for count, unit in re.findall(_TERM, value))
        value = -seconds if value.startswith("-") else seconds
    return value if 0 <= value < _FOR_EVER_SECONDS else math.inf


@dataclass(frozen=True)
class ServerSettings:
    """These options of `taut serve` apply to each model. `model` is None if there are several."""

    model: str | None
    name: str | None = None
    api_key: str | None = None
    max_streams: int = 32
    max_queue: int = 256
    cache_memory: int | str | None = None
    idle_seconds: float | None = None
    draft: str | None = None
    lookup: bool = True
    kv: str = "f16"
    kv_budget: int | None = None
    kv_policy: str | None = None
    kv_store: str | None = None
    threads: int | None = None
    device: str = "cpu"
    compress_prompt: str | None = None
    compress_keep: float | None = None

    def __post_init__(self) -> None:
        check_integer("max_streams", self.max_streams, 1, 1024)
        check_integer("max_queue", self.max_queue, 0, 100_000)
        if self.idle_seconds is not None:
            check_number("idle_seconds", self.idle_seconds, 0, 1e6, "seconds")
        if (key := self.api_key) is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise InputError("The API key is empty, or has a space or a letter that is not ASCII. Give another one.")
        if self.name is not None and not (isinstance(self.name, str) and self.name.isprintable() and self.name):
            raise InputError(f"The name is {self.name!r:.60}; give text that can be printed.")
        own = {"name": self.name, "draft": self.draft_model, "kv_store": self.kv_store}
        for option, value in (own | {"compress_prompt": self.compress_prompt}).items():
            if self.model is None and value is not None:
                flag = "--" + option.replace("_", "-")
                raise InputError(f"{flag} belongs to one model, and this would serve several. Name only one model.")
        _ = self.cache, self.cache_bytes, self.kept_share

    @property
    def draft_model(self) -> str | None:
        return None if self.draft == NO_DRAFT else self.draft

    @property
    def kept_share(self) -> float:
        return check_options(self.compress_prompt, self.compress_keep)

    @property
    def cache(self) -> CacheSettings:
        return read_settings(self.kv, self.kv_budget, self.kv_policy, self.kv_store)

    @property
    def cache_bytes(self) -> int:
        return parse_size(CACHE_MEMORY if self.cache_memory is None else self.cache_memory)

    @property
    def idle_limit(self) -> float:
        """Return the seconds to keep an idle conversation's KV cache, which are fewer if it can be restored."""
        return (30 if self.kv_store else 600) if self.idle_seconds is None else self.idle_seconds


@dataclass(frozen=True)
class PoolSettings:
    """These options say which models to serve when there is not just one, and how long they stay in memory."""

    models: tuple[str, ...] = ()  # With none, and no ServerSettings.model, the whole store is served.
    memory: int | str | None = None
    keep_alive: float | str | None = None

    def __post_init__(self) -> None:
        _ = self.memory_bytes, self.keep_alive_seconds

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory)

    @property
    def keep_alive_seconds(self) -> float | None:
        return None if self.keep_alive is None else read_duration("--keep-alive", self.keep_alive)
