"""Ends a reply's reasoning once it has used up `thinking_token_budget`."""

import re
from copy import copy
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd.tokenization.chat.constraint import GrammarConstraint

_TAIL_BYTES = 128  # Longer than any opener or closer.


class Budget(NamedTuple):
    tokens: int
    begun: bool  # The prompt has opened the reasoning.
    opener: re.Pattern[bytes]  # Is searched for in the reply's last bytes.
    only_first: bool  # Reasoning can only start the reply.
    closer: bytes
    closing_ids: list[int]  # What is forced. It starts with the closer.


class BudgetConstraint:
    """One sequence's constraint in the engine. It allows what `grammar` does, or else anything, until it must close."""

    def __init__(self, budget: Budget, token_bytes: list[bytes], grammar: GrammarConstraint | None) -> None:
        self._budget, self._token_bytes, self._grammar = budget, token_bytes, grammar
        self._inside, self._may_open = budget.begun, not (budget.begun and budget.only_first)
        self._spent = self._forced = 0
        self._tail = b""

    @property
    def ready(self) -> bool:
        return self._grammar is None or self._grammar.ready

    def allowed(self) -> NDArray[np.int32]:
        words = ceil(len(self._token_bytes) / 32)
        mask = self._grammar.allowed() if self._grammar else np.full(words, -1, np.int32)
        if (due := self._due) is None:
            return mask
        only = np.zeros(words, np.int32)
        only.view(np.uint8)[due // 8] = 1 << due % 8
        return only if mask[due // 32] & only[due // 32] else mask  # A grammar first needs a character to be whole.

    def advance(self, token_id: int) -> None:
        budget = self._budget
        if self._grammar:
            self._grammar.advance(token_id)
        self._forced = (self._forced + 1) % len(budget.closing_ids) if token_id == self._due else 0
        self._tail += self._token_bytes[token_id]
        if self._inside:
            self._spent += 1
            if budget.closer in self._tail:
                self._inside, self._tail = False, b""
        elif self._may_open and budget.opener.search(self._tail):
            self._inside, self._may_open, self._tail = True, not budget.only_first, b""
        if len(self._tail) > _TAIL_BYTES:
            self._may_open, self._tail = not budget.only_first, self._tail[-_TAIL_BYTES:]

    def fork(self) -> "BudgetConstraint | None":
        twin = copy(self)
        twin._grammar = self._grammar and self._grammar.fork()
        return twin if twin._grammar or not self._grammar else None

    @property
    def _due(self) -> int | None:
        closing = self._forced or (self._inside and self._spent >= self._budget.tokens)
        return self._budget.closing_ids[self._forced] if closing else None
