"""`logitd`, with faults that a request sets off through its `cache_salt`."""

import sys
import time

from logitd.cli import main
from logitd.engine.engine import Engine
from logitd.server.replies import CompletionReply

HANG_SECONDS = 3


def plant():
    step, tokens_of, slept = Engine._step, CompletionReply._tokens_of, []

    def faulty_step(engine):
        salts = {task.cache_salt[-4:] for task in engine._scheduler.tasks}
        if "die" in salts:
            raise RuntimeError("planted")
        if "hang" in salts and not slept:
            slept.append(time.sleep(HANG_SECONDS))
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
