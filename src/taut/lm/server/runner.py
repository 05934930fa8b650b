"""Run the server on one machine, with uvicorn."""

import asyncio
import contextlib
import os
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable
from types import FrameType

import uvicorn

from taut.errors import InputError, TautWarning, check_integer
from taut.lm.generate.opening import Fallback
from taut.lm.server.access import is_loopback
from taut.lm.server.app import create_app
from taut.lm.server.pool import Pool
from taut.lm.server.request_log import LogWriter
from taut.lm.server.settings import GRACE_SECONDS, PATIENCE_SECONDS, PoolSettings, ServerSettings
from taut.lm.server.starting import open_pool
from taut.system.process import CTRL_C
from taut.system.streams import drop_stalled_connections

_INTERRUPT_GRACE_SECONDS = 0.5
_INTERRUPT_SECONDS = 1.8  # The process ends this long after Ctrl-C, even in the middle of a step.


def _bind(host: str, port: int) -> socket.socket:
    check_integer("port", port, 0, 65535)
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as problem:
        reason = str(getattr(problem, "strerror", None) or problem).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {host!r:.80}, port {port}: {reason}. Choose another --host or --port."
        ) from None


class _Server(uvicorn.Server):
    def __init__(self, pool: Pool, announce: Callable[[], None]) -> None:
        options = {
            "log_level": "warning",
            "lifespan": "off",
            "ws": "none",
            "interface": "asgi3",
            "timeout_keep_alive": 75,
        }
        super().__init__(uvicorn.Config(create_app(pool), timeout_graceful_shutdown=2 * GRACE_SECONDS, **options))  # type: ignore[arg-type]
        self._pool, self._announce = pool, announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_connections())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_connections(self) -> None:
        """Abort the connections that are left after the deadline, so that no stalled client delays the exit."""
        while (deadline := self._pool.deadline) is None or time.monotonic() < deadline + 0.4:
            await asyncio.sleep(0.05)
        for connection in [*self.server_state.connections]:
            connection.transport.abort()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start shutting down. A second signal ends the grace period."""
        grace = 0 if self.should_exit else _INTERRUPT_GRACE_SECONDS if sig == CTRL_C else GRACE_SECONDS
        # A signal handler must take no lock that its own thread could be holding.
        threading.Thread(target=self._pool.drain, args=[grace]).start()
        self.should_exit = True
        if sig == CTRL_C:
            timer = threading.Timer(_INTERRUPT_SECONDS, os._exit, [0])
            timer.daemon = True
            timer.start()


def _greeting(pool: Pool, address: str, port: int) -> str:
    def url(host: str) -> str:
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    names, services = [listing.name for listing in pool.catalog.listings()], [own.service for own in pool.loaded()]
    served, limit = ", ".join(names), f"in up to {pool.budget.memory / 1e9:,.1f} GB of memory"
    if pool.catalog.may_change:
        served = f"the store's {len(names)} model{'s' * (len(names) != 1)}"
    elif len(names) == 1 and services and services[0]:
        limit = f"with up to {services[0].context:,} tokens a conversation"
    page = url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address))
    advice = "" if names else " Add a model with `taut pull`."
    return f"Serving {served} at {url(address)}/v1, {limit}.{advice} The chat page is at {page}/"


def serve(
    settings: ServerSettings,
    pooling: PoolSettings,
    fallback: Fallback,
    host: str,
    port: int,
    announce: Callable[[str], None],
    *,
    logs: bool,
) -> None:
    """Serve until SIGINT or SIGTERM."""
    with _bind(host, port) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        drop_stalled_connections(listener, PATIENCE_SECONDS)
        # While another thread prepares a request, the scheduler waits this long for the GIL, many times a step.
        sys.setswitchinterval(0.001)
        address, port = listener.getsockname()[:2]
        pool = open_pool(settings, pooling, fallback)
        if not is_loopback(address) and settings.api_key is None:
            warnings.warn(
                f"Anyone who can reach {address} may use this server. Consider --api-key.", TautWarning, stacklevel=2
            )
        line = _greeting(pool, address, port)
        with contextlib.closing(LogWriter()) as writer, contextlib.closing(pool):
            if logs:
                pool.log = writer.write
            _Server(pool, lambda: announce(line)).run([listener])
