"""Define the routes."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from taut.errors import TautError
from taut.lm.server.access import LOCAL_PAGES, check_caller
from taut.lm.server.apis import (
    anthropic,
    llama_cpp,
    models,
    ollama,
    ollama_models,
    openai_completions,
    openai_responses,
)
from taut.lm.server.apis.exchange import Exchange, openai_error
from taut.lm.server.apis.response_store import ResponseStore
from taut.lm.server.bodies import Json
from taut.lm.server.errors import ApiError, as_api_error, shutting_down
from taut.lm.server.limits import Limits
from taut.lm.server.page import add_page
from taut.lm.server.pool import Pool
from taut.lm.server.relay import COMPRESSED_HEADER, IGNORED_HEADER
from taut.lm.server.replying import Replying, json_response
from taut.lm.server.request_log import recorded

_LLAMA_CPP_PATHS = ("/infill", "/tokenize", "/detokenize")
_API_PATHS = ("/v1/", "/api/", *_LLAMA_CPP_PATHS)


def _path_of(request: Request) -> str:
    """Return the path without the prefix that Ray Serve may have put the server under."""
    return str(request.scope["path"].removeprefix(request.scope.get("root_path", "")))


def _is_anthropic(request: Request) -> bool:
    return _path_of(request).startswith("/v1/messages") or "anthropic-version" in request.headers


def _error_shape(request: Request) -> Callable[[ApiError], Json]:
    if (path := _path_of(request)).startswith("/api/"):
        return ollama.error_body
    if path in _LLAMA_CPP_PATHS:
        return llama_cpp.error_body
    return anthropic.error_body if _is_anthropic(request) else openai_error


def _error_response(request: Request, error: ApiError, headers: dict[str, str] | None = None) -> Response:
    return json_response(_error_shape(request)(error), error.status, error.headers | (headers or {}))


def _add_exchanges(router: APIRouter, pool: Pool, responses: ResponseStore) -> None:
    """Add the routes whose body names a model."""
    limits = Limits(pool.settings.max_streams + pool.settings.max_queue)

    def add(path: str, new_exchange: Callable[[], Exchange]) -> None:
        @router.post(path)
        async def reply(request: Request) -> Response:
            return Replying(pool, limits, new_exchange(), _error_shape(request))

    add("/v1/completions", openai_completions.Completion)
    add("/v1/chat/completions", openai_completions.ChatCompletion)
    add("/v1/responses", partial(openai_responses.Responses, responses))
    add("/v1/responses/input_tokens", partial(openai_responses.InputTokens, responses))
    add("/v1/messages", anthropic.Messages)
    add("/v1/messages/count_tokens", anthropic.CountTokens)
    add("/api/chat", ollama.Chat)
    add("/api/generate", ollama.Generate)
    add("/api/show", ollama_models.Show)
    add("/infill", llama_cpp.Infill)
    add("/tokenize", llama_cpp.Tokenize)
    add("/detokenize", llama_cpp.Detokenize)


def _add_status(router: APIRouter, pool: Pool) -> None:
    """Add the list of models and the metrics. FastAPI runs routes that are not async, and read the disk, on threads."""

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


def _add_lookups(router: APIRouter, pool: Pool, responses: ResponseStore) -> None:
    """Add the other routes that have no body."""

    @router.get("/v1/responses/{name}")
    async def retrieve_response(request: Request, name: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError("stream cannot replay a stored response. Leave it out.", "stream")
        return Response(responses.response(name), media_type="application/json")

    @router.delete("/v1/responses/{name}")
    async def delete_response(name: str) -> Response:
        responses.remove(name)
        return json_response({"id": name, "object": "response", "deleted": True})

    @router.get("/api/tags")
    def tags() -> Response:
        return json_response(ollama_models.tags(pool))

    @router.get("/api/ps")
    def running() -> Response:
        return json_response(ollama_models.running(pool))

    @router.get("/api/version")
    async def version() -> Response:
        return json_response(ollama_models.version())


def _add_error_handlers(app: FastAPI, routes: list[str]) -> None:
    @app.exception_handler(TautError)
    async def refuse(request: Request, problem: TautError) -> Response:
        return _error_response(request, as_api_error(problem))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = _path_of(request)
        if path.startswith("/api/") and (refusal := ollama_models.unsupported(path)):
            return _error_response(request, refusal)
        listed = ", ".join(route for route in routes if (" /api/" in route) == path.startswith("/api/"))
        message = f"There is no {request.method} {path:.200}. The routes are {listed}."
        return _error_response(request, ApiError(message, status=error.status_code), dict(error.headers or {}))

    @app.exception_handler(Exception)
    async def fail(request: Request, _: Exception) -> Response:
        return _error_response(request, ApiError("The server failed; its log says why.", status=500))


def _guarded_router(key: str | None, *, takes_any_host: bool = False) -> APIRouter:
    async def check(request: Request) -> None:
        check_caller(request, key, takes_any_host=takes_any_host)

    return APIRouter(dependencies=[Depends(check)])


def create_app(pool: Pool) -> ASGIApp:
    app, key = FastAPI(openapi_url=None), pool.settings.api_key
    app.add_middleware(
        CORSMiddleware,
        allow_origin_regex=".*" if key else LOCAL_PAGES,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=[IGNORED_HEADER, COMPRESSED_HEADER],
    )

    guarded, responses = _guarded_router(key), ResponseStore()
    # A server of one model may stand behind a proxy without a key. These routes then show nothing of the user's store.
    status = _guarded_router(key, takes_any_host=pool.settings.model is not None)
    _add_exchanges(guarded, pool, responses)
    _add_lookups(guarded, pool, responses)
    _add_status(status, pool)
    app.include_router(guarded)
    app.include_router(status)
    add_page(app)

    @app.get("/health")
    async def health(request: Request) -> Response:
        return json_response({"status": "ok"}) if pool.is_open else _error_response(request, shutting_down())

    routes = [
        f"{min(route.methods)} {route.path_format}"
        for route in (*guarded.routes, *status.routes)
        if isinstance(route, APIRoute) and route.methods
    ]
    _add_error_handlers(app, [*routes, "GET /health"])

    def count(path: str, status: int) -> None:
        if any(part in path for part in _API_PATHS):
            pool.metrics.requests.labels(status).inc()

    return recorded(app, count, lambda line: pool.log(line))
