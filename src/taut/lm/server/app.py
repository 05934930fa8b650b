"""Define the routes."""

from collections.abc import Callable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from taut.errors import TautError
from taut.lm.server.access import LOOPBACK_PAGES, check_caller
from taut.lm.server.apis import models, openai_completions
from taut.lm.server.apis.exchange import Exchange, openai_error
from taut.lm.server.bodies import Json
from taut.lm.server.errors import ApiError, as_api_error, shutting_down
from taut.lm.server.limits import Limits
from taut.lm.server.page import add_page
from taut.lm.server.pool import Pool
from taut.lm.server.relay import IGNORED_HEADER
from taut.lm.server.replying import Replying, json_response
from taut.lm.server.request_log import recorded

_API_PATHS = ("/v1/", "/api/", "/infill", "/tokenize", "/detokenize")


def _is_anthropic(request: Request) -> bool:
    return request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers


def _error_shape(request: Request) -> Callable[[ApiError], Json]:
    return openai_error


def _error_response(request: Request, error: ApiError, headers: dict[str, str] | None = None) -> Response:
    return json_response(_error_shape(request)(error), error.status, error.headers | (headers or {}))


def _add_exchanges(router: APIRouter, pool: Pool) -> None:
    """Add the routes whose body names a model."""
    limits = Limits(pool.settings.max_streams + pool.settings.max_queue)

    def add(path: str, new_exchange: Callable[[], Exchange]) -> None:
        @router.post(path)
        async def reply(request: Request) -> Response:
            return Replying(pool, limits, new_exchange(), _error_shape(request))

    add("/v1/completions", openai_completions.Completion)
    add("/v1/chat/completions", openai_completions.ChatCompletion)


def _add_lookups(router: APIRouter, pool: Pool) -> None:
    """Add the routes that have no body. FastAPI runs those that are not async, and so may read the disk, on threads."""

    @router.get("/v1/models")
    def list_models(request: Request) -> Response:
        return json_response(models.model_list(pool, for_anthropic=_is_anthropic(request)))

    @router.get("/v1/models/{name:path}")
    def describe_model(request: Request, name: str) -> Response:
        listing = pool.catalog.named(name)
        return json_response(models.model_cards(pool, [listing], for_anthropic=_is_anthropic(request))[0])

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(pool.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _add_error_handlers(app: FastAPI, routes: list[str]) -> None:
    @app.exception_handler(TautError)
    async def refuse(request: Request, problem: TautError) -> Response:
        return _error_response(request, as_api_error(problem))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        listed = ", ".join(route for route in routes if (" /api/" in route) == path.startswith("/api/"))
        message = f"There is no {request.method} {path:.200}. The routes are {listed}."
        return _error_response(request, ApiError(message, status=error.status_code), dict(error.headers or {}))

    @app.exception_handler(Exception)
    async def fail(request: Request, _: Exception) -> Response:
        return _error_response(request, ApiError("The server failed; its log says why.", status=500))


def create_app(pool: Pool) -> ASGIApp:
    app, key = FastAPI(openapi_url=None), pool.settings.api_key
    app.add_middleware(
        CORSMiddleware,
        allow_origin_regex=".*" if key else LOOPBACK_PAGES,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=[IGNORED_HEADER],
    )

    async def check(request: Request) -> None:
        check_caller(request, key)

    guarded = APIRouter(dependencies=[Depends(check)])
    _add_exchanges(guarded, pool)
    _add_lookups(guarded, pool)
    app.include_router(guarded)
    add_page(app)

    @app.get("/health")
    async def health(request: Request) -> Response:
        return json_response({"status": "ok"}) if pool.is_open else _error_response(request, shutting_down())

    routes = [
        f"{min(route.methods)} {route.path_format}"
        for route in guarded.routes
        if isinstance(route, APIRoute) and route.methods
    ]
    _add_error_handlers(app, [*routes, "GET /health"])

    def count(path: str, status: int) -> None:
        if any(part in path for part in _API_PATHS):
            pool.metrics.requests.labels(status).inc()

    return recorded(app, count, lambda line: pool.log(line))
