"""What all requests share: the front end, the limits across requests, and the way back from the engine thread."""

import asyncio
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from logitd.encoding.rows import TokenTable
from logitd.engine.task import Update
from logitd.errors import InvalidRequestError, OverloadedError
from logitd.frontend.frontend import Frontend
from logitd.frontend.job import Job, absorb
from logitd.server.bodies import ANY_MODEL, AnyBody, parse_body
from logitd.server.failures import HttpError
from logitd.server.logs import Logs
from logitd.server.metrics import Metrics
from logitd.server.settings import MIB, ServerSettings

if TYPE_CHECKING:
    from logitd.server.exchange import Exchange

# Over all streams. Writing more would take the GIL from the engine, so beyond this, chunks carry several tokens.
_MOST_CHUNKS_PER_SECOND = 8000
_TIMER_RESOLUTION = 0.001


class Service:
    """Apart from `parse`, `check_model` and `_deliver`, everything here runs on the event loop."""

    def __init__(self, frontend: Frontend, settings: ServerSettings) -> None:
        self.frontend = frontend
        self.engine = frontend.engine
        self.settings = settings
        self.model_names = settings.served_model_name or [frontend.config.model]
        self.started_at = int(time.time())
        self.table = TokenTable(frontend.tokenizer.token_strings, frontend.tokenizer.token_bytes)
        self.logs = Logs(settings)
        self.metrics = Metrics(self.engine.stats)
        # Three pools, so that slow tokenising never holds a reply back and a waiting /pause holds back neither.
        self.readers = ThreadPoolExecutor(8, "logitd-reader")
        self.writers = ThreadPoolExecutor(4, "logitd-writer")
        self.controllers = ThreadPoolExecutor(8, "logitd-controller")

        self.charges: dict[Exchange, int] = {}  # Bytes, for each open exchange.
        self.waiting: set[Exchange] = set()
        self.due: set[asyncio.Event] = set()  # Of streams with tokens to send.
        self._next_wake = 0.0
        self._wake_timer: asyncio.TimerHandle | None = None
        self._charged = 0
        self._budget = int(settings.max_result_memory_mib * MIB)
        self._loop: asyncio.AbstractEventLoop
        self.metrics.open_requests.set_function(self.charges.__len__)
        self.metrics.result_bytes.set_function(lambda: self._charged)

    def parse(self, data: bytes, model: type[AnyBody], query: Mapping[str, str]) -> AnyBody:
        body = parse_body(data, model, query)
        self.check_model(body.model)
        return body

    def check_model(self, name: str | None) -> None:
        if name not in (*ANY_MODEL, *self.model_names):
            message = f"model {name!r:.200} is not served here; this server has {self.model_names[0]!r}"
            raise HttpError(404, message, "model", "model_not_found")

    def fault(self) -> HttpError | None:
        """Say why the engine cannot serve, if it cannot."""
        if self.engine.failure:
            return HttpError(503, "the engine has died", code="engine_dead")
        if (seconds := self.engine.stalled_for()) > self.settings.watchdog_timeout:
            return HttpError(503, f"the engine has been stuck in one step for {seconds:.0f} s", code="engine_hung")
        return None

    def enqueue(self, exchange: "Exchange") -> None:
        if fault := self.fault():
            raise fault
        if len(self.waiting) >= self.settings.max_queued_requests:
            raise OverloadedError(f"{len(self.waiting)} requests are waiting already (--max-queued-requests)")
        self.waiting.add(exchange)

    def reserve(self, exchange: "Exchange", size: int) -> None:
        """Raise an exchange's charge to `size` bytes, or refuse it."""
        if size > self._budget:
            limit = f"the server allows {self._budget / MIB:g} MiB for all requests (--max-result-memory-mib)"
            raise InvalidRequestError(f"this request needs {size / MIB:,.1f} MiB, and {limit}")
        if self._charged + size - self.charges[exchange] > self._budget:
            raise self._out_of_memory()
        self.charge(exchange, size)

    def charge(self, exchange: "Exchange", size: int) -> None:
        """Note what an exchange holds now. Past the budget, the one that holds the most is dropped."""
        if exchange not in self.charges:
            return
        self._charged += size - self.charges[exchange]
        self.charges[exchange] = size
        if self._charged > self._budget:
            largest = max(self.charges, key=self.charges.__getitem__)
            largest.interrupt(self._out_of_memory())
            self.release(largest)

    def release(self, exchange: "Exchange") -> None:
        self._charged -= self.charges.pop(exchange, 0)
        self.waiting.discard(exchange)

    def interrupt_all(self, error: HttpError) -> None:
        for exchange in self.charges:
            exchange.interrupt(error)

    def start(self, job: Job, tenant: str) -> None:
        self._loop = asyncio.get_running_loop()
        job.start(self._deliver, tenant)

    def _deliver(self, updates: list[Update]) -> None:
        # The weights change on the engine thread, so only there is the fingerprint sure to be that of these updates.
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._step, updates, self.engine.fingerprint)

    def _step(self, updates: list[Update], fingerprint: str) -> None:
        now = time.time()
        for job in absorb(updates):
            if job.waiter:
                job.waiter.advance(now, fingerprint)
        if self.due and not self._wake_timer:
            wait = self._next_wake - time.monotonic()
            if wait < _TIMER_RESOLUTION:
                self._wake_streams()
            else:
                self._wake_timer = self._loop.call_later(wait, self._wake_streams)

    def _wake_streams(self) -> None:
        self._wake_timer = None
        self._next_wake = time.monotonic() + len(self.due) / _MOST_CHUNKS_PER_SECOND
        for progress in self.due:
            progress.set()
        self.due.clear()

    def _out_of_memory(self) -> OverloadedError:
        return OverloadedError("the server's memory for results is full (--max-result-memory-mib)")
