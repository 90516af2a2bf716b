"""Ids to text as they arrive, and stop strings: found on the engine thread, held back and cut on the reader's."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextPiece(NamedTuple):
    """Text that is safe to send, and the offsets of the next tokens, in characters from the start of the whole text.

    A token that starts inside held-back text waits with it, because a stop string would move its offset.
    """

    text: str
    offsets: list[int]


class StopMatcher:
    """One sequence's stop hook in the engine."""

    def __init__(self, table: Sequence[bytes], stop: Sequence[str]) -> None:
        self._table = table
        self._stop = stop
        self._reach = max(map(len, stop))
        self._decode = _Utf8Decoder("replace").decode
        self._tail = ""

    def __call__(self, token_id: int) -> str | None:
        seen = len(self._tail)
        text = self._tail + self._decode(self._table[token_id])
        self._tail = text[-self._reach :]
        # The match that ends first wins, so the result does not depend on how the text falls into tokens.
        found = [
            (start + len(stop), start, stop)
            for stop in self._stop
            if stop in text and (start := _find_new(stop, text, seen)) >= 0
        ]
        return min(found)[2] if found else None


class TextStream:
    """One sequence's text. However the ids are grouped into calls, the joined pieces are the same.

    The text of a `hidden` id counts towards stop strings, but is shown only as part of one that is included.
    """

    def __init__(
        self,
        table: Sequence[bytes],
        stop: Sequence[str] = (),
        *,
        include_stop: bool = False,
        hidden: Collection[int] = (),
    ) -> None:
        self._table = table
        self._include_stop = include_stop
        self._hidden_ids = hidden
        self._hidden: list[int] = []  # Places of characters. Up to `_release`, all places and counts include them.
        self._stop = [] if include_stop and not hidden else sorted(stop)
        self._reach = max(map(len, self._stop), default=0)
        self._decode = _Utf8Decoder("replace").decode
        self._sent = 0  # Characters.
        self._held = ""
        self._offsets: list[int] = []  # Of the tokens that no piece has covered yet.
        self._recent = ""  # The end of the text, sent or not, in which a stop string can have begun.
        self._recent_size = max(map(len, stop), default=0)

    def push(self, ids: Sequence[int]) -> TextPiece:
        """Take tokens after which the sequence goes on."""
        self._take(ids)
        return self._release(self._safe_length())

    def finish(self, ids: Sequence[int] = (), stopped_by: int | str | None = None) -> TextPiece:
        """Take the last tokens. `stopped_by` is the stop string that the last one completed, or its id as a stop id."""
        self._take(ids[:-1])
        before, last_start = self._recent, len(self._held)
        if isinstance(stopped_by, int) and not self._include_stop:
            self._offsets += [self._sent + last_start for _ in ids[-1:]]
        else:
            self._take(ids[-1:])
        if isinstance(stopped_by, str):
            start = last_start - len(before) + _find_new(stopped_by, before + self._held[last_start:], len(before))
            end = start + (len(stopped_by) if self._include_stop else 0)
            del self._hidden[bisect_left(self._hidden, self._sent + start) :]
            self._held = self._held[:end]
            self._offsets = [min(offset, self._sent + end) for offset in self._offsets]
        else:
            self._held += self._decode(b"", True)
        return self._release(len(self._held))

    def _take(self, ids: Sequence[int]) -> None:
        parts = list(map(self._decode, map(self._table.__getitem__, ids)))
        edges = list(accumulate(map(len, parts), initial=self._sent + len(self._held)))
        self._offsets += edges[:-1]
        if self._hidden_ids:
            for token_id, end in zip(ids, edges[1:], strict=True):
                if token_id in self._hidden_ids:
                    self._hidden += range(end - len(self._table[token_id].decode()), end)
        text = "".join(parts)
        self._held += text
        if self._recent_size:
            self._recent = (self._recent + text)[-self._recent_size :]

    def _safe_length(self) -> int:
        """Return how much of the held text no stop string can claim any more."""
        held, stop = self._held, self._stop
        for start in range(max(0, len(held) - self._reach + 1), len(held)):
            tail = held[start:]
            after = bisect_left(stop, tail)
            if after < len(stop) and stop[after].startswith(tail):
                return start
        return len(held)

    def _release(self, length: int) -> TextPiece:
        text, self._held = self._held[:length], self._held[length:]
        first, self._sent = self._sent, self._sent + length
        count = bisect_right(self._offsets, self._sent)
        offsets, self._offsets = self._offsets[:count], self._offsets[count:]
        if hidden := self._hidden:
            gone = set(hidden[bisect_left(hidden, first) :])
            text = "".join(character for place, character in enumerate(text, first) if place not in gone)
            offsets = [offset - bisect_left(hidden, offset) for offset in offsets]
        return TextPiece(text, offsets)


class ReplyText(NamedTuple):
    """How one request's ids become text. A sequence's matcher and its stream have to agree on that."""

    table: Sequence[bytes]
    stop: Sequence[str]
    include_stop: bool
    hidden: Collection[int]

    def new_stop_matcher(self) -> StopMatcher:
        return StopMatcher(self.table, self.stop)

    def new_stream(self) -> TextStream:
        return TextStream(self.table, self.stop, include_stop=self.include_stop, hidden=self.hidden)


def _find_new(stop: str, text: str, seen: int) -> int:
    """Find the first `stop` that ends after `text[:seen]`. Earlier ones came before `min_tokens`, and do not count."""
    return text.find(stop, max(0, seen - len(stop) + 1))
