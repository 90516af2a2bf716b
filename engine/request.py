"""What goes into the engine: ids and settings, never text or tensors. The engine changes none of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from logitd.engine.scores import ScoreSpec

DEFAULT_ADAPTER = "default"  # It is for requests that name no model. While none has this name, the base model is.


@dataclass(frozen=True, slots=True, eq=False)
class PromptIds:
    """The first `shared` ids of `context`, and then `own`. Prompts with the same `context` object hold it once."""

    context: list[int]
    shared: int
    own: list[int]

    @classmethod
    def whole(cls, ids: list[int]) -> "PromptIds":
        return cls(ids, len(ids), [])

    def __len__(self) -> int:
        return self.shared + len(self.own)

    def between(self, start: int = 0, end: int | None = None) -> list[int]:
        end = len(self) if end is None else end
        own = self.own[max(0, start - self.shared) : max(0, end - self.shared)]
        return self.context[start : min(end, self.shared)] + own


@dataclass(frozen=True, slots=True, eq=False)
class SequenceInput:
    """One prompt to score, continue or both."""

    prompt: PromptIds  # Not empty.
    max_tokens: int = 0  # len(prompt) + max_tokens <= max_model_len + 1.
    sample_index: int = 0
    prompt_scores: ScoreSpec | None = None
    score_from: int = 0  # The prompt's rows start at this position. Position 0 gets a blank row.
    prompt_selected_ids: NDArray[np.int32] | None = None  # [prompt rows, spec.selected], padded with -1.

    @property
    def prompt_rows(self) -> int:
        return len(self.prompt) - self.score_from if self.prompt_scores else 0


class Constraint(Protocol):
    """A grammar's state for one sequence. The engine's thread makes all calls."""

    @property
    def ready(self) -> bool:
        """Whether `allowed` would return at once. Until then the sequence sits steps out."""

    def allowed(self) -> NDArray[np.int32]:
        """Return a bitmask of ceil(V / 32) words: bit `id % 32` of word `id // 32` allows that id."""

    def advance(self, token_id: int) -> None: ...

    def fork(self) -> "Constraint | None":
        """A copy to try guesses on, or None where its masks are too slow for that."""


# Is fed one sequence's new ids. Whatever it returns, unless false, ends the sequence and is passed on as the reason.
StopHook = Callable[[int], object]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are drawn, and when that ends. The values are already valid; the engine does not check them again."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[tuple[int, ...]] = ()
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # Until then `stop_ids` cannot be drawn, and the stop hook does not count.
    new_constraint: Callable[[], Constraint] | None = None  # Both are called once for each sequence.
    new_stop_hook: Callable[[], StopHook] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """Sequences that are scheduled, aborted and failed together. Common prefixes are computed once, across requests."""

    sequences: list[SequenceInput]  # Not empty.
    sampling: Sampling = field(default_factory=Sampling)
    scores: ScoreSpec | None = None  # Of generated tokens.
    selected_ids: NDArray[np.int32] | None = None  # [scores.selected]
    adapter: str | None = None  # Its name when the request is admitted. None is the base model.
    cache_salt: str = ""  # Only requests with equal salts share cached work.
    client: str = ""  # Clients get equal shares of the engine.
    priority: int = 0  # Among one client's requests, lower goes first.
