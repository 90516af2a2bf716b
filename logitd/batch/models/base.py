"""The calls that commands make. They are those of the HTTP API, so that a server can answer them too."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd.errors import LogitdError, StartupError
from logitd.tokenization.lengths import WORD_GAP

Json = dict[str, Any]

ARRAYS_ONLY: Json = {"logprobs_format": "base64", "include_logprobs_decode_token": False}

# The calls that run ahead of the writer are bounded by each of these: several steps' worth for the largest card.
MOST_CALLS, MOST_TOKENS, MOST_BYTES = 1024, 1 << 18, 1 << 28

_PIECE, _OVERLAP = 1 << 17, 256  # Characters. A tokenizer needs hundreds of bytes for each.


class CallError(LogitdError):
    """The model failed on one call, as when its values overflow. Other calls are unharmed."""


class Call(NamedTuple):
    """One that has started."""

    result: Callable[[], Any]  # Blocks. A fault of this call alone raises `InvalidRequestError` or `CallError`.
    share: float  # Of what may run ahead.

    @classmethod
    def sized(cls, result: Callable[[], Any], tokens: int, size: int) -> "Call":
        return cls(result, max(tokens / MOST_TOKENS, size / MOST_BYTES))


class Model(ABC):
    name: str
    fingerprint: str
    max_model_len: int
    bos_token: str | None
    eos_token: str | None

    @abstractmethod
    def reply(self, request: Json) -> Call:
        """Gives the reply of /v1/logprobs from `context_tokens` or `items` on, ready for `Document`."""

    @abstractmethod
    def score(self, request: Json) -> Call:
        """Gives that reply's items, with NumPy arrays in their results."""

    @abstractmethod
    def complete(self, ids: list[int], fields: Json) -> Call:
        """Gives the one choice of /v1/completions: its `text`, and NumPy arrays in its `logprobs`."""

    @abstractmethod
    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]: ...

    @abstractmethod
    def detokenize(self, ids: list[int]) -> str: ...

    @abstractmethod
    def close(self) -> None: ...

    @cached_property
    def prefix_id(self) -> int:
        """What a document's first token follows."""
        if (token := self.bos_token or self.eos_token) is None:
            raise StartupError(f"{self.name} has neither BOS nor an end token to put before a document")
        return self.tokenize(token)[-1]

    def prompt_ids(self, text: str) -> list[int]:
        """With the tokenizer's BOS, once, and without any end token that it appends."""
        ids = self.tokenize(text)
        return ids if ids[: len(self._start_ids)] == self._start_ids else self._start_ids + ids

    def document_ids(self, text: str) -> NDArray[np.int32]:
        """A long text is tokenised in pieces. Each begins with the end of the last, whose tokens are then dropped."""
        pieces, start, known = [], 0, 0
        while start + _PIECE + 2 * _OVERLAP < len(text):
            cut, following = self._seam(text, start + _PIECE)
            pieces.append(np.array(self.tokenize(text[start:cut])[known:], np.int32))
            start, known = cut - _OVERLAP, following
        return np.concatenate([*pieces, np.array(self.tokenize(text[start:])[known:], np.int32)])

    @cached_property
    def _start_ids(self) -> list[int]:
        marked = self.tokenize("a", add_special_tokens=True)
        return marked[: marked.index(self.tokenize("a")[0])]

    def _seam(self, text: str, near: int) -> tuple[int, int]:
        """Return a place across which no token reaches, and the number of tokens in the overlap before it."""
        gaps = (gap.start() for gap in WORD_GAP.finditer(text, near, near + _OVERLAP))
        for cut in chain(gaps, range(near, near + _OVERLAP)):
            before = self.tokenize(text[cut - _OVERLAP : cut])
            if self.tokenize(text[cut - _OVERLAP : cut + _OVERLAP])[: len(before)] == before:
                break
        return cut, len(before)
