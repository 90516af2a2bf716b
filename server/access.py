"""Who may call the server. This is the middleware that every request passes."""

import hashlib
import ipaddress
import re
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logitd.server.failures import HttpError, as_http_error
from logitd.server.page import PAGE_PATHS
from logitd.server.settings import ServerSettings

OPEN_PATHS = ("/health", *PAGE_PATHS)
_REQUEST_ID = re.compile(r"[ -~]{1,256}")
_HOST = re.compile(r"(?:\[(?P<ipv6>.+)\]|(?P<name>[^:]+))(?::\d*)?")


class Gate:
    """Names each request, refuses those that break the access rules, and turns exceptions into error replies.

    Routes find `request_id` and `client_key` in the scope. The latter is a digest of the API key, or empty.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._digests = {_digest(key) for key in settings.api_key}
        self._origins = settings.allowed_origins
        self._on_loopback = settings.on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        scope["request_id"] = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        started = False

        async def send_named(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", scope["request_id"].encode())]
            await send(message)

        try:
            scope["client_key"] = self._check_key(scope, headers) if self._digests else self._check_keyless(headers)
            await self._app(scope, receive, send_named)
        except Exception as error:
            failure = as_http_error(error)
            if not started:
                await failure.response()(scope, receive, send_named)

    def _check_key(self, scope: Scope, headers: Headers) -> str:
        if scope["path"].removeprefix(scope.get("root_path", "")) in OPEN_PATHS:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Comparing digests, the time taken says nothing about a key.
        if scheme.lower() == "bearer" and (digest := _digest(key.strip())) in self._digests:
            return digest
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise HttpError(401, message, code="invalid_api_key")

    def _check_keyless(self, headers: Headers) -> str:
        """Keep web pages out: any page can post here, and can point a name of its own at this address."""
        host = headers.get("host", "localhost").lower()
        if self._on_loopback and not _is_literal(host):
            message = "a server without a key accepts only localhost or an IP address as Host; set --api-key"
            raise HttpError(403, message, code="host_not_allowed")
        origin = headers.get("origin")
        if origin not in (None, f"http://{host}", f"https://{host}", *self._origins) and "*" not in self._origins:
            message = "a server without a key refuses other sites' pages; list this one in --allowed-origins"
            raise HttpError(403, message, code="origin_not_allowed")
        return ""


def check_first_key(scope: Scope, settings: ServerSettings) -> None:
    """For the routes that change the server."""
    if settings.api_key and scope["client_key"] != _digest(settings.api_key[0]):
        raise HttpError(403, "only the server's first API key may change it", code="key_not_allowed")


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _is_literal(host: str) -> bool:
    if not (match := _HOST.fullmatch(host)):
        return False
    try:
        return match["name"] == "localhost" or bool(ipaddress.ip_address(match["ipv6"] or match["name"]))
    except ValueError:
        return False
