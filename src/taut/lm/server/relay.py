"""Write a response to its client, and relay a job's events into it."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

from starlette.types import Send

from taut.lm.generate.generation import Event, Scored, ignore
from taut.lm.generate.prompt_compression import Outcome
from taut.lm.server.apis.exchange import ENCODER, Exchange, Writer
from taut.lm.server.bodies import MOST_NAMED, Json
from taut.lm.server.errors import ApiError, as_api_error
from taut.lm.server.job import MOST_UNREAD_EVENTS, Job
from taut.lm.server.limits import Limits, Reservation
from taut.lm.server.settings import MOST_HELD_LOGPROBS
from taut.lm.server.worker import Worker

IGNORED_HEADER = "Taut-Ignored"
COMPRESSED_HEADER = "Taut-Compressed"
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_PING_SECONDS = 15
_WRITE_BYTES = 65_536
_GATHERED_EVENTS = 64  # A reply that is not streamed wakes the event loop only after this many events.
_BULKY_LOGPROBS = 2_000  # More take too long to encode on the event loop.


def encoded(value: Json, *, is_bulky: bool = False) -> bytes:
    """Encode JSON. A bulky value is encoded in pieces, since the fast encoder would hold the GIL throughout."""
    if not is_bulky:
        return ENCODER.encode(value).encode()
    data = bytearray()
    for piece in ENCODER.iterencode(value):
        data += piece.encode()
    return bytes(data)


def _logprobs_in(scores: list[Scored]) -> int:
    return sum(max(1, len(scored.likeliest)) for scored in scores)


def _bytes_of_scores(tokens: int, logprobs: int) -> int:
    return 200 * tokens + 110 * logprobs  # This is their size as Python objects.


def client_left() -> ApiError:
    return ApiError("The client left before its reply was complete.", status=499)


class Output:
    """This writes one response to its client."""

    def __init__(self, exchange: Exchange, reservation: Reservation, send: Send) -> None:
        self.exchange, self.reservation, self._send = exchange, reservation, send
        self.has_begun = False

    async def send_whole(self, body: bytes) -> None:
        self.reservation.add(len(body))
        await self.begin({"content-type": "application/json", "content-length": str(len(body))})
        await self.write(body, is_last=True)

    async def begin(self, headers: dict[str, str]) -> None:
        if unused := self.exchange.unused[:MOST_NAMED]:
            headers = headers | {IGNORED_HEADER.lower(): ", ".join(quote(name[:64], safe="[]") for name in unused)}
        if outcomes := self.exchange.compressed[-MOST_NAMED:]:
            headers = headers | {COMPRESSED_HEADER.lower(): ", ".join(map(self._described, outcomes))}
        self.has_begun = True
        listed = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": listed})

    def _described(self, outcome: Outcome) -> str:
        name = quote(self.exchange.spelt(f"messages[{outcome.index}]")[:64], safe="[]")
        whole = "" if outcome.dropped else f";whole={outcome.reason}"
        return f"{name};tokens={outcome.tokens};kept={outcome.kept_tokens}{whole}"

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        """Send the data in pieces, since the HTTP server would buffer all that it is given at once."""
        for start in range(0, max(len(data), is_last), _WRITE_BYTES):
            has_more = not is_last or start + _WRITE_BYTES < len(data)
            piece = {"type": "http.response.body", "body": data[start : start + _WRITE_BYTES], "more_body": has_more}
            try:
                with self.reservation.waiting_for_client():
                    await self._send(piece)
            except OSError:  # Some servers report a closed connection this way.
                raise client_left() from None


class Relay:
    """A relay writes a job's events to its client, as a stream or as one body."""

    def __init__(self, worker: Worker, limits: Limits, job: Job, writer: Writer, output: Output) -> None:
        self._worker, self._limits, self._job, self._writer, self._output = worker, limits, job, writer, output
        self._reservation = output.reservation
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._unposted: dict[int, list[Event]] = {}
        self._echoed = [len(g.prompt) * max(1, g.top_logprobs or 0) * g.scores_prompt for g in job.generations]

    async def run(self) -> ApiError | None:
        """Return the error that a stream ended with, if any. An error before the response begins is raised."""
        generations = self._job.generations
        self._reservation.add(
            _bytes_of_scores(sum(len(g.prompt) for g in generations if g.scores_prompt), sum(self._echoed))
        )
        for index, generation in enumerate(generations):
            generation.send = partial(self._post, asyncio.get_running_loop(), index)
        try:
            self._worker.submit(generations)
            return await (self._stream() if self._job.streams else self._whole())
        finally:
            for generation in generations:
                generation.cancelled = True
                generation.send = ignore  # A cycle would keep the job until the next collection.
            self._worker.wake()

    def _post(self, loop: asyncio.AbstractEventLoop, index: int, event: Event) -> None:
        """Pass an event from the scheduler's thread to the event loop."""
        if event.parts.reasoning:
            self._job.reasoning_tokens[index] = self._job.generations[index].generated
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
        item, client = await self._wait_for_event(), self._job.client
        client.written += 1
        if client.posted - client.written >= MOST_UNREAD_EVENTS:
            self._worker.wake()
        if client.written % 16 == 0:  # While events and the socket are both ready, this task never yields.
            await asyncio.sleep(0)
        return item

    async def _wait_for_event(self) -> tuple[int, Event]:
        """A CPU may take minutes over a long prompt, and some clients give up on a stream that is silent so long."""
        while (ping := self._writer.ping) and self._job.streams:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PING_SECONDS):
                    return await self._events.get()
            await self._output.write(self._framed([ping]))
        return await self._events.get()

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
            whole = self._writer.whole({index: Event.joined(gathered.pop(index)) for index in [*gathered]})
            return encoded(whole, is_bulky=logprobs > 10 * _BULKY_LOGPROBS)

        await self._output.send_whole(await self._encode(encode, logprobs))

    async def _stream(self) -> ApiError | None:
        writer, output = self._writer, self._output

        def encode(index: int, event: Event, is_bulky: bool) -> bytes:
            return self._framed(writer.chunks(index, event), is_bulky=is_bulky)

        await output.begin({"content-type": writer.content_type} | _STREAM_HEADERS)
        await output.write(self._framed(writer.first_chunks()))
        left = len(self._job.generations)
        while left:
            index, event = await self._next_event()
            if event.error:
                error = output.exchange.respelt(as_api_error(event.error))
                await output.write(self._framed([writer.failure(error)]), is_last=True)
                return error
            logprobs, self._echoed[index] = self._echoed[index] + _logprobs_in(event.scored), 0
            is_bulky = logprobs > 10 * _BULKY_LOGPROBS
            await output.write(await self._encode(partial(encode, index, event, is_bulky), logprobs))
            left -= event.finish is not None
        await output.write(self._framed(writer.last_chunks()) + writer.trailer, is_last=True)
        return None

    def _framed(self, chunks: list[Json], *, is_bulky: bool = False) -> bytes:
        return b"".join(self._writer.frame(chunk, encoded(chunk, is_bulky=is_bulky)) for chunk in chunks)

    async def _encode(self, encode: Callable[[], bytes], logprobs: int) -> bytes:
        if logprobs <= _BULKY_LOGPROBS:
            return encode()
        return await self._limits.lane_for(_bytes_of_scores(0, logprobs)).run(encode)
