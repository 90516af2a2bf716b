"""`logitd`, with faults that a request sets off through its `cache_salt`."""

import signal
import sys
import threading
import time

from logitd.cli import main
from logitd.engine.engine import Engine
from logitd.server.replies import CompletionReply


def plant():
    """`hang` stops the engine until SIGUSR1. `slow` holds it to 20 steps a second, until the weights change."""
    step, tokens_of, released = Engine._step, CompletionReply._tokens_of, threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: released.set())

    def faulty_step(engine):
        salts = {task.cache_salt[-4:] for task in engine._scheduler.tasks if len(task.weight_versions) < 2}
        if "die" in salts:
            raise RuntimeError("planted")
        if "hang" in salts:
            released.wait()
        if "slow" in salts:
            time.sleep(0.05)
        step(engine)

    def faulty_tokens_of(reply, output):
        if reply.body.cache_salt == "raise":
            raise KeyError(output.prompt.text)
        return tokens_of(reply, output)

    Engine._step, CompletionReply._tokens_of = faulty_step, faulty_tokens_of


if __name__ == "__main__":
    plant()
    sys.exit(main())
