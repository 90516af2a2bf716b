"""CUDA graphs. Where one cannot be recorded, its step runs kernel by kernel, with the same bits."""

import logging
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch

from logitd.engine.devices import brief

logger = logging.getLogger(__name__)


class Graphs:
    """They share one pool of memory, so only one may run at a time, and none may leave a result in it.

    A graph lasts no longer than its step, nor than this object.
    """

    def __init__(self) -> None:
        # torch's default for captures is one stream per process, on whichever card captured first.
        self._stream = torch.cuda.Stream()
        self._of_step: WeakKeyDictionary[Callable[[], object], torch.cuda.CUDAGraph] = WeakKeyDictionary()
        self._first: torch.cuda.CUDAGraph | None = None  # It keeps the pool alive.
        self._failed = False

    def run(self, step: Callable[[], object]) -> None:
        """Exactly once: a step that advances recurrent states may not run twice.

        The first time, it runs kernel by kernel, since nothing may be compiled or loaded while a graph records.
        """
        if graph := self._of_step.get(step):
            graph.replay()
            return
        step()
        if not self._failed:
            self._record(step)

    def _record(self, step: Callable[[], object]) -> None:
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
        else:
            self._of_step[step], self._first = graph, self._first or graph
