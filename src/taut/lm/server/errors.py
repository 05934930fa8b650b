"""A failure as the OpenAI API reports it."""

from typing import Any

from taut.errors import TautError

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(TautError):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return (
            {"Retry-After": "1"}
            if self.status in (429, 503)
            else {"WWW-Authenticate": "Bearer"}
            if self.status == 401
            else {}
        )


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down. Try again when it is back.", status=503, code="shutting_down")
