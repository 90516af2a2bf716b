"""Tries a grammar out, because llguidance finds some faults only when a reply runs into them."""

import re

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

_STEPS = 12
_LARGE_COUNT = r"\{(?:\d+,)?\d{2,},?\}"
_WIDE_REPEAT = re.compile(rf"[*+]|\{{\d,\}}|{_LARGE_COUNT}")
_MANY_REPEATS = 30


def may_be_costly(pattern: str) -> bool:
    """The lexer tracks every count that a repeat may have reached, and a second repeat leaves that count open."""
    repeats = len(_WIDE_REPEAT.findall(pattern))
    counted = re.search(_LARGE_COUNT, pattern) is not None
    return repeats > _MANY_REPEATS or (counted and (repeats > 1 or "){" in pattern))


def rehearse(start: LLMatcher, token_lengths: NDArray[np.int64]) -> LLMatcher | None:
    """Return a matcher that failed on the way, if any. The walks are seeded, so a grammar always fares the same."""
    rng = np.random.default_rng(0)
    # A long token, repeated, piles up ambiguity in few masks. Short ones pass more branches, and so their dead ends.
    for pick, most_repeats in ((np.argmax, 8), (np.argmin, 1)):
        matcher = start.deep_copy()
        for step in range(_STEPS):
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error():
                return matcher
            allowed = np.flatnonzero(np.unpackbits(mask, count=len(token_lengths), bitorder="little").view(bool))
            if not len(allowed):
                break
            sample = rng.choice(allowed, 32)
            repeats = min(1 + step, most_repeats)  # Few at first, as llguidance bounds only the work of a mask.
            matcher.try_consume_tokens([int(sample[pick(token_lengths[sample])])] * repeats)
    return None
