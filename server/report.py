"""What the logs and the metrics learn about one request."""

import time
from typing import Any

from logitd.server.failures import HttpError
from logitd.server.logs import Logs
from logitd.server.metrics import Metrics
from logitd.server.replies import Reply


class Report:
    def __init__(self, logs: Logs, metrics: Metrics, request_id: str, route: str) -> None:
        self._logs, self._metrics = logs, metrics
        self._id, self._route = request_id, route
        self._fields: dict[str, Any] = {"request_id": request_id, "route": route}
        self._arrived_at = self._queued_at = time.time()
        self._advanced_at: float | None = None
        logs.trace("received", request_id)

    def describe(self, reply: Reply) -> None:
        """This decodes the prompts, so call it in a thread."""
        self._fields |= self._logs.request_fields(reply)

    def queued(self) -> None:
        self._queued_at = time.time()
        self._logs.record("received", self._fields)
        self._logs.trace("queued", self._id, self._queued_at)

    def advanced(self, reply: Reply, now: float) -> None:
        if self._advanced_at:
            self._metrics.inter_token.observe(now - self._advanced_at)
        else:
            scheduled_at = reply.job.scheduled_at or now
            self._metrics.queue_time.observe(scheduled_at - self._queued_at)
            self._metrics.first_token.observe(now - self._arrived_at)
            self._logs.trace("scheduled", self._id, scheduled_at)
            self._logs.trace("first_token", self._id, now)
        self._advanced_at = now

    def finished(self, reply: Reply | None, failure: HttpError | None) -> None:
        """`reply` is None unless the request was queued."""
        seconds, status = time.time() - self._arrived_at, failure.status if failure else 200
        self._metrics.requests.labels(self._route, status).inc()
        outcome: dict[str, Any] = {"status": status, "seconds": round(seconds, 3)}
        if failure:
            outcome["error"] = failure.code or failure.param
        if reply:
            self._metrics.duration.observe(seconds)
            outcome |= self._logs.result_fields(reply)
        else:
            self._logs.record("received", self._fields)
        self._logs.record("finished", self._fields | outcome)
        self._logs.trace("finished", self._id)
