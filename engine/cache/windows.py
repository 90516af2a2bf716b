"""Where windowed layers keep their keys, and which rows must run again where those are gone.

These layers have a smaller cache of their own, whose entries are called berths. A slot has a berth from when it is
filled until the room is needed. Only each seat's window is pinned, and berths behind all windows are taken first. A
sequence that lacks some of its window goes on from the nearest place on its path where a window is whole. The rows in
between run again, which writes the same bits, so losing a berth costs only time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitd.engine.step import Ints, Places, Step

_TAKEN_BACK = 16  # So many more positions stay pinned, since wrong guesses send a sequence back.
# A berth's rank is one of these plus the time of its last use. The lowest are taken first.
_BEHIND, _FORKED, _PINNED, _IN_USE = (kind << 48 for kind in range(4))


def pinned_positions(window: int) -> int:
    """The most berths that one running sequence keeps."""
    return window + _TAKEN_BACK


class Pass(NamedTuple):
    """Rows for one pass of the model."""

    rows: Places
    chunk_sizes: list[int]
    berths: Ints  # Of the rows.
    entries: Places  # For the table of berths, which are in place of the slots.


class WindowCache:
    """There must be berths for what the running sequences pin, and for a step's rows. Berth 0 is that of slot 0."""

    def __init__(self, berths: int, window: int, slots: int, seats: int, longest: int) -> None:
        self.repeated_rows = 0
        self._window = window
        self._paths = np.zeros((seats, longest), np.int32)
        self._berth_of = np.zeros(slots + 1, np.int32)
        self._slot_of = np.zeros(berths + 1, np.int32)
        self._ranks = np.zeros(berths + 1, np.int64)
        self._free = list(range(berths, 0, -1))  # Low ones are taken first, so that memory is touched in order.
        # From and to where each seat's positions are pinned. All of them are in the table of berths.
        self._pins = np.zeros((seats, 2), np.int64)
        self._used_at = np.zeros(seats, np.int64)
        self._clock = 0

    def enter(self, step: Step) -> None:
        """Note a step's slots, both reused and new."""
        self._clock += 1
        for seat in {*step.reused.seats.tolist(), *step.rows.seats[step.rows.positions == 0].tolist()}:
            self._ranks[self._pinned(seat)] = _FORKED + self._clock  # A later request may go on from this end.
            self._pins[seat] = 0
        for seats, positions, slots in (step.reused, step.rows):
            self._paths[seats, positions] = slots
        self._release(self._berth_of[step.rows.slots])

    def plan(self, step: Step, most_rows: int) -> Iterator[Pass]:
        """The passes that compute a step's rows. Each must be launched before the next is asked for."""
        sizes = [1] * step.decode_rows + step.chunk_sizes
        firsts = np.cumsum(sizes) - sizes
        seats, starts = step.rows.seats[firsts], step.rows.positions[firsts]
        lows = np.maximum(starts - self._window, 0)
        is_new = (lows < self._pins[seats, 0]) | (starts > self._pins[seats, 1])
        self._pins[seats], self._used_at[seats] = np.stack([lows, starts], 1), self._clock

        windows = [self._places(*run) for run in np.stack([seats, lows, starts], 1)[is_new].tolist()]
        for window in windows:
            if not np.isin(window.slots[self._berth_of[window.slots] == 0], step.rows.slots).all():
                yield from self._catch_up(int(window.seats[0]), int(window.positions[-1]) + 1, most_rows)
        yield self._pass(step.rows, sizes, windows)
        for window in windows:
            self._ranks[self._berth_of[window.slots]] = _FORKED + self._clock
        self._pins[seats] = np.stack([np.maximum(lows, starts + sizes - self._window - _TAKEN_BACK), starts + sizes], 1)

    def _catch_up(self, seat: int, end: int, most_rows: int) -> Iterator[Pass]:
        places = np.arange(1, end + 1)
        last_gap = np.maximum.accumulate(np.where(self._berth_of[self._paths[seat, :end]] > 0, 0, places))
        first = int(places[(last_gap == 0) | (places - last_gap >= self._window)].max(initial=0))
        self.repeated_rows += end - first
        for start in range(first, end, most_rows):
            rows, low = self._places(seat, start, min(start + most_rows, end)), max(start - self._window, 0)
            self._pins[seat] = low, start
            yield self._pass(rows, [len(rows.slots)], [self._places(seat, low, start)])
        self._pins[seat] = max(end - self._window, 0), end

    def _pass(self, rows: Places, sizes: list[int], windows: list[Places]) -> Pass:
        slots = rows.slots[(self._berth_of[rows.slots] == 0) & (rows.slots > 0)]
        if len(slots) > len(self._free):
            self._evict(len(slots) - len(self._free), rows)
        berths = [self._free.pop() for _ in slots]
        self._berth_of[slots], self._slot_of[berths], self._ranks[berths] = berths, slots, _BEHIND + self._clock
        seats, positions, entered = map(np.concatenate, zip(rows, *windows, strict=True))
        return Pass(rows, sizes, self._berth_of[rows.slots], Places(seats, positions, self._berth_of[entered]))

    def _evict(self, count: int, rows: Places) -> None:
        ranks, pinned = self._ranks.copy(), {seat: self._pinned(seat) for seat in np.argsort(self._used_at).tolist()}
        for seat, berths in pinned.items():
            ranks[berths] = _IN_USE if self._used_at[seat] == self._clock else _PINNED + self._used_at[seat]
        ranks[self._berth_of[rows.slots]] = ranks[self._slot_of == 0] = _IN_USE
        # Finding them scans all berths, so take many at once.
        count = max(count, min(len(ranks) // 64, int(np.count_nonzero(ranks < _PINNED))))
        taken = np.argpartition(ranks, count)[:count]
        assert ranks[taken].max() < _IN_USE, "more sequences run than there are berths for"
        self._release(taken)
        for seat, berths in pinned.items():
            if self._used_at[seat] < self._clock and not self._slot_of[berths].all():
                self._pins[seat] = 0

    def _release(self, berths: np.ndarray) -> None:
        berths = berths[berths > 0]
        self._berth_of[self._slot_of[berths]] = self._slot_of[berths] = 0
        self._free += berths.tolist()

    def _pinned(self, seat: int) -> Ints:
        berths: Ints = self._berth_of[self._paths[seat, slice(*self._pins[seat])]]
        return berths[berths > 0]

    def _places(self, seat: int, start: int, end: int) -> Places:
        seats, positions = np.full(end - start, seat, np.int32), np.arange(start, end, dtype=np.int32)
        return Places(seats, positions, self._paths[seat, start:end].copy())
