"""A tokenizer together with its chat templates."""

from functools import cached_property
from hashlib import blake2b
from pathlib import Path

from logitd.tokenization.chat.literal import LiteralSpecials
from logitd.tokenization.chat.template import ChatTemplates
from logitd.tokenization.tokenizer import Tokenizer


class ChatTokenizer(Tokenizer):
    """`chat_template` is a template's text, in place of the model's."""

    def __init__(
        self,
        folder: Path,
        vocab_size: int,
        *,
        chat_template: str | None = None,
        trust_special_tokens: bool = False,
        allow_missing: bool = False,
    ) -> None:
        super().__init__(folder, vocab_size, allow_missing=allow_missing)
        source = self._source
        literal = None if trust_special_tokens else LiteralSpecials(self.raw)
        self.chat = ChatTemplates(source, chat_template, self.raw, literal)
        self.chat_template = self.chat.plain.text if self.chat.plain else None
        decisive = (self.backend.to_str(), self.raw.start_ids, source.special_tokens_map, source.chat_template)
        self.digest = blake2b(ascii((decisive, trust_special_tokens)).encode(), digest_size=16).hexdigest()

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The token with which the template closes an assistant's turn, or else the end of text."""
        token_id = self.added_ids.get(self.chat.plain.turn_endings[0]) if self.chat.plain else None
        return token_id if token_id in self.special_ids else self.eos_token_id

    @cached_property
    def end_of_call_id(self) -> int | None:
        """The token that hands the turn to the tools, where the template has one for that."""
        form = self.chat.with_tools.call_format if self.chat.with_tools else None
        return self.added_ids.get(form.end_of_turn) if form else None
