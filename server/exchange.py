"""One request's life: read it, admit it, wait for the engine, and send the reply as fast as the client takes it."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logitd.encoding.document import Document
from logitd.errors import EngineError
from logitd.server.failures import ClientGoneError, HttpError, as_http_error
from logitd.server.replies import GenerationReply, Reply
from logitd.server.service import Service
from logitd.server.settings import MIB

T = TypeVar("T")

_JSON = [(b"content-type", b"application/json")]
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DONE = b"data: [DONE]\n\n"

# What Python holds for a sequence, a prompt token and a generated token, beside their score rows.
_TASK_BYTES, _PROMPT_TOKEN_BYTES, _TOKEN_BYTES = 2048, 40, 160
# A job that holds more than this is read in a thread.
_INLINE_BYTES = 512 * 1024
# Bodies up to this size are read even when memory is full, or a paused server could not be resumed.
_FREE_BODY_BYTES = 64 * 1024


class Exchange(Response):
    """Reads the body, and passes it to `handle` in `pool`. That returns a job's reply, or a plain JSON value."""

    def __init__(self, service: Service, pool: Executor, handle: Callable[[bytes], Reply | dict[str, Any]]) -> None:
        super().__init__()
        self._service = service
        self._pool, self._handle = pool, handle
        self._reply: Reply | None = None
        self._progress = asyncio.Event()
        self._interruption: Exception | None = None
        self._log_fields: dict[str, Any] = {}
        self._arrived_at = self._queued_at = time.time()
        self._advanced_at: float | None = None
        self._blocked_at: float | None = None  # Since when the client has been waited for.
        self._started = self._mid_document = False
        self._input_bytes = self._sending_bytes = self._tokens_read = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._id, self._send = scope["request_id"], send
        self._loop = asyncio.get_running_loop()
        self._service.logs.trace("received", self._id)
        failure = None
        try:
            await self._serve_until_interrupted(scope, receive)
        except Exception as error:
            fault = self._service.fault() if isinstance(error, EngineError) else None
            failure = as_http_error(self._interruption or fault or error)
        # Only the plain fields go on: the traceback would keep the job's arrays alive.
        failure = failure and HttpError(failure.status, str(failure), failure.param, failure.code)
        self._close(scope["route"].path, failure)
        if failure and not self._started:
            await failure.response()(scope, receive, send)
        elif failure and not self._mid_document:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._service.settings.client_timeout):
                    await self._write(b"data: " + failure.json() + b"\n\n" + _DONE, more=False)

    def interrupt(self, error: Exception) -> None:
        """End the exchange with this error, wherever it is waiting."""
        if self._interruption is None and self in self._service.charges:
            self._interruption = error
            self._deadline.reschedule(0)

    def advance(self, now: float, fingerprint: str) -> None:
        """Take note that a step has added to the job."""
        assert self._reply
        service, job = self._service, self._reply.job
        if self._advanced_at:
            service.metrics.inter_token.observe(now - self._advanced_at)
        else:
            service.waiting.discard(self)
            scheduled_at = min(task.scheduled_at or now for task in job.tasks)
            service.metrics.queue_time.observe(scheduled_at - self._queued_at)
            service.metrics.first_token.observe(now - self._arrived_at)
            service.logs.trace("scheduled", self._id, scheduled_at)
            service.logs.trace("first_token", self._id, now)
        if job.done or (self._reply.streamed and not self._advanced_at):
            self._progress.set()
        elif self._reply.streamed:
            service.due.add(self._progress)
        self._advanced_at = now
        self._reply.head["system_fingerprint"] = fingerprint
        service.charge(self, self._held_bytes(self._reply) + self._sending_bytes)

    async def _serve_until_interrupted(self, scope: Scope, receive: Receive) -> None:
        listener = None
        self._timer = self._loop.call_later(1, self._check)
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._service.charges[self] = 0
                data = await self._read_body(scope, receive)
                listener = asyncio.create_task(self._listen(receive))
                result = await self._loop.run_in_executor(self._pool, self._prepare, data)
                del data
                if isinstance(result, Reply):
                    self._start(result, scope)
                    await (self._stream(result) if result.streamed else self._answer(result))
                else:
                    await self._send_whole(await self._offload(lambda: Document(result)))
        finally:
            self._service.release(self)
            self._timer.cancel()
            if listener:
                listener.cancel()
            if self._reply:
                self._reply.job.abort()
                self._reply.job.waiter = None

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        limit = self._service.settings.max_body_mib
        declared = int(Headers(scope=scope).get("content-length", 0))
        parts: list[bytes] = []
        size, more = 0, True
        while max(size, declared) <= limit * MIB:
            if not more:
                self._blocked_at = None
                return b"".join(parts)
            self._blocked_at = time.monotonic()
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientGoneError
            parts.append(message.get("body", b""))
            size, more = size + len(parts[-1]), message.get("more_body", False)
            if size > _FREE_BODY_BYTES:
                self._service.reserve(self, size)
        raise HttpError(413, f"the body is larger than {limit:g} MiB (--max-body-mib)", code="body_too_large")

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ClientGoneError())

    def _check(self) -> None:
        self._timer = self._loop.call_later(1, self._check)
        if self._blocked_at and time.monotonic() - self._blocked_at > self._service.settings.client_timeout:
            self.interrupt(HttpError(408, "the client moved no bytes for too long (--client-timeout)", code="timeout"))
        elif self._reply and not self._reply.job.done and (fault := self._service.fault()):
            self.interrupt(fault)

    def _prepare(self, data: bytes) -> Reply | dict[str, Any]:
        result = self._handle(data)
        if isinstance(result, Reply):
            self._log_fields = self._service.logs.request_fields(result)
        return result

    def _start(self, reply: Reply, scope: Scope) -> None:
        service, job = self._service, reply.job
        self._input_bytes = (
            len(job.tasks) * _TASK_BYTES + (job.prompt_tokens + reply.repeated_tokens) * _PROMPT_TOKEN_BYTES
        )
        service.enqueue(self)
        service.reserve(self, self._held_bytes(reply))
        service.logs.record("received", {"request_id": self._id, "route": scope["route"].path, **self._log_fields})
        reply.sign(self._id, service.model_names[0])
        self._reply, job.waiter, self._queued_at = reply, self, time.time()
        service.logs.trace("queued", self._id, self._queued_at)
        service.start(job, scope["tenant"])

    def _held_bytes(self, reply: Reply) -> int:
        unread = reply.job.completion_tokens - self._tokens_read
        return self._input_bytes + reply.job.held_bytes + unread * _TOKEN_BYTES

    async def _read(self, reply: Reply, read: Callable[[], T]) -> T:
        """Take what is new from the job. It stays charged until the next read, since it is still to be sent."""
        held = self._held_bytes(reply)
        self._tokens_read = reply.job.completion_tokens
        result = read() if held < _INLINE_BYTES else await self._offload(read)
        self._sending_bytes = max(0, held - self._held_bytes(reply))
        return result

    async def _answer(self, reply: Reply) -> None:
        await self._progress.wait()
        await self._send_whole(await self._read(reply, lambda: Document(reply.whole())))

    async def _send_whole(self, document: Document) -> None:
        self._mid_document = True
        if document.small:
            data = bytes(document)
            await self._send_head([*_JSON, (b"content-length", b"%d" % len(data))])
            await self._write(data, more=False)
        else:
            await self._send_head(_JSON)
            await self._write_pieces(iter(document))
            await self._write(b"", more=False)

    async def _stream(self, reply: Reply) -> None:
        assert isinstance(reply, GenerationReply)

        def read() -> Document:
            return Document(*reply.chunks(), prefix=b"data: ", suffix=b"\n\n")

        await self._send_head(_EVENTS)
        done = False
        while not done:
            await self._progress.wait()
            self._progress.clear()
            done = reply.job.done
            events = await self._read(reply, read)
            if events.small:
                await self._write(bytes(events))
            else:
                self._mid_document = True
                await self._write_pieces(iter(events))
                self._mid_document = False
        await self._write(_DONE, more=False)

    async def _send_head(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._started = True

    async def _write_pieces(self, pieces: Iterator[bytes]) -> None:
        while piece := await self._offload(lambda: next(pieces, b"")):
            await self._write(piece)

    async def _write(self, data: bytes, more: bool = True) -> None:
        # The server makes this wait while the client is behind, so one piece at most is buffered.
        self._blocked_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self._blocked_at = None

    async def _offload(self, work: Callable[[], T]) -> T:
        return await self._loop.run_in_executor(self._service.writers, work)

    def _close(self, route: str, failure: HttpError | None) -> None:
        service, reply = self._service, self._reply
        seconds, status = time.time() - self._arrived_at, failure.status if failure else 200
        service.metrics.requests.labels(route, status).inc()
        fields = {"request_id": self._id, "route": route}
        outcome: dict[str, Any] = {"status": status, "seconds": round(seconds, 3)}
        if failure:
            outcome["error"] = failure.code or failure.param
        if reply:
            service.metrics.duration.observe(seconds)
            outcome |= service.logs.result_fields(reply)
        else:
            service.logs.record("received", fields | self._log_fields)
        service.logs.record("finished", fields | self._log_fields | outcome)
        service.logs.trace("finished", self._id)
        self._reply = self._interruption = None
