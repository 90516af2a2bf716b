"""Walks through a grammar at random, because llguidance finds some faults only when a reply runs into them."""

import re

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from logitd.cancellation import stop_if_unwanted

_STEPS = 12
_LONGEST_WALK = 128  # Bytes. An ambiguous grammar costs the cube of this.
_LARGE_COUNT = r"\{(?:\d+,)?\d{2,},?\}"
_WIDE_REPEAT = re.compile(rf"[*+]|\{{\d,\}}|{_LARGE_COUNT}")
_MANY_REPEATS = 30


def may_be_costly(pattern: str) -> bool:
    """The lexer tracks every count that a repeat may have reached, and a second repeat leaves that count open."""
    repeats = len(_WIDE_REPEAT.findall(pattern))
    counted = re.search(_LARGE_COUNT, pattern) is not None
    return repeats > _MANY_REPEATS or (counted and (repeats > 1 or "){" in pattern))


def failed_walk(start: LLMatcher, token_lengths: NDArray[np.int64]) -> LLMatcher | None:
    """Return a matcher that failed on the way, if any. The walks are seeded, so a grammar always fares the same."""
    rng = np.random.default_rng(0)
    # A long token, repeated, piles up ambiguity in few masks. Short ones pass more branches, and so their dead ends.
    for pick, most_repeats in ((np.argmax, 8), (np.argmin, 1)):
        matcher, walked = start.deep_copy(), 0
        for step in range(_STEPS):
            stop_if_unwanted()
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error():
                return matcher
            allowed = np.flatnonzero(np.unpackbits(mask, count=len(token_lengths), bitorder="little").view(bool))
            if not len(allowed) or walked > _LONGEST_WALK:
                break
            sample = rng.choice(allowed, 32)
            repeats = min(1 + step, most_repeats)  # Few at first, as llguidance bounds only the work of a mask.
            token_id = int(sample[pick(token_lengths[sample])])
            walked += matcher.try_consume_tokens([token_id] * repeats) * token_lengths[token_id]
    return None
