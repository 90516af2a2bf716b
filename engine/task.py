"""What goes into the engine and what comes out: ids and arrays, never text or tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from logitd.engine.scores import ScoreRows, ScoreSpec

FinishReason = Literal["stop", "length", "abort", "error"]


class Constraint(Protocol):
    """A grammar's state for one sequence. Both methods run on the engine thread."""

    def allowed(self) -> NDArray[np.int32]:
        """Return a bitmask of ceil(V / 32) words: bit `id % 32` of word `id // 32` allows that id."""

    def advance(self, token_id: int) -> None: ...


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are drawn. The values are already valid; the engine does not check them again."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0  # Until then `Task.stop_ids` cannot be drawn and stop strings do not count.


@dataclass(slots=True, eq=False)
class Task:
    """One sequence to score, continue or both. Tasks with a common prefix share its work through the cache."""

    prompt: list[int]  # Not empty, and not changed by the engine.
    # Called on the engine thread once per step, with the updates of all tasks that have this same callable.
    deliver: Callable[[list["Update"]], None]
    owner: Any = None  # The caller's own handle; the engine never reads it.
    cache_salt: str = ""  # Only tasks with equal salts share cached work.

    prompt_scores: ScoreSpec | None = None
    score_from: int = 0  # `prompt_rows` covers prompt[score_from:]; position 0 gets a blank row.
    prompt_selected_ids: NDArray[np.int32] | None = None  # [prompt rows, spec.selected], padded with -1.

    max_tokens: int = 0  # len(prompt) + max_tokens <= max_model_len + 1.
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    sample_index: int = 0
    stop_ids: frozenset[int] = frozenset()
    # Fed each new token on the engine thread; returns the stop string that the token completes, if any.
    stop_text: Callable[[int], str | None] | None = None
    constraint: Constraint | None = None
    scores: ScoreSpec | None = None
    selected_ids: NDArray[np.int32] | None = None  # [spec.selected]

    # The engine sets these before the update that makes them matter.
    prompt_rows: ScoreRows | None = None  # Whole by the first update, unless that aborts or fails the task.
    cached_tokens: int = 0
    scheduled_at: float | None = None  # time.time()
    weight_versions: list[tuple[int, int]] = field(default_factory=list)  # (first output index, version)
    error: Exception | None = None  # With the finish reason "error".


class Update(NamedTuple):
    """One token, the end of a task, or both. Every task gets exactly one update with a finish reason."""

    task: Task
    token_id: int | None
    row: bytes  # One record of `task.scores.dtype`; empty without scores or without a token.
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # The stop id or stop string that ended the task.


@dataclass(frozen=True, slots=True)
class EngineStats:
    """Gauges and running totals, safe to read from any thread."""

    waiting: int
    running: int
    cache_slots: int  # One slot holds one token.
    held_slots: int  # In use by running tasks; 0 when idle.
    cached_slots: int  # Kept for later tasks, and evictable.
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    forward_rows: int = 0  # Tokens run through the model.
    head_rows: int = 0
    preemptions: int = 0
