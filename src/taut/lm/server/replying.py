"""Serve one request: read it, submit its job, relay the events, and cancel the job if the client leaves."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from taut.lm.generate.generation import Event, Scored, ignore
from taut.lm.generate.grammar import SchemaError
from taut.lm.server.errors import ApiError, as_api_error
from taut.lm.server.limits import Limits, Reservation
from taut.lm.server.responses import Json, ResponseBuilder
from taut.lm.server.service import MOST_UNREAD_EVENTS, Job, Service
from taut.lm.server.settings import MOST_HELD_LOGPROBS, MOST_REQUEST_BYTES

IGNORED_HEADER = "Taut-Ignored"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_WRITE_BYTES = 65_536
_GATHERED_EVENTS = 64  # A reply that is not streamed wakes the event loop only after this many events.
_BULKY_LOGPROBS = 2_000  # More take too long to encode on the event loop.
# The output is ASCII, since some clients split lines at Unicode's other line ends.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def json_response(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_ENCODER.encode(value).encode(), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


def _encoded(value: Json, *, is_bulky: bool = False) -> bytes:
    """Encode JSON. A bulky value is encoded in pieces, since the fast encoder would hold the GIL throughout."""
    if not is_bulky:
        return _ENCODER.encode(value).encode()
    encoded = bytearray()
    for piece in _ENCODER.iterencode(value):
        encoded += piece.encode()
    return bytes(encoded)


def _logprobs_in(scores: list[Scored]) -> int:
    return sum(max(1, len(scored.likeliest)) for scored in scores)


def _bytes_of_scores(tokens: int, logprobs: int) -> int:
    return 200 * tokens + 110 * logprobs  # This is their size as Python objects.


def _client_left() -> ApiError:
    return ApiError("The client left before its reply was complete.", status=499)


async def _read_body(receive: Receive, reservation: Reservation) -> bytes:
    body, length, has_more = bytearray(), 0, True
    # A client that is cut off while it sends never reads the error. So a little more is read, and dropped.
    while has_more and length <= 32 * MOST_REQUEST_BYTES:
        with reservation.waiting_for_client():
            message = await receive()
        if message["type"] == "http.disconnect":
            raise _client_left()
        part, has_more = message.get("body", b""), message.get("more_body", False)
        length += len(part)
        if length <= MOST_REQUEST_BYTES:
            body += part
            reservation.add(len(part))
    if length > MOST_REQUEST_BYTES:
        text = f"The request has more than the limit of {MOST_REQUEST_BYTES:,} bytes. Send a smaller one."
        raise ApiError(text, status=413, code="request_too_large")
    return bytes(body)


async def _watch(receive: Receive, reservation: Reservation) -> None:
    while (await receive())["type"] != "http.disconnect":
        await asyncio.sleep(0)
    reservation.end(_client_left())


class Replying(Response):
    """This response reads its own request, so that it can limit the body and notice a client that leaves."""

    def __init__(self, service: Service, limits: Limits, read: Callable[[bytes], Job]) -> None:
        super().__init__()
        self._service, self._limits, self._read = service, limits, read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay = None
        try:
            async with self._limits.reserve() as reservation:
                body = await _read_body(receive, reservation)
                watcher = asyncio.create_task(_watch(receive, reservation))
                try:
                    relay = _Relay(
                        self._service, self._limits, await self._prepare(body, reservation), reservation, send
                    )
                    await relay.run()
                finally:
                    watcher.cancel()
        except ApiError as error:
            error.__traceback__ = error.__context__ = None  # Their cycles would keep the job until the next collection.
            # Ending a response that has begun could block on a client that does not read, unless it has left.
            if not (relay and relay.has_begun):
                await error_response(error)(scope, receive, send)
            elif error.status == 499:
                with contextlib.suppress(OSError):
                    await send({"type": "http.response.body"})

    async def _prepare(self, body: bytes, reservation: Reservation) -> Job:
        # Some templates take a time that grows with the square of the number of messages.
        lane = self._limits.lane_for(max(len(body), 200 * body.count(b'"role"')))
        try:
            job = await lane.run(partial(self._read, body))
            reservation.add(job.nbytes)
            if job.grammars:
                is_known = all(map(self._service.vocabulary.has_tried, job.grammars))
                await (lane if is_known else self._limits.new_grammars).run(partial(self._service.constrain, job))
        except SchemaError as problem:
            raise as_api_error(problem) from None
        return job


class _Relay:
    """A relay writes a job's events to its client, as a stream or as one body."""

    def __init__(self, service: Service, limits: Limits, job: Job, reservation: Reservation, send: Send) -> None:
        self._worker, self._limits, self._job, self._reservation, self._send = (
            service.worker,
            limits,
            job,
            reservation,
            send,
        )
        self._builder = ResponseBuilder(job, service.name, service.vocabulary)
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._unposted: dict[int, list[Event]] = {}
        self._echoed = [len(g.prompt) * max(1, g.top_logprobs or 0) * g.scores_prompt for g in job.generations]
        self.has_begun = False

    async def run(self) -> None:
        generations = self._job.generations
        self._reservation.add(
            _bytes_of_scores(sum(len(g.prompt) for g in generations if g.scores_prompt), sum(self._echoed))
        )
        for index, generation in enumerate(generations):
            generation.send = partial(self._post, asyncio.get_running_loop(), index)
        try:
            self._worker.submit(generations)
            await (self._stream() if self._job.streams else self._whole())
        finally:
            for generation in generations:
                generation.cancelled = True
                generation.send = ignore  # A cycle would keep the job until the next collection.
            self._worker.wake()

    def _post(self, loop: asyncio.AbstractEventLoop, index: int, event: Event) -> None:
        """Pass an event from the scheduler's thread to the event loop."""
        if event.error:
            event = Event(error=as_api_error(event.error))  # The original's traceback would hold on to KV pages.
        elif not self._job.streams:
            self._unposted.setdefault(index, []).append(event)
            if not event.finish and len(self._unposted[index]) < _GATHERED_EVENTS:
                return
            event = Event.joined(self._unposted.pop(index))
        self._job.client.posted += 1
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    async def _next_event(self) -> tuple[int, Event]:
        item, client = await self._events.get(), self._job.client
        client.written += 1
        if client.posted - client.written >= MOST_UNREAD_EVENTS:
            self._worker.wake()
        if client.written % 16 == 0:  # While events and the socket are both ready, this task never yields.
            await asyncio.sleep(0)
        return item

    async def _whole(self) -> None:
        gathered: dict[int, list[Event]] = {}
        left, logprobs = len(self._job.generations), sum(self._echoed)
        while left:
            index, event = await self._next_event()
            if event.error:
                raise event.error
            logprobs += _logprobs_in(event.scored)
            if logprobs > MOST_HELD_LOGPROBS:
                message = f"The reply has more than the limit of {MOST_HELD_LOGPROBS:,} log-probabilities. Stream it."
                raise ApiError(message, "logprobs")
            text_bytes = 4 * (len(event.parts.content) + len(event.parts.reasoning))
            self._reservation.add(text_bytes + _bytes_of_scores(len(event.scored), _logprobs_in(event.scored)))
            gathered.setdefault(index, []).append(event)
            left -= event.finish is not None

        def encode() -> bytes:
            whole = self._builder.whole({index: Event.joined(gathered.pop(index)) for index in [*gathered]})
            return _encoded(whole, is_bulky=logprobs > 10 * _BULKY_LOGPROBS)

        body = await self._encode(encode, logprobs)
        self._reservation.add(len(body))
        await self._begin({"content-type": "application/json", "content-length": str(len(body))})
        await self._write(body, is_last=True)

    async def _stream(self) -> None:
        def encode(chunks: Callable[[], list[Json]], is_bulky: bool = False) -> bytes:
            return b"".join(b"data: %b\n\n" % _encoded(chunk, is_bulky=is_bulky) for chunk in chunks())

        await self._begin(_STREAM_HEADERS)
        left = len(self._job.generations)
        while left:
            index, event = await self._next_event()
            if event.error:
                return await self._write(b"data: %b\n\n" % _encoded(as_api_error(event.error).body), is_last=True)
            logprobs, self._echoed[index] = self._echoed[index] + _logprobs_in(event.scored), 0
            chunks = partial(self._builder.chunks, index, event)
            await self._write(await self._encode(partial(encode, chunks, logprobs > 10 * _BULKY_LOGPROBS), logprobs))
            left -= event.finish is not None
        await self._write(encode(self._builder.last_chunks) + b"data: [DONE]\n\n", is_last=True)

    async def _encode(self, encode: Callable[[], bytes], logprobs: int) -> bytes:
        if logprobs <= _BULKY_LOGPROBS:
            return encode()
        return await self._limits.lane_for(_bytes_of_scores(0, logprobs)).run(encode)

    async def _begin(self, headers: dict[str, str]) -> None:
        if unused := self._job.unused:
            headers = headers | {IGNORED_HEADER.lower(): ", ".join(quote(name[:64], safe="[]") for name in unused)}
        self.has_begun = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        """Send the data in pieces, since the HTTP server would buffer all that it is given at once."""
        for start in range(0, max(len(data), is_last), _WRITE_BYTES):
            has_more = not is_last or start + _WRITE_BYTES < len(data)
            piece = {"type": "http.response.body", "body": data[start : start + _WRITE_BYTES], "more_body": has_more}
            try:
                with self._reservation.waiting_for_client():
                    await self._send(piece)
            except OSError:  # Some servers report a closed connection this way.
                raise _client_left() from None
