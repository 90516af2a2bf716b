"""Lets long work in a thread end early once nobody wants its result."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_unwanted: ContextVar[threading.Event | None] = ContextVar("unwanted", default=None)


def run_cancellable(work: Callable[[], T], unwanted: threading.Event) -> T:
    token = _unwanted.set(unwanted)
    try:
        return work()
    finally:
        _unwanted.reset(token)


def stop_if_unwanted() -> None:
    if (unwanted := _unwanted.get()) and unwanted.is_set():
        raise CancelledError
