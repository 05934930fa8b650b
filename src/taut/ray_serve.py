"""Run replicas of `taut serve` on Ray Serve, from a config that imports `taut.ray_serve:build`. See docs/serving.md."""

import asyncio
import os
from dataclasses import fields
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from taut.errors import InputError, check_integer
from taut.extras import require_extra
from taut.lm.server.app import create_app
from taut.lm.server.settings import GRACE_SECONDS, PoolSettings, ServerSettings
from taut.lm.server.starting import open_pool
from taut.loading import open_in_transformers

require_extra("ray", "taut.ray_serve", "ray")

from ray import serve

__all__ = ["build"]

# Ray admits this many requests beyond a replica's queue, so that taut itself answers 429 and /health gets through.
_SPARE_REQUESTS = 16


class _Forward(Response):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class _Replica:
    def __init__(self, settings: ServerSettings) -> None:
        self._pool = open_pool(settings, PoolSettings(), open_in_transformers)
        self._app = create_app(self._pool)

    async def __call__(self, request: Request) -> Response:
        return _Forward(self._app)

    def check_health(self) -> None:
        if not self._pool.is_open:
            raise RuntimeError("the scheduler has stopped")

    async def __del__(self) -> None:
        if hasattr(self, "_pool"):
            await asyncio.to_thread(self._pool.close)


def build(args: dict[str, Any]) -> serve.Application:
    """Build the Ray Serve application.

    `args` holds `model`, `replicas`, and the options of `taut serve` that apply to one model, with _ in place of -.
    """
    given: dict[str, Any] = {"api_key": os.environ.get("TAUT_API_KEY") or None, "threads": 1} | args
    replicas, known = given.pop("replicas", 1), [field.name for field in fields(ServerSettings)]
    if given.get("model") is None or given.keys() - known:
        found = f"have {min(given.keys() - known)}" if given.keys() - known else "lack model"
        raise InputError(f"The args {found}; expected model, and any of replicas, {', '.join(known[1:])}.")
    check_integer("replicas", replicas, 1)
    settings = ServerSettings(**given)
    check_integer("threads", settings.threads, 1)
    deployment = serve.deployment(
        name="taut",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": settings.threads},
        max_ongoing_requests=settings.max_streams + settings.max_queue + _SPARE_REQUESTS,
        max_queued_requests=settings.max_queue + _SPARE_REQUESTS,
        graceful_shutdown_timeout_s=2 * GRACE_SECONDS,
        health_check_period_s=2,
    )
    return deployment(_Replica).bind(settings)
