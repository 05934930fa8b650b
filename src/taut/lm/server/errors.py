"""Describe a failed request. Each API gives it a shape of its own."""

import logging

from taut.errors import TautError
from taut.lm.generate.grammar import SchemaError

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_log = logging.getLogger("taut")


class ApiError(TautError):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def kind(self) -> str:
        return "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")

    @property
    def with_param(self) -> str:
        """Return the message for an API that has no other place for the field at fault."""
        return f"{self.param}: {self}" if self.param and not str(self).startswith(self.param) else str(self)

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": "1"}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}


def as_api_error(problem: BaseException) -> ApiError:
    """Return what the client is told about a failed reply. Log the failure if it is the server's own."""
    if isinstance(problem, ApiError):
        return problem
    if isinstance(problem, SchemaError):
        return ApiError(str(problem), problem.param)
    if isinstance(problem, MemoryError):
        return ApiError("The server ran out of memory. Its --cache-memory should be lowered.", status=503)
    is_expected = isinstance(problem, TautError)
    _log.error("A reply failed: %s", str(problem), exc_info=None if is_expected else problem)
    return ApiError(str(problem) if is_expected else "The server failed; its log says why.", status=500)


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down. Try again when it is back.", status=503, code="shutting_down")
