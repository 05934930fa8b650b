"""Serve one request: read it, borrow its model, run its job, and cancel that if the client leaves."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from taut.errors import TautError
from taut.lm.generate.prompt_compression import SHORTEST_TOKENS
from taut.lm.server.apis.exchange import ENCODER, Exchange, Writer
from taut.lm.server.bodies import Json, read_json
from taut.lm.server.catalog import Listing
from taut.lm.server.errors import ApiError, as_api_error
from taut.lm.server.job import Job
from taut.lm.server.limits import Limits, Reservation
from taut.lm.server.pool import Pool
from taut.lm.server.relay import Output, Relay, client_left, encoded
from taut.lm.server.request_log import entry_of
from taut.lm.server.service import Service
from taut.lm.server.settings import MOST_REQUEST_BYTES


def json_response(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(ENCODER.encode(value).encode(), status, headers, "application/json")


async def _read_body(receive: Receive, reservation: Reservation) -> bytes:
    body, length, has_more = bytearray(), 0, True
    # A client that is cut off while it sends never reads the error. So a little more is read, and dropped.
    while has_more and length <= 32 * MOST_REQUEST_BYTES:
        with reservation.waiting_for_client():
            message = await receive()
        if message["type"] == "http.disconnect":
            raise client_left()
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
    reservation.end(client_left())


class Replying(Response):
    """This response reads its own request, so that it can limit the body and notice a client that leaves."""

    def __init__(self, pool: Pool, limits: Limits, exchange: Exchange, shape: Callable[[ApiError], Json]) -> None:
        super().__init__()
        self._pool, self._limits, self._exchange, self._shape = pool, limits, exchange, shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        output, self._entry = None, entry_of(scope)
        try:
            async with self._limits.reserve() as reservation:
                body = await _read_body(receive, reservation)
                output = Output(self._exchange, reservation, send)
                watcher = asyncio.create_task(_watch(receive, reservation))
                try:
                    await self._answer(body, output)
                finally:
                    watcher.cancel()
        except TautError as problem:
            error = self._exchange.respelt(as_api_error(problem))
            problem.__traceback__ = problem.__context__ = None  # Their cycles would keep the job until a collection.
            self._entry.failure = error.status
            # Ending a response that has begun could block on a client that does not read, unless it has left.
            if not (output and output.has_begun):
                await json_response(self._shape(error), error.status, error.headers)(scope, receive, send)
            elif error.status == 499:
                with contextlib.suppress(OSError):
                    await send({"type": "http.response.body"})

    async def _answer(self, body: bytes, output: Output) -> None:
        # Some templates take a time that grows with the square of the number of messages.
        lane = self._limits.lane_for(max(len(body), 200 * (body.count(b'"role"') + body.count(b'_id"'))))
        listing, answer = await lane.run(partial(self._read, body))
        self._entry.facts["model"] = listing.name
        if answer is not None:
            return await output.send_whole(answer)
        asked = time.monotonic()
        async with self._pool.borrow(listing, self._exchange.keep_alive) as service:
            self._exchange.load_seconds = time.monotonic() - asked
            self._entry.facts |= {"load": f"{seconds:.2f}s"} if (seconds := self._exchange.load_seconds) > 0.01 else {}
            may_compress = service.compressor and len(body) >= SHORTEST_TOKENS  # That can take many seconds.
            prepared = await (self._limits.compressing if may_compress else lane).run(partial(self._prepare, service))
            if isinstance(prepared, bytes):
                return await output.send_whole(prepared)
            job, writer = prepared
            output.reservation.add(job.nbytes)
            if job.grammars:
                is_known = all(map(service.vocabulary.has_tried, job.grammars))
                await (lane if is_known else self._limits.new_grammars).run(partial(service.constrain, job))
            try:
                if failure := await Relay(service.worker, self._limits, job, writer, output).run():
                    self._entry.failure = failure.status
            finally:
                self._entry.add_job(job)

    def _read(self, body: bytes) -> tuple[Listing, bytes | None]:
        self._exchange.read(read_json(body))
        listing = self._pool.catalog.find(self._exchange.model)
        answer = self._exchange.answer_unloaded(self._pool, listing)
        return listing, None if answer is None else encoded(answer)

    def _prepare(self, service: Service) -> tuple[Job, Writer] | bytes:
        if isinstance(prepared := self._exchange.prepare(service), dict):
            return encoded(prepared, is_bulky=True)
        self._exchange.name_unused(prepared[0].unused)
        self._exchange.compressed = prepared[0].compressed
        return prepared
