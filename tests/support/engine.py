"""Drives the engine directly, with ids."""

from dataclasses import dataclass, field
from queue import SimpleQueue

import numpy as np

from logitd.engine.config import EngineConfig
from logitd.engine.engine import Engine
from logitd.engine.startup import tuned_backend
from logitd.engine.task import Task


@dataclass
class Outcome:
    task: Task
    tokens: list = field(default_factory=list)
    records: bytes = b""
    finish_reason: str | None = None

    @property
    def rows(self):
        return np.frombuffer(self.records, self.task.scores.dtype)

    @property
    def bits(self):
        prompt_rows = self.task.prompt_rows
        return self.tokens, self.records, None if prompt_rows is None else prompt_rows.tobytes(), self.finish_reason


class Driver:
    def __init__(self, model, backend_factory=tuned_backend, **settings):
        self.engine = Engine(EngineConfig(model=str(model), **settings), backend_factory)
        self._updates = SimpleQueue()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()

    def submit(self, *requests):
        """Each request is a dict of `Task` fields."""
        outcomes = [Outcome(Task(deliver=self._updates.put, **request)) for request in requests]
        for outcome in outcomes:
            outcome.task.owner = outcome
        self.engine.submit([outcome.task for outcome in outcomes])
        return outcomes

    def read_step(self):
        for update in self._updates.get(timeout=120):
            outcome = update.task.owner
            assert outcome.finish_reason is None
            outcome.tokens += [] if update.token_id is None else [update.token_id]
            outcome.records += update.row
            outcome.finish_reason = update.finish_reason

    def wait(self, outcomes):
        while not all(outcome.finish_reason for outcome in outcomes):
            self.read_step()
        return outcomes

    def run_all(self, *requests):
        return self.wait(self.submit(*requests))

    def run(self, **request):
        return self.run_all(request)[0]
