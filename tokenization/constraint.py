"""Compiles grammars with llguidance, and gives the engine a token mask for each step."""

import functools
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from logitd.errors import InvalidRequestError
from logitd.tokenization.tokenizer import Tokenizer

_MAX_GRAMMAR_CHARACTERS = 400_000
_STACK_BYTES = 1 << 30  # Over twice what the deepest grammars of that length need; touched only as it is used.
_CACHED_GRAMMARS = 32
_stack_size_lock = threading.Lock()


class GrammarCompiler:
    """Safe to share between threads. Compiling releases the GIL, and recent grammars are kept."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Built at start-up, because this part holds the GIL.
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def _compile(self, grammar: str, param: str) -> LLMatcher:
        """Return a matcher at its start, to be copied and never advanced."""
        if len(grammar) > _MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(f"{param} makes a grammar of over {_MAX_GRAMMAR_CHARACTERS} characters.", param)
        limits = LLParserLimits(verbose_errors=False)
        matcher = _on_deep_stack(lambda: LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits))
        matcher.compute_bitmask()  # Finds a grammar that nothing can satisfy.
        if matcher.is_error():
            reason = " ".join(re.split("<backtrace>|<non-verbose/>", matcher.get_error())[0].split())
            reason = "no text can satisfy it" if reason.startswith("NoExtension") else reason
            raise InvalidRequestError(f"{param} cannot be enforced: {reason:.500}", param)
        return matcher


class GrammarConstraint:
    """One sequence's `Task.constraint`. Once the grammar is complete it allows `stop_ids`."""

    def __init__(self, start: LLMatcher, vocab_size: int, stop_ids: Collection[int], param: str) -> None:
        self._matcher = start.deep_copy()
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self._param = param

    def allowed(self) -> NDArray[np.int32]:
        bits, end = bytearray(self._matcher.compute_bitmask()), self._vocab_size
        self._check()
        if bits[end // 8] >> end % 8 & 1:
            bits[end // 8] ^= 1 << end % 8
            for token_id in self._stop_ids:
                bits[token_id // 8] |= 1 << token_id % 8
        return np.frombuffer(bits, np.int32, -(-end // 32))

    def advance(self, token_id: int) -> None:
        if token_id not in self._stop_ids:
            self._matcher.consume_token(token_id)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequestError(
                f"{self._param} cannot be followed any further: it is too complex, or other options forbid every "
                "token that it allows.",
                self._param,
            )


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


def _on_deep_stack(work: Callable[[], LLMatcher]) -> LLMatcher:
    """llguidance recurses along chains of rules and `$ref`s, and overflowing a stack there would end the process."""
    with ThreadPoolExecutor(1, "logitd-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
