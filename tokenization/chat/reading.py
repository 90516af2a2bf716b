"""Reading a text that arrives in pieces. Each step is a generator, which yields whenever it needs more."""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

_JSON_SIGNS = re.compile(r'[{}"\\]')


class Reader:
    """No step's result depends on how the text is cut."""

    def __init__(self) -> None:
        self.text = ""  # Not yet assigned to any part of the reply.
        self.ended = False

    def match(self, pattern: str, start: int = 0) -> Reading["regex.Match[str] | None"]:
        """Wait until it is certain whether `pattern` matches at `start`."""
        while (match := regex.match(pattern, self.text, pos=start, partial=not self.ended)) and match.partial:
            yield
        return match

    def take(self, pattern: str) -> Reading["regex.Match[str] | None"]:
        if match := (yield from self.match(pattern)):
            self.drop(match.end())
        return match

    def skip_spaces(self) -> Reading[None]:
        while not self.text.strip() and not self.ended:
            yield
        self.text = self.text.lstrip()

    def copy_until(self, markers: Sequence[str], sink: Sink, *, spaces: bool = True) -> Reading[str | None]:
        """Move text up to the first marker, and return which that is. Without `spaces`, those before it stay too."""
        pattern = "|".join(map(re.escape, markers))
        while True:
            found = regex.search(pattern, self.text, partial=not self.ended)
            before = self.text[: found.start()] if found else self.text
            self.move(len(before if spaces else before.rstrip()), sink)
            if self.ended or (found and not found.partial):
                return found[0] if found else None
            yield

    def scan_object(self, position: int, sink: Sink | None) -> Reading[int]:
        """Find the end of the JSON object at `position`, or of the text. With a sink, also move it there."""
        depth, in_string = 0, False
        while True:
            while sign := _JSON_SIGNS.search(self.text, position):
                position = sign.end()
                if sign[0] == '"':
                    in_string = not in_string
                elif in_string:
                    position += sign[0] == "\\"  # May point past the text, at a character still to come.
                else:
                    depth += (sign[0] == "{") - (sign[0] == "}")
                    if depth == 0:
                        break
            end = position if depth == 0 else len(self.text)
            position = max(position, end)
            if sink is not None:
                self.move(end, sink)
                position -= end
            if depth == 0 or self.ended:
                return end
            yield

    def move(self, length: int, sink: Sink) -> None:
        if length:
            sink(self.text[:length])
            self.drop(length)

    def drop(self, length: int) -> None:
        self.text = self.text[length:]


def json_object(text: str) -> dict[str, object] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
