"""One step's work, as integers: what the scheduler hands to the runner."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd.engine.cache.prefix_tree import Slots
from logitd.engine.cache.score_cache import Keys
from logitd.engine.scores import ScoreRows, ScoreSpec
from logitd.engine.sequence import Sequence
from logitd.engine.shaping import Shape

Ints = NDArray[np.int32]

CONTROLS = np.dtype([("temperature", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("uniform", "f8")])


class Chunk(NamedTuple):
    """Consecutive positions of one sequence, and their slots."""

    lane: int
    start: int
    slots: Slots
    tokens: list[int] | None  # None where the slots are already filled, and only enter the sequence's table.


class Draws(NamedTuple):
    lanes: Ints
    controls: NDArray[np.void]  # One `CONTROLS` record per row.
    shapes: list[Shape]  # One per row, or none.


@dataclass(slots=True)
class HeadJob:
    """Rows for the head, which either draws a token or is given one, and fills `out` by the end of the step."""

    slots: Slots  # Whose hidden states to read.
    token_ids: Ints  # Given, with -1 for the best token; or filled by the draws.
    spec: ScoreSpec | None
    out: ScoreRows | None
    selected_ids: Ints | None = None  # [rows, spec.selected]
    draws: Draws | None = None


@dataclass(slots=True)
class Plan:
    # The model's rows: one for each decoding lane, whose token is on the device, and then the chunks.
    decode_lanes: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    decode_positions: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    decode_slots: Slots = field(default_factory=lambda: np.empty(0, np.int32))
    chunks: list[Chunk] = field(default_factory=list)
    jobs: list[HeadJob] = field(default_factory=list)

    # What the scheduler does with the results, in this order.
    cache_writes: list[tuple[Keys, ScoreRows]] = field(default_factory=list)
    cache_reads: list[tuple[Keys, ScoreRows]] = field(default_factory=list)
    drawn: list[tuple[list[Sequence], HeadJob]] = field(default_factory=list)
    closing: list[tuple[Sequence, Keys | None]] = field(default_factory=list)  # With a cached last token, or none.

    sequences: list[Sequence] = field(default_factory=list)  # All that take part.

    @property
    def forward_rows(self) -> int:
        return len(self.decode_lanes) + sum(len(chunk.slots) for chunk in self.chunks if chunk.tokens)
