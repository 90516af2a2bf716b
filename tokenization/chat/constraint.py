"""Compiles grammars with llguidance, and gives the engine a token mask for each step."""

import functools
import time
import weakref
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from math import ceil

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.grammar import CACHED_GRAMMARS, Grammar, check_length, unenforceable
from logitd.tokenization.chat.matcher import failure, start_matcher
from logitd.tokenization.chat.walks import failed_walk
from logitd.tokenization.tokenizer import Tokenizer

_MOST_WALKED_PIECES = 32
# By the seconds that a sequence's last mask took. An ordinary grammar's rare slow mask must not queue behind the worst.
_MASK_THREADS = {seconds: ThreadPoolExecutor(1, "logitd-masks") for seconds in (0.05, 0.002)}


class GrammarCompiler:
    """Safe to share between threads. Compiling releases the GIL, and recent grammars are kept."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Built at start-up, because this part holds the GIL.
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))
        self._token_lengths = np.array([len(token) for token in tokenizer.token_bytes])
        self.compile = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def _compile(self, grammar: Grammar, param: str) -> LLMatcher:
        """Return a matcher at its start, to be copied and never advanced."""
        check_length(grammar.text, param)
        matcher = start_matcher(self._tokenizer, grammar.text)
        matcher.compute_bitmask()  # Finds a grammar that nothing can satisfy.
        if matcher.is_error():
            raise unenforceable(failure(matcher), param)
        for piece in grammar.doubtful[:_MOST_WALKED_PIECES]:
            start = start_matcher(self._tokenizer, piece, for_walk=True)
            if not start.is_error() and (failed := failed_walk(start, self._token_lengths)):
                raise unenforceable(failure(failed), param)
        return matcher


class GrammarConstraint:
    """One sequence's constraint in the engine. Once the grammar is complete it allows `stop_ids`.

    A mask mostly takes microseconds, but an ambiguous grammar's can take seconds. After a slow one, the next is made
    in another thread, so that only this sequence waits for it.
    """

    def __init__(self, start: LLMatcher, vocab_size: int, stop_ids: Collection[int], param: str) -> None:
        self._matcher = start.deep_copy()
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self._param = param
        self._new_tokens: list[int] = []  # Until the matcher has taken them.
        self._mask_seconds = 0.0
        self._pending: Future[NDArray[np.int32]] | None = None

    @property
    def ready(self) -> bool:
        return self._pending is None or self._pending.done()

    def allowed(self) -> NDArray[np.int32]:
        return self._pending.result() if self._pending else self._mask()

    def advance(self, token_id: int) -> None:
        if self._pending:  # Only when one step has accepted several tokens.
            self._pending.result()
        self._new_tokens += [] if token_id in self._stop_ids else [token_id]
        thread = next((thread for seconds, thread in _MASK_THREADS.items() if self._mask_seconds > seconds), None)
        self._pending = thread.submit(_weakly, weakref.ref(self)) if thread else None

    def fork(self) -> "GrammarConstraint | None":
        """Call it after `allowed`."""
        return (
            None if self._pending else GrammarConstraint(self._matcher, self._vocab_size, self._stop_ids, self._param)
        )

    def _mask(self) -> NDArray[np.int32]:
        began = time.thread_time()
        self._matcher.consume_tokens(self._new_tokens)
        self._new_tokens = []
        bits, end = bytearray(self._matcher.compute_bitmask()), self._vocab_size
        self._mask_seconds = time.thread_time() - began
        self._check()
        if bits[end // 8] >> end % 8 & 1:
            bits[end // 8] ^= 1 << end % 8
            for token_id in self._stop_ids:
                bits[token_id // 8] |= 1 << token_id % 8
        return np.frombuffer(bits, np.int32, ceil(end / 32))

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequestError(
                f"{self._param} cannot be followed any further: it is too complex, or other options forbid every "
                "token that it allows.",
                self._param,
            )


def _weakly(constraint: "weakref.ref[GrammarConstraint]") -> NDArray[np.int32]:
    """The masks of an aborted request are not worth making."""
    return alive._mask() if (alive := constraint()) else np.empty(0, np.int32)


class _Vocabulary:
    """The tokenizer as llguidance reads it, with one more id that stands for whichever ids end a request."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens = [*tokenizer.token_bytes, b"<end>"]
        self.eos_token_id = tokenizer.vocab_size
        self.special_token_ids = [*tokenizer.special_ids, self.eos_token_id]
        self._backend = tokenizer.backend

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids
