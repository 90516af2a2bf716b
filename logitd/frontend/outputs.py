"""A job's results, which `LLM` returns as they are. Logprobs stay arrays until a row is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from logitd.engine.scores import ScoreRows
from logitd.tokenization.chat.parsing import ToolCallDelta

_JSON_FLOOR = -9999.0
_REPLAY_FIELDS = ("sampling_mask", "hidden_states", "routed_experts")


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # From 1. None for alternatives that come in request order or in id order.
    decoded_token: str | None


Row = dict[int, Logprob] | None


@dataclass(eq=False, repr=False)
class _Columns:
    """Score rows as arrays with a row per token. No prediction reads NaN, with -1 for ranks and top ids."""

    rows: ScoreRows
    _strings: Sequence[str] | None
    _has_entropy: bool

    @property
    def tokens(self) -> list[str] | None:
        return None if self._strings is None else [self._strings[i] for i in self.token_ids.tolist()]

    @property
    def token_ids(self) -> NDArray[np.int32]:
        return self.rows["token_id"]

    @property
    def logprobs(self) -> NDArray[np.float32]:
        return self.rows["logprob"]

    @property
    def ranks(self) -> NDArray[np.int32]:
        return self.rows["rank"]

    @property
    def top_token_ids(self) -> NDArray[np.int32] | None:
        """None where `top_logprobs` is in id order."""
        return self.rows["top_ids"] if self.rows["top_ids"].shape == self.top_logprobs.shape else None

    @property
    def top_logprobs(self) -> NDArray[np.float32]:
        return self.rows["top_logprobs"]

    @property
    def entropy(self) -> NDArray[np.float32] | None:
        return self.rows["entropy"] if self._has_entropy else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy needs only its own tokens' strings, not the vocabulary's."""
        if self._strings is None:
            return vars(self)
        ids = np.arange(self.top_logprobs.shape[1]) if self.top_token_ids is None else self.top_token_ids
        return vars(self) | {"_strings": {i: self._strings[i] for i in np.union1d(self.token_ids, ids).tolist()}}


@dataclass(eq=False, repr=False)
class Logprobs(_Columns, Sequence[Row]):
    """One row per token: the actual token first, then its alternatives. A row with no prediction is None."""

    _ranked: bool = True  # Whether the alternatives are the best k.

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Logprobs": ...
    def __getitem__(self, index: int | slice) -> "Row | Logprobs":
        if isinstance(index, slice):
            return replace(self, rows=self.rows[index])
        if (rank := int(self.ranks[index])) < 0:
            return None
        values = self.top_logprobs[index]
        ids = np.arange(len(values)) if self.top_token_ids is None else self.top_token_ids[index]
        strings, actual = self._strings, int(self.token_ids[index])
        ranked = self._ranked and self.top_token_ids is not None
        row = {actual: Logprob(float(self.logprobs[index]), rank, strings[actual] if strings else None)}
        for place, (i, value) in enumerate(zip(ids.tolist(), values.tolist(), strict=True), 1):
            if i != actual and i >= 0:
                row[i] = Logprob(value, place if ranked else None, strings[i] if strings else None)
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


@dataclass(eq=False, repr=False)
class _Record:
    def to_dict(self) -> dict[str, Any]:
        """Return plain values, ready for `json.dumps`."""
        return {name: _plain(getattr(self, name)) for name in self._public_names()}

    def _public_names(self) -> list[str]:
        return [entry.name for entry in fields(self) if entry.repr]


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
    first: bool = field(default=True, repr=False)  # Of this sample's outputs.
    text_offsets: list[int] = field(default_factory=list, repr=False)  # As `text` and `logprobs`, from any echo on.
    # Where asked for: [tokens, ids] padded with -1; [tokens, hidden size]; and at the end [positions, layers, picks].
    sampling_mask: NDArray[np.int32] | None = field(default=None, repr=False, compare=False)
    hidden_states: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)
    routed_experts: NDArray[np.unsignedinteger] | None = field(default=None, repr=False, compare=False)

    def _public_names(self) -> list[str]:
        return [*super()._public_names(), *(name for name in _REPLAY_FIELDS if getattr(self, name) is not None)]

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


@dataclass(eq=False, repr=False)
class Score(_Columns, _Record):
    """One continuation or conversation, with the fields of HTTP's reply."""

    logprob: float  # The sum over the rows that have a prediction, or over those of `loss_mask`.
    probability: float  # Among the continuations of its item.
    is_greedy: bool
    loss_mask: NDArray[np.bool_] | None = None  # A conversation's: true on what the assistant wrote.
    hidden_states: NDArray[np.float32] | None = None  # [tokens, hidden size] Each row predicts its token.

    @property
    def selected_logprobs(self) -> NDArray[np.float32] | None:
        return self.rows["selected_logprobs"] if self.rows["selected_ids"].shape[1] else None

    def __repr__(self) -> str:
        return f"Score({', '.join(f'{name}={getattr(self, name)!r}' for name in self._public_names())})"

    def _public_names(self) -> list[str]:
        arrays = ["token_ids", "logprobs", "ranks", "top_token_ids", "top_logprobs", "selected_logprobs", "entropy"]
        return [
            "logprob",
            "probability",
            "is_greedy",
            "tokens",
            *arrays,
            *(name for name in ("loss_mask", "hidden_states") if getattr(self, name) is not None),
        ]


@dataclass(eq=False)
class ScoreOutput(_Record):
    context_tokens: int  # With 0, each continuation's first row is blank.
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
