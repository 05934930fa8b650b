"""The HTTP response to a job: it submits the job, relays its events, and cancels it if the client leaves."""

import asyncio
import contextlib
import json
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from taut.lm.server.errors import ApiError
from taut.lm.server.generation import Event, ignore
from taut.lm.server.service import Job, Service
from taut.lm.server.shapes import Json, Shapes

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _encoded(value: Json) -> bytes:
    """In ASCII, since some clients split lines at Unicode's other line ends."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encoded(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


class Replying(Response):
    def __init__(self, service: Service, job: Job) -> None:
        super().__init__()
        self._service, self._job = service, job
        self._shapes = Shapes(job, service.name, service.vocabulary)
        self._events: asyncio.Queue[tuple[int, Event] | None] = asyncio.Queue()  # None if the client has left.
        self._gathered: dict[int, Event] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for index, generation in enumerate(self._job.generations):
            generation.send = partial(self._post, asyncio.get_running_loop(), index)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            self._service.scheduler.submit(self._job.generations)
            if self._job.request.stream:
                with contextlib.suppress(OSError):  # As some servers report a closed connection.
                    await self._stream(send)
            elif whole := await self._whole():
                await json_response(whole)(scope, receive, send)
            else:
                await Response(status_code=499)(scope, receive, send)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        finally:
            watcher.cancel()
            for generation in self._job.generations:
                generation.cancelled = True
                generation.send = ignore  # A cycle would keep the job until the next collection.

    def _post(self, loop: asyncio.AbstractEventLoop, index: int, event: Event) -> None:
        """On the scheduler's thread. A reply that is not streamed wakes the loop once."""
        if not self._job.request.stream and not event.error:
            whole = self._gathered.setdefault(index, Event())
            whole.text, whole.finish = whole.text + event.text, event.finish
            whole.scored += event.scored
            if not (event := whole).finish:
                return
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            await asyncio.sleep(0)
        for generation in self._job.generations:
            generation.cancelled = True
        self._events.put_nowait(None)

    async def _whole(self) -> Json | None:
        for _ in self._job.generations:
            if (item := await self._events.get()) is None:
                return None
            if item[1].error:
                raise item[1].error
        return await asyncio.to_thread(self._shapes.whole, self._gathered)

    async def _stream(self, send: Send) -> None:
        async def write(chunks: list[Json], ending: bytes | None = None) -> None:
            body = b"".join(b"data: %b\n\n" % _encoded(chunk) for chunk in chunks) + (ending or b"")
            await send({"type": "http.response.body", "body": body, "more_body": ending is None})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        left = len(self._job.generations)
        while left:
            if (item := await self._events.get()) is None:
                return await write([], b"")
            if item[1].error:
                return await write([item[1].error.body], b"")
            await write(self._shapes.chunks(*item))
            left -= item[1].finish is not None
        await write(self._shapes.last_chunks(), b"data: [DONE]\n\n")
