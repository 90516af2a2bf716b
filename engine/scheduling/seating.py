"""Moves sequences into seats and out of them, and keeps count of the cache room that they are owed."""

import time
from collections import Counter

import numpy as np

from logitd.engine.cache.prefix_tree import Bookmark, PrefixTree, Slots
from logitd.engine.cache.slot_tables import Seat, SlotTables
from logitd.engine.scheduling.capacity import Capacity
from logitd.engine.scheduling.policy import Policy
from logitd.engine.scheduling.sequences import ActiveRequest, Sequence, Status
from logitd.engine.scheduling.step_builder import SeatControls


class Seating:
    def __init__(
        self, capacity: Capacity, tree: PrefixTree, tables: SlotTables, policy: Policy, totals: Counter[str]
    ) -> None:
        self.running: dict[Sequence, Seat] = {}  # Oldest first.
        self.prefilling: dict[Sequence, None] = {}
        self.requests: dict[ActiveRequest, None] = {}  # Those that have a seat.
        self.controls = SeatControls(len(tables.free_seats))
        self._tree, self._tables, self._policy, self._totals = tree, tables, policy, totals
        self._capacity = capacity
        self._pinned = 0  # The most that the running sequences can pin of the windowed layers' cache.

    @property
    def spare_slots(self) -> int:
        """Those that no admitted prompt is still owed."""
        return self._spare_slots(self._pinned)

    def match(self, sequence: Sequence) -> Slots:
        """The slots, cached or in flight, that hold the sequence's next tokens."""
        prompt, seat = sequence.input.prompt, sequence.seat
        start, parent = (seat.length, self._tables.parent(seat)) if seat else (0, sequence.owner.root)
        shared = np.empty(0, np.int32)
        if start < prompt.shared:
            shared = self._tree.follow(sequence.context_mark, sequence.owner.root, prompt.context)[
                start : prompt.shared
            ]
            if start + len(shared) < prompt.shared:
                return shared
            start, parent = prompt.shared, int(shared[-1])
        if start == sequence.known:
            return shared
        if seat:
            return np.concatenate([shared, self._tree.match(parent, sequence.tokens(start, sequence.known))])
        sequence.rest_mark = sequence.rest_mark or Bookmark()
        rest = self._tree.follow(sequence.rest_mark, parent, sequence.tokens(start, sequence.known))
        return np.concatenate([shared, rest])

    def admit(self, sequence: Sequence, step: int) -> Slots | None:
        """Seat a request's first waiting sequence if room can be made, and return the slots that it can reuse."""
        owner = sequence.owner
        if sequence.unread or not (self._tables.free_seats or self._make_way(owner, step)):
            return None
        # Leave a slot for each running sequence, or the newcomer would be preempted at once.
        while self._needs(sequence, matched := self.match(sequence)) + len(self.running) > self._spare_slots(
            self._pinned + self._pins(sequence)
        ):
            if not (self._policy.is_brief(owner) and self._make_way(owner, step)):
                return None
        if sequence.scheduled_at is None:
            sequence.begin()
            sequence.scheduled_at, sequence.cached_tokens = time.time(), len(matched)
            self._totals.update(prompt_tokens=sequence.known, cached_tokens=len(matched))
        owner.waiting.popleft()
        seat = sequence.seat = self.running[sequence] = self._tables.enter(owner.root)
        sequence.status, sequence.rest_mark = Status.PREFILLING, None
        owner.seated[sequence] = owner.prefilling[sequence] = self.prefilling[sequence] = self.requests[owner] = None
        self.controls.set(seat, sequence)
        self._pinned += self._pins(sequence)
        return matched

    def end_prefill(self, sequence: Sequence) -> None:
        self.prefilling.pop(sequence, None)
        sequence.owner.prefilling.pop(sequence, None)

    def unseat(self, sequence: Sequence) -> None:
        seat, owner = self.running.pop(sequence), sequence.owner
        self._tables.leave(seat, sequence.tokens(seat.linked, seat.length))
        self.end_prefill(sequence)
        sequence.seat = None
        self._pinned -= self._pins(sequence)
        del owner.seated[sequence]
        if not owner.seated:
            del self.requests[owner]

    def requeue(self, sequence: Sequence) -> None:
        """Its slots stay cached, so it loses no work unless they are evicted meanwhile."""
        self.unseat(sequence)
        sequence.status = Status.WAITING
        sequence.owner.waiting.appendleft(sequence)
        self._policy.update(sequence.owner, preempted=True)

    def make_room_to_decode(self, step: int) -> bool:
        """Preempt until each decoding sequence can have a slot. False if it is better to wait for a commit."""
        if len(self.running) <= self.spare_slots:
            return True
        while sum(sequence.status is Status.DECODING for sequence in self.running) > self.spare_slots:
            if any(sequence.status is Status.CLOSING for sequence in self.running):
                return False  # Its slots are about to come back.
            self._make_way(None, step)
        return True

    def _spare_slots(self, pinned: int) -> int:
        """If the sequences' windows might not fit, they hold no more slots than would fit even if all were pinned."""
        owed = sum(sequence.known - self.running[sequence].length for sequence in self.prefilling)
        room = self._capacity.pinned_total if pinned > self._capacity.pinned_total else self._tree.capacity
        return room - self._tree.held - owed

    def _pins(self, sequence: Sequence) -> int:
        return min(self._capacity.pinned_each, len(sequence.input.prompt) + sequence.input.max_tokens)

    def _needs(self, sequence: Sequence, matched: Slots) -> int:
        return sequence.known - len(matched) + self._tree.unheld(matched)

    def _make_way(self, claimant: ActiveRequest | None, step: int) -> bool:
        if victim := self._policy.victim(self.requests, step, claimant):
            self.requeue(victim)
            self._totals["preemptions"] += 1
        return victim is not None
