"""Bounds how often streams write. Writing more would take the GIL from the engine, so chunks then carry more tokens."""

import asyncio
import time

_MOST_CHUNKS_PER_SECOND = 8000  # Over all streams.
_TIMER_RESOLUTION = 0.001


class Pacer:
    def __init__(self) -> None:
        self.due: set[asyncio.Event] = set()  # Of streams with tokens to send.
        self._next_wake = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def wake_soon(self) -> None:
        if self.due and not self._timer:
            wait = self._next_wake - time.monotonic()
            if wait < _TIMER_RESOLUTION:
                self._wake()
            else:
                self._timer = asyncio.get_running_loop().call_later(wait, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self._next_wake = time.monotonic() + len(self.due) / _MOST_CHUNKS_PER_SECOND
        for progress in self.due:
            progress.set()
        self.due.clear()
