"""Score rows kept beside the cache's slots, so that a repeated prompt does not run the head again."""

import numpy as np
from numpy.typing import NDArray

from logitd.engine.cache.prefix_tree import Slots
from logitd.engine.scores import ScoreRows, ScoreSpec

KEPT_ALTERNATIVES = 20

Keys = NDArray[np.int32]


class ScoreCache:
    """Two rows per slot: its own token's (the key is the slot), and that of the best token to follow it.

    Rows are claimed when a step is scheduled, and written and read when it is committed. Steps commit in order,
    so whoever finds a row claimed can read it with its own step, though the row may not be computed yet.
    """

    def __init__(self, capacity: int, vocab_size: int) -> None:
        self.spec = ScoreSpec(k=min(KEPT_ALTERNATIVES, vocab_size))
        self._stride = capacity + 1
        self._rows = np.empty(2 * self._stride, self.spec.dtype)
        self._claimed = np.zeros(2 * self._stride, bool)

    def covers(self, spec: ScoreSpec) -> bool:
        return spec.k <= self.spec.k and spec == ScoreSpec(k=spec.k)

    def best_after(self, slots: Slots) -> Keys:
        return slots + np.int32(self._stride)

    def forget(self, slots: Slots) -> None:
        self._claimed.reshape(2, -1)[:, slots] = False

    def missing(self, keys: Keys) -> NDArray[np.intp]:
        """The places in `keys` whose rows nobody has claimed."""
        return np.flatnonzero(~self._claimed[keys])

    def claim(self, keys: Keys) -> None:
        self._claimed[keys] = True

    def write(self, keys: Keys, rows: ScoreRows) -> None:
        self._rows[keys] = rows

    def read(self, keys: Keys, out: ScoreRows) -> None:
        rows, k = self._rows[keys], out.dtype["top_ids"].shape[0]
        for name in ("token_id", "logprob", "rank", "entropy"):
            out[name] = rows[name]
        for name in ("top_ids", "top_logprobs"):
            out[name] = rows[name][:, :k]
