"""Drives the engine directly, with ids."""

from dataclasses import dataclass, field, replace
from queue import SimpleQueue

import numpy as np

from logitd.engine.config import EngineConfig
from logitd.engine.engine import Engine
from logitd.engine.request import PromptIds, Request, Sampling, SequenceInput
from logitd.engine.startup import tuned_backend


def make_request(prompt, *, endings=None, samples=1, sample_index=0, sampling=None, **fields):
    """Deals flat fields out. Each of `endings` follows the prompt as a sequence of its own, `samples` times."""

    def take(kind):
        return {name: fields.pop(name) for name in kind.__dataclass_fields__ if name in fields}

    prompts = [PromptIds(prompt, len(prompt), ending) for ending in endings or [[]]]
    own, sampling = take(SequenceInput), replace(sampling or Sampling(), **take(Sampling))
    sequences = [SequenceInput(ids, sample_index=sample_index + n, **own) for ids in prompts for n in range(samples)]
    return Request(sequences, sampling, **fields)


@dataclass(eq=False)
class Outcome:
    """One sequence's updates, joined."""

    request: Request
    index: int
    tokens: list = field(default_factory=list)
    versions: list = field(default_factory=list)  # Of each token's weights.
    records: bytes = b""
    opening: object = None
    first_version: int | None = None
    finish_reason: str | None = None
    cause: object = None

    def add(self, update):
        assert self.finish_reason is None
        assert not (self.opening and update.opening)
        if update.opening:
            self.opening, self.first_version = update.opening, update.weights.version
        if update.token_id is not None:
            self.tokens.append(update.token_id)
            self.versions.append(update.weights.version)
        self.records += update.row
        self.finish_reason, self.cause = update.finish_reason, update.cause

    @property
    def prompt(self):
        return self.request.sequences[self.index].prompt.between()

    @property
    def prompt_rows(self):
        return self.opening.prompt_rows

    @property
    def rows(self):
        return np.frombuffer(self.records, self.request.scores.dtype)

    @property
    def bits(self):
        prompt_rows = None if self.prompt_rows is None else self.prompt_rows.tobytes()
        return self.tokens, self.records, prompt_rows, self.finish_reason


def outcomes_of(request):
    return [Outcome(request, index) for index in range(len(request.sequences))]


class Driver:
    def __init__(self, model, backend_factory=tuned_backend, **settings):
        self.engine = Engine(EngineConfig(model=str(model), **settings), backend_factory)
        self._updates = SimpleQueue()
        self._deliver = self._updates.put
        self._outcomes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()

    def submit(self, *requests):
        """Each request is a dict for `make_request`. Returns an outcome per sequence."""
        made = [make_request(**request) for request in requests]
        self._outcomes |= {request: outcomes_of(request) for request in made}
        for request in made:
            self.engine.submit(request, self._deliver)
        return [outcome for request in made for outcome in self._outcomes[request]]

    def read_step(self):
        for update in self._updates.get(timeout=120):
            self._outcomes[update.request][update.sequence].add(update)

    def wait(self, outcomes):
        while not all(outcome.finish_reason for outcome in outcomes):
            self.read_step()
        return outcomes

    def run_all(self, *requests):
        return self.wait(self.submit(*requests))

    def run(self, **request):
        return self.run_all(request)[0]
