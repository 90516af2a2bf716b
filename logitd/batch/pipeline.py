"""Keeps a model busy with later rows' calls while earlier rows are finished, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from logitd.batch.models.base import MOST_BYTES, MOST_CALLS, Call, CallError
from logitd.errors import InvalidRequestError, LogitdError

T = TypeVar("T")

_OWN_FAULTS = (InvalidRequestError, CallError)  # Any other error ends the run.


class Work(NamedTuple):
    """What one row takes."""

    calls: Iterable[Call]  # A generator starts them only as there is room, so there may be any number.
    finish: Callable[[Iterator[Any]], Any]  # From their results, as they come.


def run_ahead(
    rows: Iterable[T], begin: Callable[[T], Work], size: Callable[[T], int] = lambda _: 0
) -> Iterator[tuple[T, Any]]:
    """Yield each row with what its `finish` returned, or with the error that failed it."""
    waiting: deque[tuple[T, Work]] = deque()

    def calls() -> Iterator[tuple[Call | None, float]]:
        """None ends each row."""
        for row in rows:
            try:
                work = begin(row)
            except _OWN_FAULTS as error:
                work = Work((), partial(_fail, error.with_traceback(None)))
            waiting.append((row, work))
            try:
                yield from ((call, max(call.share, 1 / MOST_CALLS / 2)) for call in work.calls)
            except _OWN_FAULTS as error:
                yield Call(partial(_fail, error.with_traceback(None)), 0), 0
            yield None, max(size(row) / MOST_BYTES, 1 / MOST_CALLS / 2)

    stream = _read_ahead(calls())
    for first in stream:
        row, work = waiting.popleft()
        own = _until_none(first, stream)
        try:
            outcome = work.finish(call.result() for call in own)
        except _OWN_FAULTS as error:
            outcome = error
        for call in own:
            with suppress(*_OWN_FAULTS):
                call.result()
        yield row, outcome


def _read_ahead(shared: Iterator[tuple[T, float]]) -> Iterator[T]:
    """Stay ahead by a total share of 1."""
    window: deque[tuple[T, float]] = deque()
    filled = 0.0
    for entry in shared:
        window.append(entry)
        filled += entry[1]
        while window and filled >= 1:
            filled -= window[0][1]
            yield window.popleft()[0]
    while window:
        yield window.popleft()[0]


def _until_none(call: Call | None, stream: Iterator[Call | None]) -> Iterator[Call]:
    while call:
        yield call
        call = next(stream)


def _fail(error: LogitdError, *_: object) -> NoReturn:
    raise error
