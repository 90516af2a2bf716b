"""One `LLM` per model and settings, shared by all tests."""

import time
from functools import cache

from logitd import LLM
from tests.support.models import tiny_model


@cache
def tiny_llm(**flags):
    return LLM(tiny_model(), **{"max_model_len": 512, **flags})


def wait_until_idle(llm):
    """Return the engine's statistics once it has taken in all earlier calls and holds no work."""
    engine = llm._engine
    engine.resume().result()
    deadline = time.monotonic() + 30
    while (stats := engine.stats()).running or stats.waiting or stats.held_slots:
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return stats
