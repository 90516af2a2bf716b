"""What all requests share, and the way back from the engine's thread to the event loop."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from logitd.encoding.rows import TokenTable
from logitd.engine.updates import Update
from logitd.frontend.dispatch import Dispatcher
from logitd.frontend.frontend import Frontend
from logitd.frontend.job import Job
from logitd.server.admission import Admission
from logitd.server.bodies import AnyBody, parse_body
from logitd.server.failures import HttpError
from logitd.server.logs import Logs
from logitd.server.metrics import Metrics
from logitd.server.pacing import Pacer
from logitd.server.settings import MIB, ServerSettings


class Service:
    """Apart from `parse` and `_deliver`, everything here runs on the event loop."""

    def __init__(self, frontend: Frontend, settings: ServerSettings) -> None:
        self.frontend = frontend
        self.engine = frontend.engine
        self.settings = settings
        self.models = frontend.models
        self.models.served = settings.served_model_name or self.models.served
        self.started_at = int(time.time())
        self.table = TokenTable(frontend.tokenizer.token_strings, frontend.tokenizer.token_bytes)
        # Room for every weight in float64, or for float32 with a tied head spelt out.
        self.most_uploaded_bytes = 8 * self.engine.weight_count + 16 * MIB
        self.admission = Admission(settings)
        self.pacer = Pacer()
        self.logs = Logs(settings)
        self.metrics = Metrics(self.engine.stats)
        self.metrics.open_requests.set_function(self.admission.charges.__len__)
        self.metrics.result_bytes.set_function(lambda: self.admission.charged)
        # Three pools, so that slow tokenising never holds a reply back and reading new weights holds back neither.
        self.readers = ThreadPoolExecutor(8, "logitd-reader")
        self.writers = ThreadPoolExecutor(4, "logitd-writer")
        self.controllers = ThreadPoolExecutor(8, "logitd-controller")
        self._dispatcher = Dispatcher(self.engine, self._deliver)
        self._watchers: dict[Job, Callable[[float], None]] = {}
        self._loop: asyncio.AbstractEventLoop

    def parse(self, data: bytes | Path, model: type[AnyBody], query: Mapping[str, object]) -> AnyBody:
        body = parse_body(data, model, query)
        self.models.adapter(body.model)
        return body

    def fault(self) -> HttpError | None:
        """Say why the engine cannot serve, if it cannot."""
        if self.engine.failure:
            return HttpError(503, "the engine has died", code="engine_dead")
        if (seconds := self.engine.stalled_for()) > self.settings.watchdog_timeout:
            return HttpError(503, f"the engine has been stuck in one step for {seconds:.0f} s", code="engine_hung")
        return None

    def start(self, job: Job, client: str, on_progress: Callable[[float], None]) -> None:
        """`on_progress` gets the time whenever a step has added to the job, until `stop`."""
        self._loop = asyncio.get_running_loop()
        self._watchers[job] = on_progress
        self._dispatcher.start(job, client, private=True)

    def stop(self, job: Job) -> None:
        del self._watchers[job]
        self._dispatcher.abort(job)

    def _deliver(self, updates: list[Update]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._absorb, updates)

    def _absorb(self, updates: list[Update]) -> None:
        now = time.time()
        for job in self._dispatcher.absorb(updates):
            self._watchers[job](now)
        self.pacer.wake_soon()
