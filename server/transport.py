"""The bytes of one request and of its reply, which go out only as fast as the client takes them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from logitd.encoding.document import Document
from logitd.server.failures import ClientGoneError, HttpError
from logitd.server.settings import MIB, ServerSettings
from logitd.server.uploads import SIGNATURE_BYTES, Upload, is_safetensors, refuse_pickle

_JSON = [(b"content-type", b"application/json")]
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Transport:
    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: ServerSettings, writers: Executor) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._settings, self._writers = settings, writers
        self._blocked_at: float | None = None  # Since when the client has been waited for.
        self._started = self._mid_document = False

    @property
    def stalled(self) -> bool:
        return self._blocked_at is not None and time.monotonic() - self._blocked_at > self._settings.client_timeout

    async def read_body(self, on_growth: Callable[[int], None], upload: Upload | None = None) -> bytes | Path:
        """With an `upload`, a body that is a safetensors file is saved there, and its path is returned."""
        pieces, start = self._pieces(), b""
        if upload:
            while len(start) < SIGNATURE_BYTES and (piece := await anext(pieces, b"")):
                start += piece
            if is_safetensors(start):
                return await upload.save(start, pieces)
            refuse_pickle(start)
        limit = self._settings.max_body_mib
        declared = int(Headers(scope=self._scope).get("content-length", 0))
        parts, size = [start], len(start)
        while max(size, declared) <= limit * MIB:
            if not (piece := await anext(pieces, b"")):
                return b"".join(parts)
            parts.append(piece)
            on_growth(size := size + len(piece))
        raise HttpError(413, f"the body is larger than {limit:g} MiB (--max-body-mib)", code="body_too_large")

    async def _pieces(self) -> AsyncIterator[bytes]:
        """Of the body. None is empty."""
        more = True
        while more:
            self._blocked_at = time.monotonic()
            message = await self._receive()
            self._blocked_at = None
            if message["type"] == "http.disconnect":
                raise ClientGoneError
            more = message.get("more_body", False)
            if piece := message.get("body"):
                yield piece

    async def wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def send_whole(self, document: Document) -> None:
        self._mid_document = True
        if document.small:
            data = bytes(document)
            await self._send_head([*_JSON, (b"content-length", b"%d" % len(data))])
            await self._write(data, more=False)
        else:
            await self._send_head(_JSON)
            await self._write_pieces(iter(document))
            await self._write(b"", more=False)

    async def open_stream(self) -> None:
        await self._send_head(_EVENTS)

    async def send_events(self, events: Document) -> None:
        if events.small:
            await self._write(bytes(events))
        else:
            self._mid_document = True
            await self._write_pieces(iter(events))
            self._mid_document = False

    async def close_stream(self, ending: bytes) -> None:
        await self._write(ending, more=False)

    async def send_failure(self, failure: HttpError, stream_ending: bytes) -> None:
        """In the middle of a document nothing can be said, and the connection is just dropped."""
        if not self._started:
            await failure.response()(self._scope, self._receive, self._send)
        elif not self._mid_document:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.client_timeout):
                    await self.close_stream(stream_ending)

    async def _send_head(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._started = True

    async def _write_pieces(self, pieces: Iterator[bytes]) -> None:
        while piece := await asyncio.get_running_loop().run_in_executor(self._writers, next, pieces, b""):
            await self._write(piece)

    async def _write(self, data: bytes, more: bool = True) -> None:
        # The server makes this wait while the client is behind, so one piece at most is buffered.
        self._blocked_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self._blocked_at = None
