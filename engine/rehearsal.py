"""Before it serves, the real model must give one sequence the same bits eagerly, replayed and decoded."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise

import numpy as np

from logitd.engine.backends.base import Backend
from logitd.engine.devices import WRONG_KERNEL_ADVICE
from logitd.engine.runner import Runner
from logitd.engine.scores import ScoreSpec
from logitd.engine.step import NO_PLACES, Controls, Draws, HeadRows, Penalties, Places, Step
from logitd.errors import EngineError, StartupError

logger = logging.getLogger(__name__)

_DECODED = 3
_SPEC = ScoreSpec(k=1, entropy=True)


def rehearse(runner: Runner, sizes: Collection[int]) -> None:
    """Each of `sizes` must fit one step and the cache. If only captured steps are at fault, they are given up."""
    backend, longest = runner.backend, max(sizes)
    # Each way of running the sequence's start lists the end of every step.
    ways = [*([size] for size in sizes), list(range(max(1, longest - _DECODED), longest + 1))]

    def agrees(ends: list[int]) -> bool:
        with _eagerly(backend):  # What an earlier run left would hide a step that does not write.
            _scores(runner, 0, ends[-1], [ends[-1] - 1], other_tokens=True)
        return all(_scores(runner, start, end, [end - 1]) == [expected[end - 1]] for start, end in pairwise([0, *ends]))

    with suppress(EngineError):  # That made-up input overflows says nothing about the device.
        lasts = sorted({end - 1 for ends in ways for end in ends})
        with _eagerly(backend):
            expected = dict(zip(lasts, _scores(runner, 0, longest, lasts), strict=True))
        if all(map(agrees, ways)):
            return
        backend.replaying = False
        if not all(map(agrees, ways)):
            raise StartupError(f"On this device, the model's bits depend on the size of a step. {WRONG_KERNEL_ADVICE}")
        logger.warning(
            "Captured steps give other bits on this device, so they are not used. Small steps will be slower."
        )


@contextmanager
def _eagerly(backend: Backend) -> Iterator[None]:
    before, backend.replaying = backend.replaying, False
    try:
        yield
    finally:
        backend.replaying = before


def _scores(runner: Runner, start: int, end: int, scored: list[int], *, other_tokens: bool = False) -> list[bytes]:
    """Run these positions of the sequence, in seat 0 and slots 1 onward, and draw after those that are `scored`."""
    positions, last = np.arange(start, end, dtype=np.int32), np.array(scored, np.int32)
    seats, controls = np.zeros_like(last), Controls.nucleus(len(last), top_p=0.9)
    penalties = Penalties(controls.uniform + 0.5, controls.uniform, controls.top_p, seats, last + 1)
    head = HeadRows(last + 1, Draws(seats, controls, [], penalties), _SPEC)
    rows = Places(np.zeros_like(positions), positions, positions + 1)
    tokens = (positions * 61 + other_tokens) % runner.model.vocab_size
    [result] = runner.launch(Step(NO_PLACES, rows, 0, [end - start], tokens, [head]))()
    return [row.tobytes() for row in np.asarray(result.rows)]
