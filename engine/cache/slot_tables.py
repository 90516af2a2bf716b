"""What running sequences hold: a seat each, with its path of cache slots."""

from dataclasses import dataclass

import numpy as np

from logitd.engine.cache.prefix_tree import PrefixTree, Slots
from logitd.engine.cache.score_cache import ScoreCache
from logitd.engine.step import Places


@dataclass(slots=True, eq=False)
class Seat:
    index: int  # Its row in every per-sequence table.
    root: int
    length: int = 0  # Positions that have a slot, filled by a step that is already scheduled.
    linked: int = 0  # How many of those are in the prefix tree. The rest are the sequence's own draws.


class SlotTables:
    def __init__(self, seats: int, max_model_len: int, tree: PrefixTree, scores: ScoreCache) -> None:
        self.free_seats = list(reversed(range(seats)))
        self.slots = np.zeros((seats, max_model_len), np.int32)
        self._tree = tree
        self._scores = scores

    def enter(self, root: int) -> Seat:
        return Seat(self.free_seats.pop(), root)

    def leave(self, seat: Seat, drawn: list[int]) -> None:
        """Give back the seat and its slots. `drawn` are the known ids from `linked` on, which join the tree."""
        start, path = seat.linked, self.path(seat)
        twins = self._tree.match(self.parent(seat), drawn)
        fresh, unknown = start + len(twins), start + len(drawn)
        self._tree.discard(np.concatenate([path[start:fresh], path[unknown:]]))
        self._tree.hold(twins)
        path[start:fresh] = twins
        seat.linked = fresh
        self._tree.link(self.parent(seat), drawn[len(twins) :], path[fresh:unknown])
        self._tree.release(path[:unknown])
        self.free_seats.append(seat.index)

    def path(self, seat: Seat) -> Slots:
        return self.slots[seat.index, : seat.length]

    def parent(self, seat: Seat) -> int:
        """The node under which the seat's next linked token hangs."""
        return int(self.slots[seat.index, seat.linked - 1]) if seat.linked else seat.root

    def reuse(self, seat: Seat, slots: Slots) -> Places:
        self._tree.hold(slots)
        return self._append(seat, slots)

    def extend(self, seat: Seat, tokens: list[int]) -> Places:
        """Give the tokens new slots. They join the tree at once, so even this step's others can share them."""
        slots = self._allocate(len(tokens))
        self._tree.link(self.parent(seat), tokens, slots)
        return self._append(seat, slots)

    def extend_unlinked(self, seat: Seat, count: int) -> Places:
        """Give slots to the seat's last draw and to guesses after it."""
        linked, places = seat.linked, self._append(seat, self._allocate(count))
        seat.linked = linked
        return places

    def shorten(self, seat: Seat, count: int) -> None:
        """Free the slots of the last guesses."""
        seat.length -= count
        self._tree.discard(self.slots[seat.index, seat.length : seat.length + count])

    def extend_decoding(self, seats: list[Seat]) -> Places:
        """Give each seat a slot for its last draw."""
        indices = np.array([seat.index for seat in seats], np.int32)
        positions = np.array([seat.length for seat in seats], np.int32)
        slots = self.slots[indices, positions] = self._allocate(len(seats))
        for seat in seats:
            seat.length += 1
        return Places(indices, positions, slots)

    def last_places(self, seats: list[Seat]) -> Places:
        indices = np.array([seat.index for seat in seats], np.int32)
        positions = np.array([seat.length - 1 for seat in seats], np.int32)
        return Places(indices, positions, self.slots[indices, positions])

    def _allocate(self, count: int) -> Slots:
        slots = self._tree.allocate(count)
        self._scores.forget(slots)
        return slots

    def _append(self, seat: Seat, slots: Slots) -> Places:
        start = seat.length
        seat.length = seat.linked = start + len(slots)
        self.slots[seat.index, start : seat.length] = slots
        return Places(np.full(len(slots), seat.index, np.int32), np.arange(start, seat.length, dtype=np.int32), slots)
