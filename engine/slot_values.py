"""Adds what the cache keeps beside a slot to the head's score rows: the final hidden state, and the experts."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.scores import ScoreSpec, fitted
from logitd.engine.step import HeadResult, HeadRows

Completion = Callable[[HeadResult], HeadResult]  # For after the step's fence.


def fetch(
    backend: Backend, parts: list[HeadRows], caches: dict[str, Tensor]
) -> tuple[list[HeadRows], dict[int, Completion]]:
    """Start copying the columns, which `caches` has by name. Return what is left for the head, and how to join both."""
    for_head, completions = list(parts), dict[int, Completion]()
    for index, part in enumerate(parts):
        if (spec := part.spec) and (spec.hidden or spec.experts):
            slots = backend.upload(part.slots)
            # The numbers of experts are far too small to lose anything as floats.
            columns = {name: backend.download(caches[name][slots].float()) for name in caches if getattr(spec, name)}
            for_head[index], completions[index] = part._replace(spec=spec.of_head), partial(_complete, spec, columns)
    return for_head, completions


def _complete(spec: ScoreSpec, columns: dict[str, NDArray[np.float32]], result: HeadResult) -> HeadResult:
    rows = fitted(np.asarray(result.rows), spec)
    for name, values in columns.items():
        rows[name] = values
    return result._replace(rows=rows)
