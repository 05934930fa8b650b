"""Define the routes, and check who may use them."""

import hmac
import ipaddress
import time
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from taut.lm.server.errors import ApiError, shutting_down
from taut.lm.server.limits import Limits
from taut.lm.server.replying import IGNORED_HEADER, Replying, error_response, json_response
from taut.lm.server.responses import Json
from taut.lm.server.service import Service

_ROUTES = "GET /v1/models, POST /v1/completions, POST /v1/chat/completions, GET /health and GET /metrics"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _check_caller(request: Request, key: str | None) -> None:
    if key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
            message = "The API key is missing or wrong. Send it as the header Authorization: Bearer KEY."
            raise ApiError(message, status=401, code="invalid_api_key")
    elif (origin := request.headers.get("origin")) is not None:  # Any web page can make a browser call loopback.
        try:
            host = urlsplit(origin).hostname
        except ValueError:
            host = None
        if not is_loopback(host):
            raise ApiError(
                f"A page from {origin!r:.80} may not use a server that has no API key. Set --api-key.", status=403
            )


def create_app(service: Service) -> ASGIApp:
    app, started = FastAPI(openapi_url=None), int(time.time())
    pages = ".*" if service.settings.api_key else r"https?://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?"
    app.add_middleware(
        CORSMiddleware,
        allow_origin_regex=pages,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=[IGNORED_HEADER],
    )
    limits = Limits(service.settings.max_streams + service.settings.max_queue)

    async def check_caller(request: Request) -> None:
        _check_caller(request, service.settings.api_key)

    def card() -> Json:
        return {
            "id": service.name,
            "object": "model",
            "created": started,
            "owned_by": "taut",
            "max_model_len": service.context,
        }

    guarded = [Depends(check_caller)]

    @app.post("/v1/completions", dependencies=guarded)
    async def completions() -> Response:
        return Replying(service, limits, service.complete)

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat() -> Response:
        return Replying(service, limits, service.chat)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return json_response({"object": "list", "data": [card()]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> Response:
        if name != service.name:
            raise ApiError(
                f"There is no model {name!r:.80} here. Ask for {service.name!r}.",
                "model",
                status=404,
                code="model_not_found",
            )
        return json_response(card())

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        return Response(generate_latest(service.worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"}) if service.worker.is_open else error_response(shutting_down())

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"There is no {request.method} {request.scope['path']:.200}. The routes are {_ROUTES}."
        return json_response(
            ApiError(message, status=error.status_code).body, error.status_code, dict(error.headers or {})
        )

    @app.exception_handler(Exception)
    async def fail(_: Request, error: Exception) -> Response:
        return error_response(ApiError("The server failed; its log says why.", status=500))

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        async def count(message: Message) -> None:
            if message["type"] == "http.response.start" and "/v1/" in scope["path"]:
                service.worker.metrics.requests.labels(message["status"]).inc()
            await send(message)

        await app(scope, receive, count)

    return counted
