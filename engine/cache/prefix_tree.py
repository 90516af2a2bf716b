"""The cache's bookkeeping: which slot holds which token after which prefix, and which slots may be reused."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int32]

_NO_SLOTS, _NO_STAMPS = np.empty(0, np.int32), np.empty(0, np.int64)


def root_of(salt: str) -> int:
    """The parent of a first token. Roots are negative, so they never collide with slots."""
    return -1 - int.from_bytes(blake2b(salt.encode(errors="surrogatepass"), digest_size=16).digest())


class Bookmark:
    """How far one list of tokens was last matched, so that the walk need not start again."""

    __slots__ = ("slots", "stamps")

    def __init__(self) -> None:
        self.slots: Slots = _NO_SLOTS
        self.stamps: NDArray[np.int64] = _NO_STAMPS


class PrefixTree:
    """A trie with one node per cache slot, and one token per slot, so a fork copies nothing.

    A slot is free, held by sequences, or cached: unheld but still linked. A sequence holds and releases its
    whole path, so a parent is always held as long, and used as lately, as its children. Evicting the least
    recently used slots, deepest first, therefore never orphans a node. Slot 0 is padding and is never given out.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held = 0
        self.free = capacity
        self._free_stack = np.arange(capacity, 0, -1, dtype=np.int32)  # Low slots first: memory is touched in order.
        self._holders = np.zeros(capacity + 1, np.int32)
        self._recency = np.zeros(capacity + 1, np.int64)  # 0 unless the slot is cached.
        self._clock = 0
        self._stamps = np.zeros(capacity + 1, np.int64)  # Counts each slot's evictions.
        self._children: dict[int, int] = {}  # By edge: parent << 32 | token.
        self._edges = [0] * (capacity + 1)
        self._latest_child = [0] * (capacity + 1)  # It may have been evicted since.

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def match(self, parent: int, tokens: Iterable[int]) -> Slots:
        """The slots of the longest start of `tokens` that already follows `parent`."""
        path, child = [], self._children.get
        for token in tokens:
            if not (parent := child(parent << 32 | token, 0)):
                break
            path.append(parent)
        return np.array(path, np.int32)

    def follow(self, mark: Bookmark, parent: int, tokens: list[int]) -> Slots:
        """`match`, for tokens that were matched with this bookmark before, or for more of them."""
        # A node outlives none of its ancestors, so the last one vouches for all.
        if len(mark.slots) and self._stamps[mark.slots[-1]] != mark.stamps[-1]:
            kept = np.count_nonzero(self._stamps[mark.slots] == mark.stamps)
            mark.slots, mark.stamps = mark.slots[:kept], mark.stamps[:kept]
        rest = map(tokens.__getitem__, range(len(mark.slots), len(tokens)))
        if len(more := self.match(int(mark.slots[-1]) if len(mark.slots) else parent, rest)):
            mark.slots, mark.stamps = np.append(mark.slots, more), np.append(mark.stamps, self._stamps[more])
        return mark.slots

    def latest_continuation(self, slot: int, count: int) -> list[int]:
        """Up to `count` tokens down from a slot, by the branch that was linked last."""
        tokens: list[int] = []
        while len(tokens) < count:
            edge = self._edges[child := self._latest_child[slot]]
            if edge >> 32 != slot or self._children.get(edge) != child:
                break
            tokens.append(edge & 0xFFFFFFFF)
            slot = child
        return tokens

    def unheld(self, slots: Slots) -> int:
        return len(slots) - int(np.count_nonzero(self._holders[slots]))

    def hold(self, slots: Slots) -> None:
        self.held += self.unheld(slots)
        self._holders[slots] += 1
        self._recency[slots] = 0

    def allocate(self, count: int) -> Slots:
        """Hold `count` unlinked slots, which must be `available`."""
        if count > self.free:
            # Finding the oldest slots scans them all, so take many at once.
            self.evict(max(count - self.free, self.capacity // 64))
        self.free -= count
        slots = self._free_stack[self.free : self.free + count][::-1].copy()
        self.hold(slots)
        return slots

    def link(self, parent: int, tokens: list[int], slots: Slots) -> None:
        """Hang held slots under `parent`, which has no child for the first token yet."""
        for token, slot in zip(tokens, slots.tolist(), strict=True):
            edge = self._edges[slot] = parent << 32 | token
            if parent >= 0:
                self._latest_child[parent] = slot
            parent = self._children[edge] = slot

    def release(self, path: Slots) -> None:
        """Let go of a whole linked path. What nobody else holds stays cached."""
        self._holders[path] -= 1
        unheld = path[self._holders[path] == 0]
        self.held -= len(unheld)
        self._recency[unheld] = self._clock + np.arange(len(unheld), 0, -1)
        self._clock += len(unheld)

    def discard(self, slots: Slots) -> None:
        """Free slots that one sequence holds and that were never linked."""
        self._holders[slots] = 0
        self.held -= len(slots)
        self._push_free(slots)

    def evict(self, count: int) -> None:
        """Free up to `count` cached slots."""
        slots = np.flatnonzero(self._recency).astype(np.int32)
        if count < len(slots):
            slots = np.sort(slots[np.argpartition(self._recency[slots], count)[:count]])
        for slot in slots.tolist():
            del self._children[self._edges[slot]]
        self._recency[slots] = 0
        self._stamps[slots] += 1
        self._push_free(slots)

    def check_integrity(self, paths: list[Slots]) -> None:
        """Raise AssertionError unless every slot is in one state, given all the paths that sequences hold."""
        holders = np.bincount(np.concatenate([_NO_SLOTS, *paths]), minlength=self.capacity + 1)
        held, cached = np.flatnonzero(holders).tolist(), np.flatnonzero(self._recency).tolist()
        assert (holders == self._holders).all() and self.held == len(held)
        assert sorted(held + cached + self._free_stack[: self.free].tolist()) == list(range(1, self.capacity + 1))
        linked = set(self._children.values())
        assert len(linked) == len(self._children) and set(cached) <= linked <= {*held, *cached}
        for edge, slot in self._children.items():
            parent = edge >> 32
            assert edge == self._edges[slot]
            assert parent < 0 or (
                parent in linked and (holders[parent] or self._recency[parent] > self._recency[slot] > 0)
            )

    def _push_free(self, slots: Slots) -> None:
        self._free_stack[self.free : self.free + len(slots)] = slots[::-1]
        self.free += len(slots)
