"""Keeps the cost of encoding in step with the tokens that are wanted, however much text was sent."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from logitd.errors import InvalidRequestError

_CHARACTERS_PER_TOKEN = 8  # More than ordinary text has, so a text that fits is nearly always encoded only once.
_MARGIN = 256  # Tokens. A cut changes only the tokens beside it, and never this many.
_BATCH_CHARACTERS = 1 << 19
_LONGEST_TEXT = 1 << 22  # Characters, where no limit on tokens bounds the work.
# Inside a run of digits, spaces or one letter, the tokens depend on where the run began. Here none is running.
WORD_GAP = re.compile(r"(?<=\S)\s(?=\S)")
_TOO_LONG = "context_length_exceeded"

T = TypeVar("T")
CountTokens = Callable[[str], int]  # Counts a text's tokens.


@dataclass(frozen=True, slots=True)
class Length:
    """How many tokens a request's field may have."""

    param: str = "prompt"
    limit: int | None = None  # More are refused,
    keep: int | None = None  # unless they are cut down to this many,
    side: Literal["left", "right"] = "left"  # by dropping them on this side.

    def cut(self, tokens: list[T], pinned: int = 0) -> list[T]:
        """The first `pinned` tokens stay, unless nothing else would."""
        if self.keep is None or len(tokens) <= self.keep:
            self.check(len(tokens))
            return tokens
        first = self.keep if self.side == "right" else pinned if pinned < self.keep else 0
        return tokens[:first] + tokens[len(tokens) - self.keep + first :]

    def check(self, count: int) -> None:
        if self.limit is not None and count > self.limit:
            raise self.too_long(str(count))

    def too_long(self, count: str) -> InvalidRequestError:
        # Clients such as LiteLLM know this error by OpenAI's first words.
        message = f"This model's maximum context length is {self.limit} tokens, but {self.param} has {count} tokens."
        return InvalidRequestError(message, self.param, _TOO_LONG)

    def refusal(self, reason: str, code: str | None = None) -> InvalidRequestError:
        return InvalidRequestError(f"{self.param} {reason}", self.param, code)


def batches(texts: Sequence[str]) -> Iterator[list[int]]:
    """Group the texts' indices, longest first, so that a text that is too long is met before most of the work."""
    batch, size = [], 0
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index])):
        batch.append(index)
        size += len(texts[index])
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def needed_part(count: CountTokens, text: str, length: Length) -> slice:
    """Return a part of the text that has all the tokens to keep. Refuse a text that is far over the limit."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise length.refusal("holds a lone surrogate, which is not Unicode text.") from None
    if length.keep is not None and length.side == "left":
        return slice(_start_of_end(count, text, length.keep, length), None)
    if (tokens := length.keep or length.limit) is None:
        if len(text) > _LONGEST_TEXT:
            raise length.refusal(f"has over {_LONGEST_TEXT:,} characters; send it in parts.")
        return slice(0, None)
    for size in _doubling(tokens, len(text)):
        if count(text[:size]) > tokens + _MARGIN:
            if length.keep is None:
                raise length.too_long(f"over {tokens}")
            return slice(0, size)
    return slice(0, None)


def _start_of_end(count: CountTokens, text: str, keep: int, length: Length) -> int:
    longest, searched = max(_LONGEST_TEXT, 4 * _CHARACTERS_PER_TOKEN * keep), len(text)
    for size in _doubling(keep, min(len(text), longest)):
        gap = WORD_GAP.search(text, len(text) - size, searched)
        if gap and count(text[gap.start() :]) > keep + _MARGIN:
            return gap.start()
        searched = len(text) - size
    if len(text) > longest:
        reason = f"is too long to truncate: it has over {longest:,} characters, and few spaces near its end."
        raise length.refusal(reason, _TOO_LONG)
    return 0


def _doubling(tokens: int, below: int) -> Iterator[int]:
    """Yield ever greater lengths in characters, from one that usually holds more than `tokens`."""
    length = (tokens + _MARGIN) * _CHARACTERS_PER_TOKEN
    while length < below:
        yield length
        length *= 2
