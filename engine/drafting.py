"""A small model that guesses the served model's tokens.

It runs every step too, on the same slot numbers in a cache of its own, so the prefix tree describes both caches.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from logitd.engine.runner import Runner
from logitd.engine.step import NO_PLACES, Controls, Draws, HeadRows, Ints, Places, Step, StepResult
from logitd.errors import EngineError


class Drafter:
    def __init__(self, runner: Runner, served: Runner) -> None:
        self.runner = runner
        self._served = served
        # Models of one family often pad their vocabularies differently.
        self._last_id = min(runner.model.vocab_size, served.model.vocab_size) - 1

    def follow(self, step: Step) -> None:
        """Call this before the served model launches the same step."""
        torch.clamp(self._served.head.last_draws, max=self._last_id, out=self.runner.head.last_draws)
        self.runner.launch(replace(step, chunk_tokens=np.minimum(step.chunk_tokens, self._last_id), head=[]))

    def guess(self, last_tokens: Ints, places: list[Places], controls: list[Controls[np.ndarray]]) -> Ints:
        """Decode for one step at each of `places`, and return the draws as [steps, sequences]."""
        count, pending = len(last_tokens), list[Callable[[], StepResult]]()
        for rows, settings in zip(places, controls, strict=True):
            head = [HeadRows(rows.slots, Draws(rows.seats, settings, []), None)]
            if pending:
                step = Step(NO_PLACES, rows, count, [], last_tokens[:0], head)
            else:
                step = Step(NO_PLACES, rows, 0, [1] * count, np.minimum(last_tokens, self._last_id), head, count)
            pending.append(self.runner.launch(step))
        guesses = np.zeros((len(places), count), np.int32)
        with suppress(EngineError):  # If it overflows, its guesses are only wrong.
            for row, collect in zip(guesses, pending, strict=True):
                row[:] = collect()[0].token_ids
        return np.minimum(guesses, self._last_id)
