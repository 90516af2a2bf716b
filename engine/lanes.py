"""What running sequences hold: a lane each, with its path of cache slots and its sampling settings."""

import numpy as np
from numpy.typing import NDArray

from logitd.engine.cache.prefix_tree import PrefixTree, Slots
from logitd.engine.cache.score_cache import ScoreCache
from logitd.engine.plan import CONTROLS, Chunk, Ints
from logitd.engine.sequence import Sequence


class Lanes:
    def __init__(self, count: int, max_model_len: int, tree: PrefixTree, scores: ScoreCache, retain: bool) -> None:
        self.free = list(reversed(range(count)))
        self.slot_table = np.zeros((count, max_model_len), np.int32)
        self._controls = np.zeros(count, CONTROLS)
        self._noise_keys = np.zeros(count, np.uint64)
        self._tree = tree
        self._scores = scores
        self._retain = retain

    def enter(self, sequence: Sequence) -> None:
        sequence.lane = lane = self.free.pop()
        sampling = sequence.task.sampling
        top_k = min(sampling.top_k, np.iinfo(np.int32).max)
        self._controls[lane] = (sampling.temperature, sampling.min_p, top_k, sampling.top_p, 0)
        self._noise_keys[lane] = sequence.noise_key() if sampling.temperature and sequence.task.max_tokens else 0

    def leave(self, sequence: Sequence) -> None:
        """Give back the lane and the slots. The sequence's own draws join the tree now that their ids are known."""
        start, end = sequence.linked, sequence.computed
        path = self.slot_table[sequence.lane, :end]
        known = sequence.tokens[start:end] if self._retain else []
        twins = self._tree.match(self._parent(sequence), known)
        fresh, unknown = start + len(twins), start + len(known)
        self._tree.discard(np.concatenate([path[start:fresh], path[unknown:]]))
        self._tree.hold(twins)
        path[start:fresh] = twins
        sequence.linked = fresh
        self._tree.link(self._parent(sequence), known[len(twins) :], path[fresh:unknown])
        self._tree.release(path[:unknown])
        if not self._retain:
            self._tree.evict_path(path[:unknown])
        self.free.append(sequence.lane)
        sequence.lane, sequence.computed, sequence.linked, sequence.decoding = -1, 0, 0, False

    def match(self, sequence: Sequence) -> Slots:
        """The slots, cached or in flight, that hold the sequence's next tokens."""
        return self._tree.match(self._parent(sequence), sequence.tokens[sequence.computed :])

    def reuse(self, sequence: Sequence, slots: Slots) -> Chunk:
        self._tree.hold(slots)
        return self._append(sequence, slots, None)

    def extend(self, sequence: Sequence, count: int) -> Chunk:
        """Give the next tokens new slots. They join the tree at once, so even this step's others can share them."""
        tokens = sequence.tokens[sequence.computed : sequence.computed + count]
        slots = self._allocate(count)
        self._tree.link(self._parent(sequence), tokens, slots)
        return self._append(sequence, slots, tokens)

    def extend_decoding(self, sequences: list[Sequence]) -> tuple[Ints, Ints, Slots]:
        lanes, positions = places(sequences)
        slots = self.slot_table[lanes, positions] = self._allocate(len(sequences))
        for sequence in sequences:
            sequence.computed += 1
        return lanes, positions, slots

    def controls(self, lanes: Ints, positions: Ints) -> NDArray[np.void]:
        """The settings for drawing these positions. The noise is SplitMix64 of the key, a hash with no state."""
        bits = self._noise_keys[lanes] + positions.astype(np.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        controls = self._controls[lanes]
        controls["uniform"] = ((bits ^ bits >> 31) >> 11) * 2.0**-53
        return controls

    def _allocate(self, count: int) -> Slots:
        slots = self._tree.allocate(count)
        self._scores.forget(slots)
        return slots

    def _parent(self, sequence: Sequence) -> int:
        return int(self.slot_table[sequence.lane, sequence.linked - 1]) if sequence.linked else sequence.root

    def _append(self, sequence: Sequence, slots: Slots, tokens: list[int] | None) -> Chunk:
        start = sequence.computed
        sequence.computed = sequence.linked = start + len(slots)
        self.slot_table[sequence.lane, start : sequence.computed] = slots
        return Chunk(sequence.lane, start, slots, tokens)


def places(sequences: list[Sequence]) -> tuple[Ints, Ints]:
    """Each sequence's lane and first position without a slot."""
    lanes = np.array([sequence.lane for sequence in sequences], np.int32)
    return lanes, np.array([sequence.computed for sequence in sequences], np.int32)
