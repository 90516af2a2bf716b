"""How an exception reads to an HTTP caller."""

import json
import logging
import traceback
from collections.abc import Mapping

from starlette.responses import Response

from logitd.errors import (
    AbortedError,
    EngineError,
    InvalidRequestError,
    LogitdError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}


class HttpError(LogitdError):
    """A failure with its status, which can be sent as a reply or as a stream event."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def fields(self) -> dict[str, str | None]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def json(self) -> bytes:
        # A message may quote the caller's lone surrogate, which orjson refuses.
        return json.dumps({"error": self.fields()}, separators=(",", ":")).encode()

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return Response(self.json(), self.status, headers or _HEADERS.get(self.status), "application/json")


class ClientGoneError(HttpError):
    def __init__(self, message: str = "the client closed the connection") -> None:
        super().__init__(499, message, code="client_gone")


def as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case UnavailableError():
            return HttpError(503, str(error), code=error.code)
        case InvalidRequestError():
            return HttpError(404 if isinstance(error, UnknownModelError) else 400, str(error), error.param, error.code)
        case OverloadedError():
            return HttpError(429, str(error), code="overloaded")
        case AbortedError():
            return HttpError(503, str(error), code="aborted")
        case EngineError():
            logger.error("a request failed in the engine", exc_info=error)
            return HttpError(500, str(error), code="engine_error")
    # Outside the engine an exception's message may quote a prompt, so only its type and its stack are logged.
    stack = "".join(traceback.format_tb(error.__traceback__))
    logger.error("a request failed with %s\n%s", type(error).__name__, stack)
    return HttpError(500, "the server failed on this request; its log has the cause", code="internal_error")
