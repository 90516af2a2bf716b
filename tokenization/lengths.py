"""Keeps the cost of encoding in step with the tokens that are wanted, however much text was sent."""

import re
from collections.abc import Iterator, Sequence

import tokenizers

from logitd.errors import InvalidRequestError

_CHARACTERS_PER_TOKEN = 8  # More than ordinary text has, so a text that fits is nearly always encoded only once.
_MARGIN = 256  # Tokens. A cut changes only the tokens beside it, and never this many.
_BATCH_CHARACTERS = 1 << 19
_LONGEST_TEXT = 1 << 22  # Characters, where no limit on tokens bounds the work.
# Inside a run of digits, spaces or one letter, the tokens depend on where the run began. Here none is running.
_WORD_GAP = re.compile(r"(?<=\S)\s(?=\S)")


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


def needed_part(encoder: tokenizers.Tokenizer, text: str, limit: int | None, keep: int | None, param: str) -> str:
    """Return the text, or an end of it with the same last `keep` tokens. Refuse one that is far over `limit` tokens."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{param} holds a lone surrogate, which is not Unicode text.", param) from None
    if keep is not None:
        return _end(encoder, text, keep, param)
    if limit is not None:
        for length in _doubling(limit, len(text)):
            if _count(encoder, text[:length]) > limit + _MARGIN:
                raise too_long(f"over {limit}", limit, param)
    elif len(text) > _LONGEST_TEXT:
        raise InvalidRequestError(f"{param} has over {_LONGEST_TEXT:,} characters; send it in parts.", param)
    return text


def too_long(count: str, limit: int, param: str) -> InvalidRequestError:
    message = f"{param} has {count} tokens, but the maximum context length is {limit} tokens."
    return InvalidRequestError(message, param, "context_length_exceeded")


def _end(encoder: tokenizers.Tokenizer, text: str, keep: int, param: str) -> str:
    longest, searched = max(_LONGEST_TEXT, 4 * _CHARACTERS_PER_TOKEN * keep), len(text)
    for length in _doubling(keep, min(len(text), longest)):
        gap = _WORD_GAP.search(text, len(text) - length, searched)
        if gap and _count(encoder, end := text[gap.start() :]) > keep + _MARGIN:
            return end
        searched = len(text) - length
    if len(text) > longest:
        message = f"{param} is too long to truncate: it has over {longest:,} characters, and few spaces near its end."
        raise InvalidRequestError(message, param, "context_length_exceeded")
    return text


def _doubling(tokens: int, below: int) -> Iterator[int]:
    """Yield ever greater lengths in characters, from one that usually holds more than `tokens`."""
    length = (tokens + _MARGIN) * _CHARACTERS_PER_TOKEN
    while length < below:
        yield length
        length *= 2


def _count(encoder: tokenizers.Tokenizer, text: str) -> int:
    return len(encoder.encode_batch_fast([text], add_special_tokens=False)[0])
