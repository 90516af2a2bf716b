"""Running jobs from a thread that may block."""

from queue import SimpleQueue
from typing import Self

from logitd.engine.task import Update
from logitd.frontend.job import Job, absorb


class Driver:
    """Leaving its `with` block, by Ctrl-C too, aborts whatever still runs."""

    def __init__(self) -> None:
        self.running: set[Job] = set()
        self._steps: SimpleQueue[list[Update]] = SimpleQueue()
        self._deliver = self._steps.put  # One object, by which the engine groups a step's updates.

    def start(self, job: Job) -> None:
        self.running.add(job)
        job.start(self._deliver)

    def wait(self) -> list[Job]:
        """Block for the next step, and return the jobs with news from it or from any later one."""
        updates = [*self._steps.get()]
        while not self._steps.empty():
            updates += self._steps.get()
        jobs = absorb(updates)
        self.running.difference_update(job for job in jobs if job.done)
        return jobs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for job in self.running:
            job.abort()
