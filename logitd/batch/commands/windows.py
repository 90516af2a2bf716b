"""Scoring more tokens than the context holds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd.batch.models.base import ARRAYS_ONLY, Call, Json, Model

Ids = NDArray[np.int32]

# So that no default of the model's own changes the draw, or the number that is reported.
_PLAIN_DRAW = {"max_tokens": 1, "temperature": 0, "repetition_penalty": 1, "logprobs_mode": "raw_logprobs"}


class Window(NamedTuple):
    """The model reads ids[start : end - 1], and ids[first:end] are scored."""

    start: int
    first: int
    end: int


class Predictions(NamedTuple):
    """For some consecutive tokens."""

    logprobs: NDArray[np.float32]  # [tokens]
    is_greedy: bool
    distributions: NDArray[np.float32]  # [tokens, vocabulary] logprobs, where they were asked for.


def windows(length: int, context: int, stride: int | None = None) -> Iterator[Window]:
    """Each token after the first is scored once, and with as much before it as its window can hold."""
    first, step = 1, context
    while first < length:
        end = min(first + step, length)
        yield Window(max(0, end - 1 - context), first, end)
        first, step = end, stride or context


def predict(model: Model, ids: Ids, window: Window, *, distributions: bool = False) -> Iterator[Call]:
    """Start the calls for a window, or for a part of one. Each gives `Predictions`."""
    start, first, end = window
    # Scoring runs every token that it scores. One that lies past the context is read off a draw instead.
    fits = min(end, start + model.max_model_len)
    if first < fits:
        request = {"context": ids[start:first].tolist(), "continuations": [ids[first:fits].tolist()], **ARRAYS_ONLY}
        call = model.score(request | {"top_logprobs": -1} if distributions else request)
        yield call._replace(result=lambda: _scored(call.result()[0]["results"][0]))
    if fits < end:
        target = int(ids[fits])
        wanted: Json = {"logprobs": -1} if distributions else {"logprob_token_ids": [target]}
        draw = model.complete(ids[start:fits].tolist(), _PLAIN_DRAW | ARRAYS_ONLY | wanted)
        yield draw._replace(result=lambda: _drawn(draw.result()["logprobs"], target, target if distributions else 0))


def _scored(result: Json) -> Predictions:
    return Predictions(result["logprobs"], result["is_greedy"], result["top_logprobs"])


def _drawn(arrays: dict[str, Any], target: int, column: int) -> Predictions:
    values = arrays["top_logprobs"]
    return Predictions(values[:, column].copy(), bool(arrays["token_ids"][0] == target), values)
