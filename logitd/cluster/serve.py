"""Replicas of the server under Ray Serve, behind a router that keeps a shared prefix on one of them."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from hashlib import blake2b
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from logitd.cluster.placement import worker_resources
from logitd.engine.config import EngineConfig
from logitd.errors import StartupError
from logitd.frontend.limits import Limits
from logitd.server.failures import HttpError
from logitd.server.settings import MIB, ServerSettings
from logitd.settings import split_settings

_INPUT_FIELDS = ("prompt_token_ids", "token_ids", "prompt", "messages", "input", "context", "items", "continuations")
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")


class RaySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    replicas: int = Field(default=2, ge=1)
    replica_requests: int = Field(default=128, ge=1, description="open requests at which a replica passes new ones on")
    prefix_bytes: int = Field(default=512, ge=1, description="how much of an input decides its replica")


def build_app(args: Mapping[str, Any]) -> Any:
    """The builder for `serve run`. `args` are the flags of `logitd serve` and the fields of `RaySettings`."""
    # Ray's proxy owns the socket, and may listen anywhere.
    parts = split_settings({**args, "host": "0.0.0.0"}, EngineConfig, Limits, ServerSettings, RaySettings)
    config, limits, settings, cluster = parts
    if not (settings.api_key or settings.allow_unauthenticated):
        raise StartupError("Ray's proxy may let other machines in; set LOGITD_API_KEY or allow_unauthenticated=true")
    if unusable := {"host", "port", "enable_weight_updates"} & args.keys():
        raise StartupError(f"{min(unusable)} does not work under Ray Serve; leave it out")
    replicas = serve.deployment(
        Replica,
        num_replicas=cluster.replicas,
        max_ongoing_requests=cluster.replica_requests,
        ray_actor_options=worker_resources(cluster.replicas, config),
        request_router_config=RequestRouterConfig(
            request_router_class="ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
            request_router_kwargs={"num_fallback_replicas": cluster.replicas - 1},
        ),
    )
    router = serve.deployment(
        Router,
        max_ongoing_requests=cluster.replicas * cluster.replica_requests,
        max_queued_requests=settings.max_queued_requests,
        ray_actor_options={"num_cpus": 0},
    )
    return router.bind(replicas.bind(config, limits, settings), cluster.prefix_bytes, settings)


class Replica:
    """The ordinary app, which checks keys and limits as it does anywhere."""

    def __init__(self, config: EngineConfig, limits: Limits, settings: ServerSettings) -> None:
        # Only replicas need torch.
        from logitd.engine.engine import Engine
        from logitd.frontend.frontend import Frontend
        from logitd.server.app import create_app

        self._app = create_app(Frontend(Engine(config), config, limits), settings)

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """Yield the reply's ASGI messages. Ray cancels this when the client leaves."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message] = asyncio.Queue(1)
        inbox.put_nowait({"type": "http.request", "body": body})

        async def run() -> None:
            await self._app(scope, inbox.get, outbox.put)
            await outbox.put({})

        task = asyncio.create_task(run())
        try:
            while message := await outbox.get():
                yield message
        finally:
            task.cancel()

    def check_health(self) -> None:
        if fault := self._app.state.service.fault():
            raise RuntimeError(str(fault))


class Router:
    def __init__(self, replicas: Any, prefix_bytes: int, settings: ServerSettings) -> None:
        self._replicas = replicas
        self._prefix_bytes = prefix_bytes
        self._settings = settings

    async def __call__(self, request: Request) -> Response:
        try:
            body = await self._read_body(request)
        except TimeoutError:
            return HttpError(408, "the client moved no bytes for too long (client_timeout)", code="timeout").response()
        scope = {key: request.scope[key] for key in _SCOPE_KEYS if key in request.scope}
        handle = self._replicas.options(stream=True, session_id=self._affinity(body))
        messages = handle.respond.remote(scope, bytes(body))
        try:
            start = await anext(messages)
        except RayError:
            return HttpError(503, "the replica with this request was lost; send it again").response()
        response = StreamingResponse((message.get("body", b"") async for message in messages), start["status"])
        response.raw_headers = [pair for pair in start["headers"] if pair[0] != b"x-request-id"]  # Ray's proxy adds it.
        return response

    async def _read_body(self, request: Request) -> bytearray:
        body, pieces = bytearray(), request.stream()
        while len(body) <= self._settings.max_body_mib * MIB:  # A little more is enough for the replica to refuse it.
            async with asyncio.timeout(self._settings.client_timeout):
                if not (piece := await anext(pieces, b"")):
                    break
            body += piece
        return body

    def _affinity(self, body: bytearray) -> str:
        """Hash the start of the input. Requests without one get no key, and go anywhere."""
        try:
            fields = orjson.loads(body)
            text = orjson.dumps(next(fields[name] for name in _INPUT_FIELDS if fields.get(name)))
        except (ValueError, TypeError, AttributeError, StopIteration):
            return ""
        return blake2b(text.lstrip(b"[")[: self._prefix_bytes], digest_size=8).hexdigest()
