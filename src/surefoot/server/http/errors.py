"""Turns any exception into a status and a message, and those into each protocol's error body."""

import logging
import traceback
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from surefoot.core.errors import EngineUnavailable, InvalidRequest, Overloaded, RequestFailed
from surefoot.server.http.context import current_request
from surefoot.server.http.encoding import DONE, frame, json_response

logger = logging.getLogger(__name__)

MAX_MESSAGE_LENGTH = 2000  # A message may quote its request, which may be huge.

# Each status's error type: as vLLM names it, and as Anthropic does.
_TYPES = {
    400: ("BadRequestError", "invalid_request_error"),
    401: ("AuthenticationError", "authentication_error"),
    403: ("PermissionDeniedError", "permission_error"),
    404: ("NotFoundError", "not_found_error"),
    408: ("RequestTimeoutError", "timeout_error"),
    413: ("RequestTooLargeError", "request_too_large"),
    415: ("UnsupportedMediaTypeError", "invalid_request_error"),
    431: ("RequestHeadersTooLargeError", "request_too_large"),
    500: ("InternalServerError", "api_error"),
    503: ("ServiceUnavailableError", "overloaded_error"),
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None  # OpenAI's name for the error. Without one, the code is the status.
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case InvalidRequest():
                return cls(400, str(error), error.param)
            case Overloaded() | EngineUnavailable():
                return cls(503, str(error))
            case RequestFailed():
                return cls(500, str(error))
        # The exception's own text may quote a prompt, so only its type and place are logged.
        place = "".join(traceback.format_tb(error.__traceback__))
        kind, context = type(error).__name__, current_request.get(None)
        logger.error("Request %s met an unexpected %s:\n%s", context and context.id, kind, place)
        return cls(500, f"The server met an unexpected {kind}. See its log.")

    @property
    def text(self) -> str:
        """The message, short enough to send."""
        if len(self.message) <= MAX_MESSAGE_LENGTH:
            return self.message
        half = MAX_MESSAGE_LENGTH // 2
        return f"{self.message[:half]} … {self.message[-half:]}"


def openai_error(error: ApiError) -> dict[str, Any]:
    kind, _ = _TYPES.get(error.status, _TYPES[400])
    code = error.code or error.status
    return {"error": {"message": error.text, "type": kind, "param": error.param, "code": code}}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    _, kind = _TYPES.get(error.status, _TYPES[400])
    return {"type": "error", "error": {"type": kind, "message": error.text}}


def openai_failure(error: ApiError) -> bytes:
    """The last frames of a stream that cannot go on."""
    return frame(openai_error(error)) + DONE


def error_response(path: str, error: Exception) -> Response:
    """The answer to a request that failed before its reply began, in the shape its client reads."""
    failure, context = ApiError.of(error), current_request.get(None)
    anthropic = path.startswith("/v1/messages") or (context and context.from_anthropic_client)
    shape = anthropic_error if anthropic else openai_error
    response = json_response(shape(failure), failure.status)
    response.headers.update(_HEADERS.get(failure.status, {}) | failure.headers)
    return response
