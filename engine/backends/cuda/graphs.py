"""CUDA graphs. Where one cannot be recorded, its step runs kernel by kernel, with the same bits."""

import logging
from collections.abc import Callable

import torch

from logitd.engine.devices import brief

logger = logging.getLogger(__name__)


class Graphs:
    """They share one pool of memory, so only one may run at a time, and none may leave a result in it."""

    def __init__(self) -> None:
        # torch's default for captures is one stream per process, on whichever card captured first.
        self._stream = torch.cuda.Stream()
        self._first: torch.cuda.CUDAGraph | None = None  # It keeps the pool alive.
        self._failed = False

    def record(self, step: Callable[[], object]) -> Callable[[], object]:
        """Each call of the result runs the step once: a step that advances recurrent states may not run twice.

        The first call does so kernel by kernel, since nothing may be compiled or loaded while a graph records.
        """
        replay: Callable[[], object] | None = None

        def run() -> None:
            nonlocal replay
            (replay or step)()
            replay = replay or self._graph_of(step)

        return run

    def _graph_of(self, step: Callable[[], object]) -> Callable[[], object]:
        if self._failed:
            return step
        if self._first is None:
            torch.cuda.empty_cache()  # While it records, torch cannot give spare blocks back to make room.
        graph = torch.cuda.CUDAGraph()
        try:
            # Unlike `torch.cuda.graph`, this does not wait for the card, which may have a step in flight.
            with torch.cuda.stream(self._stream):
                # Other threads, such as a trainer's in the same process, may go on using the card.
                graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        except Exception as error:
            self._failed = True
            logger.warning("A CUDA graph could not be recorded (%s). Small steps will be slower.", brief(error))
            return step
        self._first = self._first or graph
        return graph.replay
