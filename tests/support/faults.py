"""`logitd`, with faults that a request sets off through its `cache_salt`."""

import signal
import sys
import threading
import time

from logitd.cli import main
from logitd.engine.scheduling.scheduler import Scheduler
from logitd.frontend.generation import Generation


def plant():
    """`hang` stops the engine until SIGUSR1. `slow` holds it to 20 steps a second, until the weights change."""
    schedule, change_weights, read = Scheduler.schedule, Scheduler.change_weights, Generation.read
    released, cured = threading.Event(), set()
    signal.signal(signal.SIGUSR1, lambda *_: released.set())

    def faulty_schedule(scheduler):
        salts = {request.cache_salt[-4:].lstrip(":") for request in scheduler.requests if request not in cured}
        if "die" in salts:
            raise RuntimeError("planted")
        if "hang" in salts:
            released.wait()
        if "slow" in salts:
            time.sleep(0.05)
        return schedule(scheduler)

    def curing_change_weights(scheduler, weights):
        cured.update(scheduler.requests)
        change_weights(scheduler, weights)

    def faulty_read(job):
        if job.params.cache_salt == "raise":
            raise KeyError(job.prompts[0].text)
        return read(job)

    Scheduler.schedule, Scheduler.change_weights, Generation.read = faulty_schedule, curing_change_weights, faulty_read


if __name__ == "__main__":
    plant()
    sys.exit(main())
