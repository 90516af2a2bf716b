"""Starts jobs in the engine, and hands each its updates."""

from dataclasses import replace
from queue import SimpleQueue
from typing import Self

from logitd.engine.engine import Deliver, Engine
from logitd.engine.request import Request
from logitd.engine.updates import Update
from logitd.frontend.job import Job


class Dispatcher:
    """For one thread. `deliver` must get each step's updates to that thread's `absorb`."""

    def __init__(self, engine: Engine, deliver: Deliver) -> None:
        self.running: dict[Request, Job] = {}
        self._engine = engine
        self._deliver = deliver

    def start(self, job: Job, client: str, *, private: bool = False) -> None:
        """Clients get equal shares of the engine. A `private` one shares no cached work with any other."""
        salt = job.request.cache_salt
        job.request = replace(
            job.request, client=client, cache_salt=f"{len(client)}:{client}{salt}" if private else salt
        )
        self.running[job.request] = job
        self._engine.submit(job.request, self._deliver)

    def abort(self, job: Job) -> None:
        if self.running.pop(job.request, None):
            self._engine.abort(job.request)

    def absorb(self, updates: list[Update]) -> list[Job]:
        """Return the jobs that have news. No text or array work happens here."""
        jobs: dict[Job, None] = {}
        for update in updates:
            if job := self.running.get(update.request):
                job.receive(update)
                jobs[job] = None
                if job.done:
                    del self.running[update.request]
        return list(jobs)


class BlockingDispatcher:
    """Runs jobs as one client, on a thread that may block. Leaving its `with` block in any way aborts the rest."""

    def __init__(self, engine: Engine) -> None:
        self._steps: SimpleQueue[list[Update]] = SimpleQueue()
        self._dispatcher = Dispatcher(engine, self._steps.put)
        self.running = self._dispatcher.running

    def start(self, job: Job) -> None:
        self._dispatcher.start(job, str(id(self)))

    def wait(self) -> list[Job]:
        """Block for the next step, and return the jobs with news from it or from any later one."""
        updates = [*self._steps.get()]
        while not self._steps.empty():
            updates += self._steps.get()
        return self._dispatcher.absorb(updates)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for job in list(self.running.values()):
            self._dispatcher.abort(job)
