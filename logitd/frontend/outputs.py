"""What `LLM` returns. Logprobs stay arrays, and objects are made only for the rows that are read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from logitd.engine.scores import ScoreRows
from logitd.tokenization.chat.parsing import ToolCallDelta

_JSON_FLOOR = -9999.0


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # From 1. None for alternatives that come in request order or in id order.
    decoded_token: str | None


Row = dict[int, Logprob] | None


class Logprobs(Sequence[Row]):
    """One row per token: the actual token first, then its alternatives. A row with no prediction is None.

    The arrays have a row per token too. There, no prediction reads NaN, with -1 for ranks and top ids.
    """

    def __init__(self, rows: ScoreRows, strings: Sequence[str] | None, ranked: bool, has_entropy: bool) -> None:
        self._rows = rows
        self._strings = strings
        self.token_ids: NDArray[np.int32] = rows["token_id"]
        self.logprobs: NDArray[np.float32] = rows["logprob"]
        self.ranks: NDArray[np.int32] = rows["rank"]
        self.top_logprobs: NDArray[np.float32] = rows["top_logprobs"]
        in_id_order = rows["top_ids"].shape != self.top_logprobs.shape
        self._ranked = ranked and not in_id_order
        self.top_token_ids: NDArray[np.int32] | None = None if in_id_order else rows["top_ids"]
        self.entropy: NDArray[np.float32] | None = rows["entropy"] if has_entropy else None

    @property
    def tokens(self) -> list[str] | None:
        return None if self._strings is None else [self._strings[i] for i in self.token_ids.tolist()]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Logprobs": ...
    def __getitem__(self, index: int | slice) -> "Row | Logprobs":
        if isinstance(index, slice):
            return Logprobs(self._rows[index], self._strings, self._ranked, self.entropy is not None)
        if (rank := int(self.ranks[index])) < 0:
            return None
        values = self.top_logprobs[index]
        ids = np.arange(len(values)) if self.top_token_ids is None else self.top_token_ids[index]
        strings, actual = self._strings, int(self.token_ids[index])
        row = {actual: Logprob(float(self.logprobs[index]), rank, strings[actual] if strings else None)}
        for place, (i, value) in enumerate(zip(ids.tolist(), values.tolist(), strict=True), 1):
            if i != actual and i >= 0:
                row[i] = Logprob(value, place if self._ranked else None, strings[i] if strings else None)
        return row

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(lambda a, b: a == b, self, other))

    def __repr__(self) -> str:
        return f"Logprobs({len(self)} rows, k={self.top_logprobs.shape[1]})"

    def to_list(self) -> list[dict[str, dict[str, Any]] | None]:
        """Return the rows in the form of HTTP's `prompt_logprobs`."""
        return [
            {str(i): vars(entry) | {"logprob": max(entry.logprob, _JSON_FLOOR)} for i, entry in row.items()}
            if row
            else None
            for row in self
        ]


class _Record:
    def to_dict(self) -> dict[str, Any]:
        """Return plain values, ready for `json.dumps`."""
        return {name: _plain(value) for name, value in vars(self).items()}


@dataclass
class CompletionOutput(_Record):
    """One sample. In a stream, it holds only what is new."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: Logprobs | None
    finish_reason: str | None
    stop_reason: int | str | None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    weight_versions: list[tuple[int, int]] = field(default_factory=list)  # (first token index, version)

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return float(self.logprobs.logprobs[len(self.logprobs) - len(self.token_ids) :].sum(dtype=np.float64))


@dataclass
class RequestOutput(_Record):
    index: int  # Of the input.
    prompt: str | None  # Where it was given as text.
    prompt_token_ids: list[int]
    prompt_logprobs: Logprobs | None  # In a stream, only in an input's first item.
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


@dataclass(eq=False)
class Score(_Record):
    """One continuation, with the fields of HTTP's reply. Each array has a row per token."""

    logprob: float
    probability: float
    is_greedy: bool
    tokens: list[str] | None
    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32]
    top_token_ids: NDArray[np.int32] | None
    top_logprobs: NDArray[np.float32]
    selected_logprobs: NDArray[np.float32] | None
    entropy: NDArray[np.float32] | None


@dataclass(eq=False)
class ScoreOutput(_Record):
    context_tokens: int
    results: list[Score]
    num_cached_tokens: int


def _plain(value: Any) -> Any:
    if isinstance(value, _Record):
        return value.to_dict()
    if isinstance(value, Logprobs):
        return value.to_list()
    if isinstance(value, ToolCallDelta):
        return value._asdict()
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f":
            value = np.where(np.isnan(value), np.array(None), np.maximum(value, _JSON_FLOOR))
        return value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value
