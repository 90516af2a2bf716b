"""Keeps special tokens that are typed inside messages, tools or template variables as plain text."""

import re
import secrets
from functools import cached_property
from typing import Any

from logitd.tokenization.encoder import Encoder


class LiteralSpecials:
    """Tells the special tokens that a template wrote from those that a user typed.

    `hide` swaps the typed ones for aliases before rendering. `encoder` then gives the aliases to the template's tokens
    and the typed ones their text back, and knows special tokens only by alias. The prompt is encoded whole, so
    spaces around special tokens come out as the model's own tokenizer has them.
    """

    def __init__(self, raw: Encoder) -> None:
        self._raw = raw
        added = raw.backend.get_added_tokens_decoder()
        # Digits survive a template's `tojson`, `upper` and `trim`, and callers cannot guess these.
        secret = str(secrets.randbits(96))
        self._alias = {token.content: f"{secret}{i:07d}" for i, token in added.items() if token.special}
        self._opposite = self._alias | {alias: content for content, alias in self._alias.items()}
        specials = "|".join(map(re.escape, sorted(self._alias, key=len, reverse=True))) or "(?!)"
        self._special = re.compile(specials)
        self._special_or_alias = re.compile(rf"{specials}|{secret}\d{{7}}")

    def hide(self, value: Any, levels: int = 100) -> Any:
        """Return a copy of JSON-like data with aliases in place of special tokens."""
        if not levels:  # Python's own limit differs between its versions.
            raise RecursionError
        if isinstance(value, str):
            return self._special.sub(lambda match: self._alias[match[0]], value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item, levels - 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item, levels - 1) for item in value]
        return value

    @cached_property
    def encoder(self) -> Encoder:
        """For a prompt that was rendered from what `hide` returned."""
        return self._raw.variant(names=self._alias, rewrite=self._swap)

    def _swap(self, rendered: str) -> str:
        return self._special_or_alias.sub(lambda match: self._opposite.get(match[0], match[0]), rendered)
