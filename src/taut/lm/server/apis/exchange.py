"""Define what each API's module provides: a translation of one request, and of its response."""

import json
import re
from typing import ClassVar

from taut.lm.generate.generation import Event
from taut.lm.generate.prompt_compression import Outcome
from taut.lm.server.bodies import Json
from taut.lm.server.catalog import Listing
from taut.lm.server.errors import ApiError
from taut.lm.server.job import Job
from taut.lm.server.pool import Pool
from taut.lm.server.requests import ChatRequest
from taut.lm.server.service import Service

# The output is ASCII, since some clients split lines at Unicode's other line ends.
ENCODER = json.JSONEncoder(separators=(",", ":"))


def openai_error(error: ApiError) -> Json:
    return {"error": {"message": str(error), "type": error.kind, "param": error.param, "code": error.code}}


class Writer:
    """A writer turns a job's events into a response: one JSON value, or a stream of them as server-sent events."""

    content_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    names_events: ClassVar[bool] = False  # Each event is named after its chunk's `type`.
    trailer: ClassVar[bytes] = b""
    ping: ClassVar[Json | None] = None  # This chunk is sent while the model is silent.

    def whole(self, events: dict[int, Event]) -> Json:
        """Return the whole response, given one joined event for each choice."""
        raise NotImplementedError

    def first_chunks(self) -> list[Json]:
        return []

    def chunks(self, index: int, event: Event) -> list[Json]:
        raise NotImplementedError

    def last_chunks(self) -> list[Json]:
        return []

    def failure(self, error: ApiError) -> Json:
        """Return the chunk that ends a stream which has failed."""
        return openai_error(error)

    def frame(self, chunk: Json, encoded: bytes) -> bytes:
        return (b"event: %b\n" % chunk["type"].encode() if self.names_events else b"") + b"data: %b\n\n" % encoded


class Exchange:
    """An exchange is one request to one route. It is made from the body's JSON, on a thread, before any model loads."""

    def __init__(self) -> None:
        self.model: str | None = None
        self.keep_alive: float | None = None
        self.load_seconds = 0.0  # The request waited this long for its model.
        self.unused: list[str] = []  # These fields, as the client spelt them, have no effect.
        self.compressed: list[Outcome] = []
        # Each key is the start of a name in the translated request, and its value is what the client wrote there.
        self.spellings: dict[str, str] = {}

    def read(self, values: Json) -> None:
        """Validate the body, and translate it."""
        raise NotImplementedError

    def answer_unloaded(self, pool: Pool, listing: Listing) -> Json | None:
        """Return the response if it needs no loaded model."""
        return None

    def prepare(self, service: Service) -> tuple[Job, Writer] | Json:
        """Return the job and its writer, or the response if nothing is to be generated."""
        raise NotImplementedError

    def spelt(self, name: str) -> str:
        """Return the client's name for a field of the translated request."""
        for end in reversed([found.start() for found in re.finditer(r"[.\[]|$", name)]):
            if (spelling := self.spellings.get(name[:end])) is not None:
                return spelling + name[end:]
        return name

    def name_unused(self, names: list[str]) -> None:
        """Add fields of the translated request that have no effect. An empty spelling hides one that taut added."""
        self.unused = [*dict.fromkeys(filter(None, [*self.unused, *map(self.spelt, names)]))]

    def respelt(self, error: ApiError) -> ApiError:
        if not error.param or (param := self.spelt(error.param)) in ("", error.param):
            return error
        is_word = error.param.isalpha()  # Elsewhere in a sentence, such a name is an ordinary word.
        message = re.sub("^" * is_word + re.escape(error.param), lambda _: param, str(error), count=1)
        return ApiError(message, param, status=error.status, code=error.code)

    def prompt_of(self, service: Service, request: ChatRequest) -> list[int]:
        """Return the tokens of a chat's prompt, for a route that only counts or shows them."""
        tokens, unused = service.prompt_of(request)
        self.name_unused(unused)
        return tokens
