"""Failures, in the shape of OpenAI's."""

import logging
from typing import Any, Self

from fastapi import Request
from fastapi.responses import Response

from pydflash.errors import BadTypeError, BadValueError, ModelError, OptionError
from pydflash.server.wire import json_response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> Self:
        """The generator raises these types for what it was asked. Any other is a fault."""
        if isinstance(error, cls):
            return error
        if isinstance(error, OptionError):
            return cls(400, str(error), param=error.option)
        # A `ModelError` is a chat template that fails on this conversation.
        if isinstance(error, BadValueError | BadTypeError | ModelError | UnicodeEncodeError):
            return cls(400, str(error))
        return cls.fault(error)

    @classmethod
    def fault(cls, error: Exception) -> Self:
        logging.getLogger(__package__).error("a request failed", exc_info=error)
        return cls(500, f"{type(error).__name__}: {error}")

    def as_dict(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def as_anthropic_dict(self) -> dict[str, Any]:
        error = self.as_dict()["error"]
        return {"type": "error", "error": error | {"type": "api_error"} if self.status >= 500 else error}

    def response(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix("/v1")
        anthropic = path.startswith("/messages") or "anthropic-version" in request.headers
        body = self.as_anthropic_dict() if anthropic else self.as_dict()
        return json_response(body, self.status, _HEADERS.get(self.status))


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def refuse(param: str, reason: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {reason}", param=param, code=code)
