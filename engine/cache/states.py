"""Which recurrent states are kept, and which rows must run again where a sequence's own is not.

A state belongs to the slot of the last token that went into it, and lasts until that slot is filled anew or its room is
needed. A sequence goes on from the nearest state on its path. The rows in between run again, which writes the same bits
to the same slots. So the scheduler knows nothing of states, and losing one costs only time.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from logitd.engine.step import Ints, Places, Step

INTERVAL = 256  # Positions between two states that are kept for forks yet to come.
NEAR_END = 16  # Prompts often differ only in their endings, so another is kept this far before a chunk's end.


class Pass(NamedTuple):
    """Rows for one pass of the model."""

    rows: Places
    chunk_sizes: list[int]
    walk: Ints  # [4, rows] The fields of `Walk`, with zeros after the last chain.


class StateCache:
    """State 0 is that of an empty sequence, and is never written."""

    def __init__(self, states: int, slots: int, seats: int, longest: int) -> None:
        self.repeated_rows = 0
        self._paths = np.zeros((seats, longest), np.int32)
        self._state_of = np.zeros(slots + 1, np.int32)
        self._slot_of = OrderedDict.fromkeys(range(1, states + 1), 0)  # By state, the next to be taken first.
        # A state within a reply is of use only to its own sequence, which gives it up as it goes on. Others have -1.
        self._seat_of = np.full(states + 1, -1, np.int32)

    def enter(self, places: Places) -> None:
        """Note a step's slots, both reused and new."""
        self._paths[places.seats, places.positions] = places.slots
        if len(newcomers := places.seats[places.positions == 0]):  # What the last holder left ends its sequence.
            self._seat_of[np.isin(self._seat_of, newcomers)] = -1

    def plan(self, step: Step, most_rows: int) -> Iterator[Pass]:
        """The passes that compute a step's rows. They must run in order."""
        seats, positions, slots = step.rows
        for state in self._state_of[slots][self._state_of[slots] > 0].tolist():
            self._drop(state)
        sizes = [1] * step.decode_rows + step.chunk_sizes
        firsts = [0, *accumulate(sizes[:-1])]
        starts = positions[firsts]
        wanted = self._paths[seats[firsts], starts - 1][starts > 0]  # The slots that runs go on from.
        for state in self._state_of[wanted].tolist():
            if state:
                self._slot_of.move_to_end(state)
        rows, forks = _Rows(most_rows), set(wanted.tolist())
        for index, (seat, start, size) in enumerate(zip(seats[firsts].tolist(), starts.tolist(), sizes, strict=True)):
            decodes, guesses = index < step.decode_rows, index >= len(sizes) - step.guessing_chunks
            self._add_run(rows, seat, start, start + size, forks, decodes, guesses)
        self.repeated_rows += len(rows.slots) - len(slots)
        return rows.passes()

    def _add_run(
        self, rows: "_Rows", seat: int, start: int, end: int, forks: set[int], decodes: bool, guesses: bool
    ) -> None:
        path, first = self._paths[seat], start
        if start and not self._state_of[path[start - 1]]:
            first = int(np.flatnonzero(np.append(True, self._state_of[path[:start]]))[-1])
        source = int(self._state_of[path[first - 1]]) if first else 0
        if source:
            self._slot_of.move_to_end(source)
        if decodes and self._seat_of[source] == seat:
            self._drop(source)
        elif guesses:  # A wrong guess sends the sequence back, so the state before these rows stays.
            for state in np.flatnonzero(self._seat_of == seat).tolist():
                if state != source or first < start:
                    self._drop(state)

        rows.begin_run(source)
        near_end = end - 1 - (0 if decodes or guesses else NEAR_END)
        for position, slot in enumerate(path[first:end].tolist(), first):
            rows.add(seat, position, slot)
            at_interval = (position + 1) % INTERVAL == 0
            if at_interval or position in (near_end, end - 1) or slot in forks or rows.pass_is_full:
                passing = not at_interval and (guesses or (decodes and position == start))
                rows.save(state := self._take(slot, seat if passing else -1))
                if rows.pass_is_full and position < end - 1:
                    rows.begin_run(state)

    def _take(self, slot: int, seat: int) -> int:
        self._drop(state := int(self._state_of[slot]) or next(iter(self._slot_of)))
        self._slot_of[state], self._seat_of[state] = slot, seat
        self._slot_of.move_to_end(state)
        self._state_of[slot] = state if slot else 0  # Slot 0 is padding.
        return state

    def _drop(self, state: int) -> None:
        self._state_of[self._slot_of[state]] = 0
        self._slot_of[state], self._seat_of[state] = 0, -1
        self._slot_of.move_to_end(state, last=False)


class _Rows:
    """Collects runs of rows. Those that share a state, which one of them writes, are joined into one chain."""

    def __init__(self, most_rows: int) -> None:
        self.slots: list[int] = []
        self._most_rows = most_rows
        self._seats: list[int] = []
        self._positions: list[int] = []
        self._sources: dict[int, int] = {}  # By a run's first row.
        self._targets: dict[int, int] = {}
        self._first_use: dict[int, int] = {}  # Rows, by state.
        self._last_write: dict[int, int] = {}
        self._joins: list[tuple[int, int]] = []

    @property
    def pass_is_full(self) -> bool:
        return len(self.slots) % self._most_rows == 0

    def begin_run(self, source: int) -> None:
        self._sources[row := len(self.slots)] = source
        self._first_use.setdefault(source, row)
        self._join(self._last_write.get(source, row), row)

    def add(self, seat: int, position: int, slot: int) -> None:
        self._seats.append(seat)
        self._positions.append(position)
        self.slots.append(slot)

    def save(self, state: int) -> None:
        """After the latest row."""
        self._targets[row := len(self.slots) - 1] = state
        self._last_write[state] = row
        self._join(self._first_use.setdefault(state, row), row)

    def _join(self, earlier: int, row: int) -> None:
        if earlier < row:
            self._joins.append((earlier, row))

    def passes(self) -> Iterator[Pass]:
        total, columns = len(self.slots), np.array([self._seats, self._positions, self.slots], np.int32)
        sources, targets = np.full(total, -1, np.int32), np.zeros(total, np.int32)
        sources[list(self._sources)], targets[list(self._targets)] = (
            list(self._sources.values()),
            list(self._targets.values()),
        )
        begins_chain = sources >= 0
        for earlier, row in self._joins:
            if earlier // self._most_rows == row // self._most_rows:
                begins_chain[earlier + 1 : row + 1] = False
            else:  # Its other uses in this pass are not known.
                begins_chain[row - row % self._most_rows + 1 : row + 1] = False
        for first, end in pairwise([*range(0, total, self._most_rows), total]):
            walk, chains = np.zeros((4, end - first), np.int32), np.flatnonzero(begins_chain[first:end])
            walk[:2] = sources[first:end], targets[first:end]
            walk[2:, : len(chains)] = chains, np.diff(chains, append=end - first)
            sizes = np.diff(np.flatnonzero(walk[0] >= 0), append=end - first).tolist()
            yield Pass(Places(*columns[:, first:end]), sizes, walk)
