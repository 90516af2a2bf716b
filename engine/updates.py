"""What comes out of the engine."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from logitd.engine.request import Request
from logitd.engine.scores import ScoreRows

FinishReason = Literal["stop", "length", "abort", "error"]


class WeightsId(NamedTuple):
    version: int  # Counts updates.
    fingerprint: str  # Of all that decides the engine's bits.


@dataclass(eq=False)
class Adapter:
    """One load of a LoRA adapter."""

    index: int  # On the device, from 1. Another may take it later.
    serial: int  # No other ever has it.
    digest: str
    weights: WeightsId  # It follows the base model's.


class Opening(NamedTuple):
    """What is known of a sequence once its prompt has run."""

    prompt_rows: ScoreRows | None  # None if none were asked for, or if the sequence ended before they were whole.
    cached_tokens: int
    scheduled_at: float | None  # time.time()


class Update(NamedTuple):
    """One token, the end of a sequence, or both. Every sequence gets exactly one update with a finish reason."""

    request: Request
    sequence: int  # Its index in the request.
    weights: WeightsId
    opening: Opening | None  # In a sequence's first update.
    token_id: int | None
    row: bytes  # One record of `request.scores.dtype`; empty without scores or without a token.
    finish_reason: FinishReason | None
    cause: object  # With "stop", the stop id or what the stop hook returned. With "error", the exception.


@dataclass(frozen=True, slots=True)
class EngineStats:
    """Gauges and running totals, safe to read from any thread."""

    waiting: int
    running: int
    cache_slots: int  # One slot holds one token.
    held_slots: int  # In use by running sequences; 0 when idle.
    cached_slots: int  # Kept for later sequences, and evictable.
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    forward_rows: int = 0  # Tokens run through the model.
    head_rows: int = 0
    preemptions: int = 0
    guessed_tokens: int = 0
    accepted_guesses: int = 0
