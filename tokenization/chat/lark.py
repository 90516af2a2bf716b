"""Collects the rules of a grammar in llguidance's Lark, where a special token is not the same as its text."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

ANY_TEXT = "/(?s:.*)/"
# One spelling of JSON, that of `json.dumps`. Given free white space, a model can write it until the context ends.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def pattern(expression: str, ascii_classes: str = "") -> str:
    """The classes in `ascii_classes`, such as "d", stand for ASCII characters alone."""
    return f"/{regex_to_lark(expression, ascii_classes)}/"


def containing(texts: Iterable[str]) -> str:
    return f"({ANY_TEXT} ({' | '.join(map(literal, texts))}) {ANY_TEXT})"


def either(expressions: Iterable[str | None]) -> str | None:
    """None stands for what nothing matches."""
    possible = dict.fromkeys(expression for expression in expressions if expression is not None)
    return f"({' | '.join(possible)})" if possible else None


class LarkRules:
    """Each method may add rules, and returns the expression that uses them.

    llguidance's lexer is greedy and never goes back. So two literals that can come at one place must not share a start
    that is longer than one of them, and free text has to be one terminal with the marker that ends it.
    """

    def __init__(self, markers: Mapping[str, int | None]) -> None:
        """`markers` has the pieces of markup that may be single tokens, with the ids of those that are special."""
        self.markers = markers
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")

    def text(self, text: str) -> str:
        pieces = filter(None, self._marker.split(text))
        return " ".join(literal(piece) if (i := self.markers.get(piece)) is None else f"<[{i}]>" for piece in pieces)

    def split_at_special(self, text: str) -> tuple[str, str]:
        """Only what comes before the first special token can be part of a terminal."""
        specials = (found.start() for found in self._marker.finditer(text) if self.markers[found[0]] is not None)
        start = next(specials, len(text))
        return text[:start], text[start:]

    def text_through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Free text, up to and with the first `marker`."""
        plain, rest = self.split_at_special(marker)
        if not rest:
            return self.rule(self.terminal(f"{text} {literal(plain)}"), "[lazy]")
        return f"{self.terminal(f'{text} {literal(plain)}') if plain else text} {self.text(rest)}"

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", options, body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", "", body)

    def _define(self, kind: str, options: str, body: str) -> str:
        if (key := (kind + options, body)) not in self._names:
            self._names[key] = f"{kind}_{len(self._names)}"
            self.lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]
