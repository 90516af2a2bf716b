"""What a request does to its logits before a draw, worked out on the host as sparse edits."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd.engine.task import Task
from logitd.errors import InvalidRequestError


class Edit(NamedTuple):
    ids: NDArray[np.int64]  # Without repeats.
    values: NDArray[np.float32]


class Shape(NamedTuple):
    """One row's edits. The sparse ones apply in this order, which is vLLM's; temperature and truncation follow."""

    banned: NDArray[np.uint8] | None  # One bit per id, lowest first.
    bias: Edit  # Added.
    repetition: Edit  # Divides a positive logit, and multiplies a negative one.
    penalty: Edit  # Added: frequency and presence.


def _edit(ids: Collection[int], values: Collection[float] | NDArray[np.float64]) -> Edit:
    return Edit(np.fromiter(ids, np.int64, len(ids)), np.asarray(values, np.float32))


_NO_EDIT = _edit((), ())


class Shaper:
    """One sequence's bias, penalties, bans and grammar."""

    def __init__(self, task: Task, vocab_size: int) -> None:
        sampling = task.sampling
        self._task = task
        self._vocab_size = vocab_size
        self._bias = _edit(sampling.logit_bias, list(sampling.logit_bias.values()))
        self._seen = set(task.prompt) if sampling.repetition_penalty != 1 else None
        self._counts = Counter[int]() if sampling.frequency_penalty or sampling.presence_penalty else None
        self._output: list[int] = []
        # Such a sequence cannot be planned until its last token has been read from the device.
        self.needs_history = bool(
            task.constraint or sampling.bad_words or self._seen is not None or self._counts is not None
        )
        self.active = bool(
            self.needs_history or sampling.logit_bias or sampling.min_tokens or sampling.allowed_token_ids is not None
        )

    def observe(self, token_id: int) -> None:
        self._output.append(token_id)
        if self._seen is not None:
            self._seen.add(token_id)
        if self._counts is not None:
            self._counts[token_id] += 1
        if self._task.constraint:
            self._task.constraint.advance(token_id)

    def shape(self, generated: int) -> Shape:
        sampling = self._task.sampling
        repetition = penalty = _NO_EDIT
        if self._seen:
            repetition = _edit(self._seen, np.full(len(self._seen), sampling.repetition_penalty))
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float64, len(self._counts))
            penalty = _edit(self._counts, -sampling.frequency_penalty * counts - sampling.presence_penalty)
        return Shape(self._banned(generated), self._bias, repetition, penalty)

    def _banned(self, generated: int) -> NDArray[np.uint8] | None:
        task, sampling = self._task, self._task.sampling
        early = generated < sampling.min_tokens
        bits = (~task.constraint.allowed()).view(np.uint8)[: -(-self._vocab_size // 8)] if task.constraint else None
        if not (early or sampling.bad_words or sampling.allowed_token_ids is not None):
            return bits
        banned = np.zeros(self._vocab_size, bool)
        if sampling.allowed_token_ids is not None:
            banned[:] = True
            banned[list(sampling.allowed_token_ids)] = False
        if bits is not None:
            banned |= np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        for *start, last in sampling.bad_words:
            if not start or self._output[-len(start) :] == start:
                banned[last] = True
        if banned.all():
            field = "bad_words" if sampling.allowed_token_ids is None else "allowed_token_ids"
            raise InvalidRequestError(f"{field} leaves no token that could come next.", field)
        if early:
            stricter = banned.copy()
            stricter[list(task.stop_ids)] = True
            # Where only an end token is left, min_tokens gives way.
            banned = banned if stricter.all() else stricter
        return np.packbits(banned, bitorder="little")
