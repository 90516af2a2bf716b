"""Text to ids, and where in the text each id starts."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from logitd.cancellation import stop_if_unwanted
from logitd.tokenization.lengths import Length, batches, needed_part
from logitd.tokenization.prefix_space import set_prefix_space

Span = tuple[int, int]  # Where a part of a text starts and ends, in characters.

_ANY_LENGTH = Length()
_CONTINUATIONS_AT_ONCE = 64  # Each joint text may have to repeat its whole context.
# A context's end stands in for it if both end in this many equal tokens, and a continuation leaves the first few alone.
_SHARED_TOKENS, _UNTOUCHED_TOKENS = 12, 4


class Encoded(NamedTuple):
    ids: list[int]
    offsets: list[int]  # In characters of the text after `rewrite`. Empty unless asked for.


class Branch(NamedTuple):
    """A context and one continuation of it: the first `shared` of the context's ids, and then `ids`."""

    shared: int
    ids: list[int]


@dataclass(frozen=True)
class Encoder:
    """Safe to share between threads. Encoding releases the GIL."""

    backend: tokenizers.Tokenizer
    vocab_size: int
    start_ids: list[int]
    rewrite: Callable[[str], str] = str
    model_ids: Mapping[int, int] = field(default_factory=dict)  # Where the backend numbers a token in its own way.

    def encode(
        self, texts: Sequence[str], length: Length = _ANY_LENGTH, *, start: bool = False, offsets: bool = False
    ) -> list[Encoded]:
        """With `start`, each text begins with `start_ids`, once. They take up no characters unless it spells them."""
        results = [Encoded([], [])] * len(texts)
        encode_batch = self.backend.encode_batch if offsets else self.backend.encode_batch_fast
        for batch in batches(texts):
            stop_if_unwanted()
            whole = [self.rewrite(texts[index]) for index in batch]
            parts = [needed_part(self._count, text, length) for text in whole]
            encodings = encode_batch([text[part] for text, part in zip(whole, parts, strict=True)])
            for index, text, part, encoding in zip(batch, whole, parts, encodings, strict=True):
                ids = self._ids(encoding)
                # Where the text's beginning went unread, the start tokens that it spells still stay.
                wanted = start or (part.start > 0 and self.start_length(self._ids(self.backend.encode(text[:256]))))
                added = self.start_ids if wanted and not self.start_length(ids) else []
                ids = added + ids
                places = [0] * len(added) + [part.start + first for first, _ in encoding.offsets] if offsets else []
                pinned = self.start_length(ids)
                ids, places = length.cut(ids, pinned), length.cut(places, pinned)
                if ids and max(ids) >= self.vocab_size:
                    token = self.backend.id_to_token(max(ids))
                    raise length.refusal(f"holds the token {token!r}, which this model's weights lack.")
                results[index] = Encoded(ids, list(accumulate(places, max)))
        return results

    def branches(
        self, context: str, context_ids: list[int], continuations: Sequence[str], length: Length, *, start: bool
    ) -> Iterator[Branch]:
        """Encode each continuation jointly with the context, of which only the end is read again."""
        end, end_ids, unsettled = self._end(context, context_ids)
        for first in range(0, len(continuations), _CONTINUATIONS_AT_ONCE):
            some = continuations[first : first + _CONTINUATIONS_AT_ONCE]
            joined = self.encode([end + text for text in some], length, start=start and end is context)
            for text, (ids, _) in zip(some, joined, strict=True):
                same = shared_length(end_ids, ids)
                if end is context or same >= unsettled + _UNTOUCHED_TOKENS:
                    yield Branch(len(context_ids) - len(end_ids) + same, ids[same:])
                else:
                    [(ids, _)] = self.encode([context + text], length, start=start)
                    same = shared_length(context_ids, ids)
                    yield Branch(same, ids[same:])

    def tokens_in(self, spans: Sequence[Span], text: str, offsets: list[int]) -> NDArray[np.bool_]:
        """Say which of a text's tokens overlap one of the spans."""
        edges = sorted({0, *(edge for span in spans for edge in span)})
        lengths = (len(self.rewrite(text[start:end])) for start, end in pairwise(edges))
        rewritten = dict(zip(edges, accumulate(lengths, initial=0), strict=True))  # The offsets count in that text.
        mask = np.zeros(len(offsets), np.bool_)
        for start, end in ((rewritten[start], rewritten[end]) for start, end in spans):
            if start < end:
                # The tokens of one character share its offset.
                first = bisect_left(offsets, offsets[max(0, bisect_right(offsets, start) - 1)])
                mask[first : bisect_left(offsets, end)] = True
        return mask

    def start_length(self, ids: list[int]) -> int:
        """How many of the ids are the start tokens."""
        return len(self.start_ids) if ids[: len(self.start_ids)] == self.start_ids else 0

    def variant(
        self, *, names: Mapping[str, str] | None = None, rewrite: Callable[[str], str] = str, prefix_space: bool = True
    ) -> "Encoder":
        """An encoder on the same vocabulary that knows some added tokens by other `names`, or adds no space."""
        backend = tokenizers.Tokenizer(self.backend.model)
        backend.normalizer, backend.pre_tokenizer = self.backend.normalizer, self.backend.pre_tokenizer
        if not prefix_space:
            set_prefix_space(backend, False)
        added = {
            token_id: tokenizers.AddedToken(
                (names or {}).get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self.backend.get_added_tokens_decoder().items()
        }
        backend.add_tokens(list(added.values()))
        model_ids: dict[Any, int] = {backend.token_to_id(token.content): token_id for token_id, token in added.items()}
        return replace(self, backend=backend, rewrite=rewrite, model_ids=model_ids)

    def _end(self, context: str, ids: list[int]) -> tuple[str, list[int], int]:
        """Return an end of the context, its ids, and how many of those at their start are not the context's."""
        size = 96
        while size < len(context):
            end_ids = self._ids(self.backend.encode_batch_fast([self.rewrite(context[-size:])])[0])
            if (same := shared_length(end_ids[::-1], ids[: -len(end_ids) - 1 : -1])) >= _SHARED_TOKENS:
                return context[-size:], end_ids, len(end_ids) - same
            size = 2 * size + 1  # Odd steps, so that a run of one letter is met in every phase.
        return context, ids, 0

    def _ids(self, encoding: tokenizers.Encoding) -> list[int]:
        ids: list[int] = encoding.ids
        return [self.model_ids.get(token_id, token_id) for token_id in ids] if self.model_ids else ids

    def _count(self, text: str) -> int:
        return len(self.backend.encode_batch_fast([text])[0])


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
