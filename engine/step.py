"""One step's work and its result. Both are plain data, so they can be pickled and sent to another process."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from logitd.engine.scores import ScoreRows, ScoreSpec

Ints = NDArray[np.int32]
Column = TypeVar("Column")  # A NumPy array in a step, and a tensor in a back end.


class Places(NamedTuple):
    """Positions of sequences, and the cache slot of each."""

    seats: Ints
    positions: Ints
    slots: Ints


NO_PLACES = Places(*[np.empty(0, np.int32)] * 3)


class Controls(NamedTuple, Generic[Column]):
    """The sampling settings of each row."""

    temperature: Column  # float32; 0 takes the largest logit and truncates nothing.
    min_p: Column  # float32
    top_k: Column  # int32; 0 is off.
    top_p: Column  # float32; 1 is off.
    uniform: Column  # float64 in [0, 1)

    @staticmethod
    def nucleus(rows: int, *, top_p: float) -> "Controls[NDArray[Any]]":
        """Rows that sample from one nucleus."""
        ones, zeros = np.ones(rows, np.float32), np.zeros(rows, np.float32)
        return Controls(ones, zeros, np.zeros(rows, np.int32), np.full(rows, top_p, np.float32), np.zeros(rows))


class Penalties(NamedTuple, Generic[Column]):
    """What each row's own tokens cost. The device finds those in the cache, so the host need not know the last one."""

    frequency: Column  # float64; taken off for each time that a token was generated,
    presence: Column  # float64; and this once.
    repetition: Column  # float32; before those, it divides a token's positive logit or multiplies its negative one.
    prompt_length: Column  # int32. The prompt's tokens count only for `repetition`.
    length: Column  # int32


class Edit(NamedTuple):
    ids: NDArray[np.int64] | None  # Without repeats. None stands for every id, in order.
    values: NDArray[np.float32]


class RowEdits(NamedTuple):
    """What is done to one row's logits before a draw. As in vLLM, penalties follow the bias, and truncation is last."""

    bias: Edit | None = None  # Added.
    banned: NDArray[np.uint8] | None = None  # One bit per id, lowest first.


class Draws(NamedTuple):
    seats: Ints  # The runner keeps each seat's last draw, as the input of its next decode row.
    controls: Controls[NDArray[Any]]
    edits: list[RowEdits]  # One per row, or none.
    penalties: Penalties[NDArray[Any]] | None = None


class HeadRows(NamedTuple):
    """Rows for the head, which is either given each row's token or draws it."""

    slots: Ints  # Whose hidden states to read.
    tokens: Ints | Draws  # -1 stands for the best token.
    spec: ScoreSpec | None
    selected_ids: Ints | None = None  # [rows, spec.selected]


class HeadResult(NamedTuple):
    token_ids: Ints  # As given, or as drawn.
    rows: ScoreRows | None


@dataclass(frozen=True, slots=True)
class Step:
    reused: Places  # Slots that are filled already, or by this step's rows, and only enter these seats' tables.
    rows: Places  # What the model runs: the decode rows, and then the chunks.
    decode_rows: int  # Their tokens are on the device.
    chunk_sizes: list[int]  # A chunk is consecutive positions of one sequence.
    chunk_tokens: Ints
    head: list[HeadRows]
    guessing_chunks: int = 0  # So many of the last chunks go on with a reply, and their ends may be taken back.
    adapters: Ints | int = 0  # Of each of `rows`, or of all. 0 is the base model.


StepResult = list[HeadResult]  # One for each of `Step.head`.
