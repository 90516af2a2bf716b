"""The biases and bans that the host works out for a draw. What a request's sequences share is made once."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from copy import copy

import numpy as np
from numpy.typing import NDArray

from logitd.engine.request import Sampling
from logitd.engine.sizes import ceildiv
from logitd.engine.step import Edit, RowEdits
from logitd.errors import InvalidRequestError

Bits = NDArray[np.uint8]  # One per id, lowest first. Those past the vocabulary are set.

_DENSE_SHARE = 32  # A bias on more than one id in this many is cheaper to add as a whole row.


def needs_history(sampling: Sampling) -> bool:
    """Such a sequence cannot be scheduled until its last token has been read from the device."""
    return bool(sampling.new_constraint or any(len(word) > 1 for word in sampling.bad_words))


def penalizes(sampling: Sampling) -> bool:
    """That is the device's work."""
    return bool(sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty)


def edits_logits(sampling: Sampling) -> bool:
    bans = sampling.bad_words or sampling.min_tokens or sampling.allowed_token_ids is not None
    return bool(bans or sampling.logit_bias or needs_history(sampling))


class RequestEdits:
    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        self.sampling = sampling
        self.vocab_size = vocab_size
        self.needs_history = needs_history(sampling)
        self.bias = _bias(sampling, vocab_size) if sampling.logit_bias else None
        self.endings: defaultdict[int, list[tuple[int, ...]]] = defaultdict(list)  # Bad words, by their last but one.
        for word in sampling.bad_words:
            self.endings[word[-2] if len(word) > 1 else -1].append(word)
        self.always_banned: Bits | None = None
        if sampling.bad_words or sampling.min_tokens or sampling.allowed_token_ids is not None:
            allowed = sampling.allowed_token_ids
            banned = self.bits(()) if allowed is None else ~self.bits(allowed) | self.bits(())
            self.always_banned = banned | self.bits(word[0] for word in self.endings[-1])
        self.stop_bits = self.bits(sampling.stop_ids) if sampling.min_tokens else None

    def bits(self, ids: Iterable[int]) -> Bits:
        flags = np.arange(ceildiv(self.vocab_size, 8) * 8) >= self.vocab_size
        flags[np.fromiter(ids, np.int64)] = True
        return np.packbits(flags, bitorder="little")


class SequenceEdits:
    """One sequence's bans and grammar. `output` is its generated ids, which the caller extends."""

    def __init__(self, shared: RequestEdits, output: list[int]) -> None:
        self._shared = shared
        self._output = output
        self.constraint = shared.sampling.new_constraint() if shared.sampling.new_constraint else None

    def observe(self, token_id: int) -> None:
        if self.constraint:
            self.constraint.advance(token_id)

    def next_row(self, generated: int) -> RowEdits:
        return RowEdits(self._shared.bias, self._banned(generated))

    def rows_along(self, guesses: list[int]) -> list[RowEdits]:
        """The next row, and those after each guess. They stop before a guess that could not be drawn."""
        generated = len(self._output)
        rows = [self.next_row(generated)]
        trial = copy(self)
        trial._output = self._output.copy()
        trial.constraint = self.constraint.fork() if self.constraint and guesses else None
        with suppress(InvalidRequestError):  # If the sequence does get there, it will be raised then.
            for token_id in guesses if trial.constraint or not self.constraint else ():
                banned = rows[-1].banned
                if (
                    banned is not None and banned[token_id // 8] >> token_id % 8 & 1
                ) or token_id in self._shared.sampling.stop_ids:
                    break
                trial.observe(token_id)
                trial._output.append(token_id)
                rows.append(trial.next_row(generated + len(rows)))
        return rows

    def _banned(self, generated: int) -> Bits | None:
        shared, output = self._shared, self._output
        banned = shared.always_banned
        if self.constraint:
            forbidden = (~self.constraint.allowed()).view(np.uint8)[: ceildiv(shared.vocab_size, 8)]
            if banned is None:
                return forbidden
            banned = banned | forbidden
        if banned is None:
            return None
        for *start, last in shared.endings.get(output[-1], ()) if output else ():
            if output[-len(start) :] == start:
                banned = banned.copy()
                banned[last // 8] |= 1 << last % 8
        if banned.min() == 0xFF:
            field = "bad_words" if shared.sampling.allowed_token_ids is None else "allowed_token_ids"
            raise InvalidRequestError(f"{field} leaves no token that could come next.", field)
        if shared.stop_bits is not None and generated < shared.sampling.min_tokens:
            stricter = banned | shared.stop_bits
            return banned if stricter.min() == 0xFF else stricter  # Where only an end is left, min_tokens gives way.
        return banned


def _bias(sampling: Sampling, vocab_size: int) -> Edit:
    sparse = Edit(np.fromiter(sampling.logit_bias, np.int64), np.fromiter(sampling.logit_bias.values(), np.float32))
    if len(sparse.values) * _DENSE_SHARE < vocab_size:
        return sparse
    row = np.full(vocab_size, -0.0, np.float32)  # Adding it changes no bit, not even a zero's sign.
    row[sparse.ids] = sparse.values
    return Edit(None, row)
