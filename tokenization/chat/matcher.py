"""Builds llguidance matchers, within bounds that keep a grammar from harming the process."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

BYTES = LLTokenizer("byte")  # For questions about a grammar that no model's tokens bear on.

_STACK_BYTES = 1 << 30  # Over twice what the deepest grammars that a request may send need; touched only as it is used.
_STEP_LEXER_FUEL = 2_000_000  # Bounds the time of one mask. Only a grammar that needs more pays for more.
_ITEMS_IN_ROW = 50_000  # Each optional property takes four.
_ITEMS_IN_STEP = 20_000_000  # An ambiguous grammar needs many. Its masks are slow, but hold up no other request.
_ITEMS_IN_WALKED_STEP = 50_000
_stack_size_lock = threading.Lock()

# llguidance's own words for these advise options that a request cannot set, or describe its insides.
_REASONS = {
    "^NoExtension": "no text can satisfy it, or one of its branches",
    "coerce_one_of": "the branches of a oneOf may overlap; use anyOf, or give each a property with its own const",
    "^lexer error: too many": "a pattern is too complex; avoid repeating a part that can match a text in many ways",
    "Too many items|Current row has": "it is too complex; avoid rules that can match a text in many ways",
}


def start_matcher(tokenizer: LLTokenizer, grammar: str, *, for_walk: bool = False) -> LLMatcher:
    """llguidance recurses along chains of rules and `$ref`s, and overflowing a stack there would end the process."""
    limits = LLParserLimits(
        max_items_in_row=_ITEMS_IN_ROW,
        # A trial walk gets less, which leaves room for the reply that takes a harder path or goes on for longer.
        step_max_items=_ITEMS_IN_WALKED_STEP if for_walk else _ITEMS_IN_STEP,
        step_lexer_fuel=_STEP_LEXER_FUEL // (2 if for_walk else 1),
        verbose_errors=False,
    )
    with ThreadPoolExecutor(1, "logitd-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(LLMatcher, tokenizer, grammar, log_level=0, limits=limits)
            finally:
                threading.stack_size(usual)
        return result.result()


def failure(matcher: LLMatcher) -> str:
    """Say why the matcher has failed, for the caller who wrote its grammar."""
    reason = " ".join(re.split("<backtrace>|<non-verbose/>", matcher.get_error())[0].split())
    return next((plain for sign, plain in _REASONS.items() if re.search(sign, reason)), reason)
