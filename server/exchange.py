"""One request's life: read it, admit it, wait for the engine, and answer."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logitd.cancellation import run_cancellable
from logitd.encoding.document import Document
from logitd.errors import EngineError
from logitd.server.failures import ClientGoneError, HttpError, as_http_error
from logitd.server.replies import GenerationReply, Reply
from logitd.server.report import Report
from logitd.server.service import Service
from logitd.server.transport import Transport
from logitd.server.uploads import Upload

T = TypeVar("T")

# A job that holds more than this is read in a thread.
_INLINE_BYTES = 512 * 1024
# Bodies up to this size are read even when memory is full, or a paused server could not be resumed.
_FREE_BODY_BYTES = 64 * 1024


class Pending(NamedTuple):
    """An answer that waits for the engine, and holds no thread meanwhile."""

    outcome: Future[Any]
    describe: Callable[[Any], dict[str, Any]]


Answer = Reply | Pending | dict[str, Any]


class Exchange(Response):
    """Reads the body, and passes it to `handle` in `pool`."""

    def __init__(
        self, service: Service, pool: Executor, handle: Callable[[bytes | Path], Answer], upload: Upload | None = None
    ) -> None:
        super().__init__()
        self._service = service
        self._pool, self._handle, self._upload = pool, handle, upload
        self._reply: Reply | None = None
        self._progress = asyncio.Event()
        self._interruption: Exception | None = None
        self._ended = threading.Event()
        self._advanced = False
        self._sending_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        self.client: str = scope["client_key"]
        self._loop = asyncio.get_running_loop()
        self._transport = Transport(scope, receive, send, service.settings, service.writers)
        self._report = Report(service.logs, service.metrics, scope["request_id"], scope["route"].path)
        failure = None
        try:
            await self._serve_until_interrupted(scope["request_id"])
        except Exception as error:
            fault = service.fault() if isinstance(error, EngineError) else None
            failure = as_http_error(self._interruption or fault or error)
        # Only the plain fields go on: the traceback would keep the job's arrays alive.
        failure = failure and HttpError(failure.status, str(failure), failure.param, failure.code)
        self._report.finished(self._reply, failure)
        ending = self._reply.stream_ending(failure) if failure and isinstance(self._reply, GenerationReply) else b""
        self._reply = self._interruption = None
        if failure:
            await self._transport.send_failure(failure, ending)

    def interrupt(self, error: Exception) -> None:
        """End the exchange with this error, wherever it is waiting."""
        if self._interruption is None and not self._ended.is_set():
            self._interruption = error
            self._deadline.reschedule(0)

    async def _serve_until_interrupted(self, request_id: str) -> None:
        listener = None
        self._timer = self._loop.call_later(1, self._check)
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._service.admission.open(self)
                prepare = partial(self._prepare, await self._transport.read_body(self._reserve_for_body, self._upload))
                listener = asyncio.create_task(self._listen())
                answer = await self._loop.run_in_executor(self._pool, run_cancellable, prepare, self._ended)
                del prepare
                if isinstance(answer, Reply):
                    self._start(answer, request_id)
                    await (self._stream(answer) if answer.streamed else self._send_whole(answer))
                else:
                    if isinstance(answer, Pending):
                        answer = answer.describe(await asyncio.wrap_future(answer.outcome))
                    await self._transport.send_whole(await self._offload(partial(Document, answer)))
        finally:
            self._ended.set()
            self._service.admission.close(self)
            self._timer.cancel()
            if self._upload:
                self._upload.discard()
            if listener:
                listener.cancel()
            if self._reply:
                self._service.stop(self._reply.job)

    def _reserve_for_body(self, size: int) -> None:
        if size > _FREE_BODY_BYTES:
            self._service.admission.reserve(self, size)

    async def _listen(self) -> None:
        await self._transport.wait_for_disconnect()
        self.interrupt(ClientGoneError())

    def _check(self) -> None:
        self._timer = self._loop.call_later(1, self._check)
        if self._transport.stalled:
            self.interrupt(HttpError(408, "the client moved no bytes for too long (--client-timeout)", code="timeout"))
        elif self._reply and not self._reply.job.done and (fault := self._service.fault()):
            self.interrupt(fault)

    def _prepare(self, data: bytes | Path) -> Answer:
        answer = self._handle(data)
        if isinstance(answer, Reply):
            self._report.describe(answer)
        elif isinstance(answer, Pending) and self._ended.is_set():
            answer.outcome.cancel()
        return answer

    def _start(self, reply: Reply, request_id: str) -> None:
        service = self._service
        if fault := service.fault():
            raise fault
        service.engine.check_awake()
        service.admission.reserve(self, reply.held_bytes)
        service.admission.enqueue(self)
        reply.sign(request_id, service.models.in_reply(reply.body.model))
        self._reply = reply
        self._report.queued()
        service.start(reply.job, self.client, partial(self._advance, reply))

    def _advance(self, reply: Reply, now: float) -> None:
        """Take note that a step has added to the job."""
        service = self._service
        self._report.advanced(reply, now)
        if reply.job.done or (reply.streamed and not self._advanced):
            self._progress.set()
        elif reply.streamed:
            service.pacer.due.add(self._progress)
        if not self._advanced:
            self._advanced = True
            service.admission.dequeue(self)
        service.admission.charge(self, reply.held_bytes + self._sending_bytes)

    async def _read(self, reply: Reply, read: Callable[[], T]) -> T:
        """Take what is new from the job. It stays charged until the next read, since it is still to be sent."""
        held = reply.held_bytes
        result = read() if held < _INLINE_BYTES else await self._offload(read)
        self._sending_bytes = max(0, held - reply.held_bytes)
        return result

    async def _send_whole(self, reply: Reply) -> None:
        await self._progress.wait()
        await self._transport.send_whole(await self._read(reply, lambda: Document(reply.whole())))

    async def _stream(self, reply: Reply) -> None:
        assert isinstance(reply, GenerationReply)
        await self._transport.open_stream()
        done = False
        while not done:
            await self._progress.wait()
            self._progress.clear()
            done = reply.job.done
            await self._transport.send_events(await self._read(reply, reply.stream_events))
        await self._transport.close_stream(reply.stream_ending(None))

    async def _offload(self, work: Callable[[], T]) -> T:
        return await self._loop.run_in_executor(self._service.writers, work)
