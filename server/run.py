"""`logitd serve`: one process from taking the port to its exit status."""

import asyncio
import gc
import logging
import math
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, cast

import uvicorn

from logitd.engine.config import EngineConfig
from logitd.errors import StartupError
from logitd.frontend.limits import Limits
from logitd.server.connection import Connection
from logitd.server.failures import HttpError
from logitd.server.settings import ServerSettings

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)

# The engine thread gives up the GIL for every kernel, and waits this long at most to win it back from a busy loop.
_SWITCH_INTERVAL = 0.0002
_YOUNG_OBJECTS = 20_000  # Above what one step makes and drops, so that steady streams start no collection.
_GRACE_SECONDS = 2  # For error replies to reach their clients, and then for the engine to stop.


def serve(settings: ServerSettings, config: EngineConfig, limits: Limits) -> int:
    with _bind(settings) as listener:
        # These take seconds to import, and a mistake in the address should be reported first.
        from logitd.engine.engine import Engine
        from logitd.frontend.frontend import Frontend
        from logitd.server.app import create_app

        engine = Engine(config)
        status = 1
        try:
            server = _Server(create_app(Frontend(engine, config, limits), settings))
            _tune_process()
            # uvicorn raises a signal again once it has drained, which would turn a clean stop into a killed process.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            server.run([listener])
            status = 1 if engine.failure else 0
        finally:
            # A stuck step would block the exit for good.
            last_resort = threading.Timer(_GRACE_SECONDS, os._exit, [status])
            last_resort.start()
            engine.close()
            last_resort.cancel()
    return status


class _Server(uvicorn.Server):
    def __init__(self, app: "FastAPI") -> None:
        self._service = app.state.service
        connection = partial(Connection, client_timeout=self._service.settings.client_timeout)
        config = uvicorn.Config(
            app,
            http=cast(type[Connection], connection),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            # Longer than clients and proxies keep theirs, so that we never close one that a request is entering.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=math.ceil(self._service.settings.shutdown_timeout) + _GRACE_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._drop_unread()
        for listener in sockets or ():
            host, port, *_ = listener.getsockname()
            host = f"[{host}]" if ":" in host else host
            logger.info("serving %s on http://%s:%d", self._service.frontend.config.model, host, port)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.engine.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        logger.info("stopping, with %d requests still open", len(service.admission.charges))
        stopping = HttpError(503, "the server is shutting down", code="shutting_down")
        asyncio.get_running_loop().call_later(
            service.settings.shutdown_timeout, service.admission.interrupt_all, stopping
        )
        await super().shutdown(sockets)

    def _drop_unread(self) -> None:
        asyncio.get_running_loop().call_later(self._service.settings.client_timeout, self._drop_unread)
        for connection in list(self.server_state.connections):
            cast(Connection, connection).drop_if_unread()


def _tune_process() -> None:
    sys.setswitchinterval(_SWITCH_INTERVAL)
    # A full collection would otherwise walk every object of torch and transformers, with all streams stopped.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    # The usual limit of 1,024 open files is less than the queue holds. macOS may refuse to raise it.
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _bind(settings: ServerSettings) -> socket.socket:
    """Take the port before the model loads. Until it has loaded, connections wait in the backlog."""
    if not (settings.on_loopback or settings.api_key or settings.allow_unauthenticated):
        raise StartupError(f"--host {settings.host} lets other machines in; set --api-key or --allow-unauthenticated")
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        message = f"cannot listen on {settings.host} port {settings.port}: {reason}; choose another --port or --host"
        raise StartupError(message) from None
