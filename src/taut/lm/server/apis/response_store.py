"""Keep the latest responses in memory, so that a request can continue one or refer to its items."""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

from taut.lm.server.bodies import Json
from taut.lm.server.errors import ApiError

MOST_STORED = 10_000
MOST_STORED_BYTES = 64_000_000


class _Stored(NamedTuple):
    response: bytes
    inputs: bytes  # These are all items of the conversation before the response, so it outlives the earlier ones.

    @property
    def nbytes(self) -> int:
        return len(self.response) + len(self.inputs)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Return the id of an output item, from which the store can tell its response."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _missing(what: str, name: str, param: str | None) -> ApiError:
    message = (
        f"There is no {what} {name!r:.80}. The server keeps only its latest responses, and none across a restart. "
        "Send the whole conversation as input."
    )
    return ApiError(
        message, param, status=404, code="previous_response_not_found" if param == "previous_response_id" else None
    )


class ResponseStore:
    """Any thread may use the store. When it is full, the response that was used least recently goes."""

    def __init__(self) -> None:
        self._lock, self._stored, self._nbytes = threading.Lock(), OrderedDict[str, _Stored](), 0

    def add(self, response: Json, inputs: bytes) -> None:
        stored = _Stored(json.dumps(response).encode(), inputs)
        with self._lock:
            self._stored[response["id"]] = stored
            self._nbytes += stored.nbytes
            while len(self._stored) > MOST_STORED or self._nbytes > MOST_STORED_BYTES:
                self._nbytes -= self._stored.popitem(last=False)[1].nbytes

    def _find(self, response_id: str, error: ApiError) -> _Stored:
        with self._lock:
            if response_id not in self._stored:
                raise error
            self._stored.move_to_end(response_id)
            return self._stored[response_id]

    def response(self, response_id: str) -> bytes:
        return self._find(response_id, _missing("response", response_id, None)).response

    def remove(self, response_id: str) -> None:
        with self._lock:
            if not (stored := self._stored.pop(response_id, None)):
                raise _missing("response", response_id, None)
            self._nbytes -= stored.nbytes

    def items_of(self, response_id: str) -> list[Json]:
        """Return the conversation up to the end of this response."""
        stored = self._find(response_id, _missing("response", response_id, "previous_response_id"))
        return [*json.loads(stored.inputs), *json.loads(stored.response)["output"]]

    def items(self, wanted: dict[str, str]) -> dict[str, Json]:
        """Return the output items that have these ids. Each id comes with the field that refers to it."""
        found: dict[str, Json] = {}
        for name, param in wanted.items():
            if name not in found:
                stored = self._find("resp_" + name.partition("_")[2].partition("_")[0], _missing("item", name, param))
                found |= {item["id"]: item for item in json.loads(stored.response)["output"]}
            if name not in found:
                raise _missing("item", name, param)
        return found
