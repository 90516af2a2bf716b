"""The sizes that the scheduler works within."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capacity:
    vocab_size: int
    max_model_len: int
    seats: int  # Sequences that run at once.
    cache_slots: int  # At least max_model_len, so that any one sequence can finish.
    step_rows: int  # A step's budget. A row of the model and a prompt row of the head each count as one.
    step_entries: int  # Logprobs that a step may report for prompts, however large k is.
    long_context: int  # Attending to this many more positions makes a row count as one more.
    # Where windowed layers have a smaller cache of their own: what a sequence pins of it at most, and what all may pin.
    pinned_each: int = 0
    pinned_total: int = 0
