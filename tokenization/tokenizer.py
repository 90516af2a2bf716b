"""A model's tokenizer: its encoders, and the tables that turn ids back into text."""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from logitd.errors import InvalidRequestError
from logitd.tokenization.encoder import Encoder
from logitd.tokenization.lengths import Length
from logitd.tokenization.loading import load_tokenizer
from logitd.tokenization.vocabulary import drops_first_space, read_token_bytes, token_string

_LONGEST_BAD_WORD = 256


class Tokenizer:
    """Safe to share between threads.

    With `allow_missing`, a folder that has no tokenizer gets one with an id per byte, which serves random weights.
    """

    def __init__(self, folder: Path, vocab_size: int, *, allow_missing: bool = False) -> None:
        source, self.backend, start_ids, self._end_ids = load_tokenizer(Path(folder), allow_missing=allow_missing)
        self._source = source
        self.vocab_size = vocab_size
        self.bos_token: str | None = source.bos_token
        self.eos_token: str | None = source.eos_token
        self.pad_token: str | None = source.pad_token
        self.eos_token_id: int | None = source.eos_token_id
        added = self.backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: i for i, token in added.items() if i < vocab_size}
        self.special_ids = frozenset(i for i, token in added.items() if token.special and i < vocab_size)
        self.token_bytes = read_token_bytes(self.backend, vocab_size)
        self.token_strings = [token_string(i, data) for i, data in enumerate(self.token_bytes)]
        self._drops_first_space = drops_first_space(self.backend, self.token_bytes)
        self._table_without = lru_cache(16)(self._make_table_without)
        self.raw = Encoder(self.backend, vocab_size, start_ids)  # For a prompt, in which special tokens count.

    @cached_property
    def mid_text(self) -> Encoder:
        """For text that follows other tokens, and so must not gain the space that SentencePiece puts first."""
        return self.raw.variant(prefix_space=False)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that the model's tokenizer gives. Unlike a prompt's, they end with any token that it appends."""
        [(ids, _)] = self.raw.encode([text], start=add_special_tokens)
        return ids + self._end_ids if add_special_tokens else ids

    def decode(self, ids: Sequence[int]) -> str:
        """Undo `encode` for a whole text. Unlike `TextStream`, this drops the space that SentencePiece puts first."""
        text = b"".join(map(self.token_bytes.__getitem__, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._drops_first_space else text

    def text_table(self, skip_special_tokens: bool, keep: Collection[int] = ()) -> list[bytes]:
        """Return the bytes that each id adds to a reply's text. The ids in `keep` are never skipped."""
        return self._table_without(self.special_ids.difference(keep)) if skip_special_tokens else self.token_bytes

    def specials_in(self, texts: Sequence[str]) -> frozenset[int]:
        joined = "\0".join(texts)
        return frozenset(i for i in self.special_ids if self.token_strings[i] in joined) if texts else frozenset()

    def bad_word_ids(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Return the ids of each word as it is and, unless it starts with white space, after a space."""
        if not all(0 < len(word) <= _LONGEST_BAD_WORD for word in words):
            raise InvalidRequestError(f"Each of bad_words must have 1 to {_LONGEST_BAD_WORD} characters.", "bad_words")
        spellings = [*words, *(f" {word}" for word in words if not word[0].isspace())]
        return tuple(dict.fromkeys(tuple(i) for i, _ in self.mid_text.encode(spellings, Length("bad_words")) if i))

    def _make_table_without(self, skipped: frozenset[int]) -> list[bytes]:
        table = self.token_bytes.copy()
        for token_id in skipped:
            table[token_id] = b""
        return table
