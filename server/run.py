"""`logitd serve`: one process from taking the port to its exit status."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys

import uvicorn

from logitd.engine.config import EngineConfig
from logitd.engine.frontend.limits import Limits
from logitd.errors import StartupError
from logitd.server.failures import HttpError
from logitd.server.settings import ServerSettings

logger = logging.getLogger(__name__)

# The engine thread gives up the GIL for every kernel, and waits this long at most to win it back from a busy loop.
_SWITCH_INTERVAL = 0.0002
_LAST_WORDS_SECONDS = 2  # For error replies to reach their clients before the process ends.


def serve(settings: ServerSettings, config: EngineConfig, limits: Limits) -> int:
    with _bind(settings) as listener:
        # These take seconds to import, and the mistakes above should be reported first.
        from logitd.engine.engine import Engine
        from logitd.engine.frontend.frontend import Frontend
        from logitd.server.app import create_app

        engine = Engine(config)
        try:
            app = create_app(Frontend(engine, config, limits), settings)
        except BaseException:
            engine.close()
            raise
        service = app.state.service
        sys.setswitchinterval(_SWITCH_INTERVAL)
        # A full collection would otherwise walk every object of torch and transformers, with all streams stopped.
        gc.freeze()

        class Server(uvicorn.Server):
            async def startup(self, sockets: list[socket.socket] | None = None) -> None:
                await super().startup(sockets)
                host = f"[{settings.host}]" if ":" in settings.host else settings.host
                logger.info("serving %s on http://%s:%d", config.model, host, listener.getsockname()[1])

            async def on_tick(self, counter: int) -> bool:
                return await super().on_tick(counter) or engine.failure is not None

            async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
                logger.info("stopping; %d requests are still open", len(service.charges))
                stopping = HttpError(503, "the server is shutting down", code="shutting_down")
                asyncio.get_running_loop().call_later(settings.shutdown_timeout, service.interrupt_all, stopping)
                await super().shutdown(sockets)

        options = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            # Longer than clients and proxies keep theirs, so that we never close one that a request is entering.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=int(settings.shutdown_timeout) + _LAST_WORDS_SECONDS,
        )
        # uvicorn raises the signal again once it has drained, which would turn a clean stop into a killed process.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        Server(options).run([listener])

    if fault := service.fault():
        logger.error("exiting: %s", fault, exc_info=engine.failure)
        os._exit(1)  # A stuck thread would block an ordinary exit.
    engine.close()
    return 0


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
