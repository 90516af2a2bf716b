"""Splits a reply's text into reasoning, content and tool calls, as it arrives."""

import json
import re
import secrets
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import regex

from logitd.tokenization.chat.markup import CallFormat, Thinking

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]  # Yields whenever it needs more text.

_JSON_SIGNS = re.compile(r'[{}"\\]')
_MEMBER_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')


class ToolCallDelta(NamedTuple):
    index: int  # type: ignore[assignment]  # OpenAI's name; it hides the tuple's method.
    id: str | None  # With `name`, only in a call's first delta.
    name: str | None
    arguments: str


class ReplyDelta(NamedTuple):
    content: str
    reasoning: str
    tool_calls: list[ToolCallDelta]


@dataclass(slots=True)
class _Call:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)
    sent: int = 0  # Pieces of `arguments`.


class ReplyParser:
    """One choice's parser. The joined deltas do not depend on how the text is cut, so it serves whole replies too.

    Markup that does not turn out to be a call stays in the content. transformers' response parser is no help here: it
    gives a call only once it is closed, and needs a response template that these models do not ship.
    """

    def __init__(self, thinking: Thinking | None, calls: CallFormat | None, names: Collection[str] = ()) -> None:
        self._names = names
        self._text = ""  # Not yet assigned to any part of the reply.
        self._ended = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_Call] = []
        self._reader = self._read_reply(thinking, calls)

    def feed(self, text: str, final: bool = False) -> ReplyDelta:
        self._text += text
        self._ended = final
        next(self._reader, None)
        deltas = []
        for index, call in enumerate(self._calls):
            if arguments := "".join(call.arguments[call.sent :]):
                call_id, name = (None, None) if call.sent else (call.id, call.name)
                deltas.append(ToolCallDelta(index, call_id, name, arguments))
                call.sent = len(call.arguments)
        delta = ReplyDelta("".join(self._content), "".join(self._reasoning), deltas)
        self._content.clear()
        self._reasoning.clear()
        return delta

    def finish_reason(self, reason: str) -> str:
        """Only a reply that ended by itself, with every call whole, finishes with `tool_calls`."""
        whole = all(_json_object("".join(call.arguments)) is not None for call in self._calls)
        return "tool_calls" if reason == "stop" and self._calls and whole else reason

    def _read_reply(self, thinking: Thinking | None, calls: CallFormat | None) -> _Reading[None]:
        if thinking and (thinking.begun or (yield from self._skip(r"\s*" + re.escape(thinking.opener)))):
            if not thinking.mid_text:
                yield from self._skip_spaces()
            end = yield from self._copy_until(thinking.closer, self._reasoning)
            self._text = self._text[end:] if end else ""
            yield from self._skip_spaces()
        if calls and calls.opener:
            while start := (yield from self._copy_until(calls.opener, self._content)):
                if not (yield from self._read_block(calls, start)):
                    self._move(start, self._content)
        elif calls:
            yield from self._read_block(calls, 0)
        if self._calls:
            yield from self._skip_spaces()
        while True:
            self._move(len(self._text), self._content)
            yield

    def _read_block(self, form: CallFormat, start: int) -> _Reading[bool]:
        """Read the calls whose opener ends at `start`. If there are none, consume nothing."""
        lead = yield from self._match(form.lead, start)
        if not (yield from self._read_call(form, lead.end() if lead else start)):
            return False
        while separator := (yield from self._match(form.separator, 0)):
            if not (yield from self._read_call(form, separator.end())):
                break
        yield from self._skip(form.closer)
        return True

    def _read_call(self, form: CallFormat, start: int) -> _Reading[bool]:
        if head := (yield from self._match(form.head, start)):
            if call := self._open_call(form, head[1]):
                self._text = self._text[head.end() - 1 :]
                yield from self._scan_object(0, call.arguments)
                yield from self._skip(form.tail)
            return call is not None
        # With its keys in another order, or without arguments, a call can only be judged whole.
        if not (brace := (yield from self._match(r"\s*\{", start))):
            return False
        end = yield from self._scan_object(brace.end() - 1, None)
        members = _written_members(self._text[start:end])
        name = json.loads(members.get("name", "null"))
        # Bare JSON with a name and no arguments is more likely an answer than a call.
        arguments = members.get("arguments", members.get("parameters", "{}" if form.opener else ""))
        if arguments.startswith('"'):  # Half a surrogate pair stays an escape, as UTF-8 cannot hold it.
            arguments = json.loads(arguments).strip().encode(errors="backslashreplace").decode()
        if not (isinstance(name, str) and name.isprintable() and _json_object(arguments) is not None):
            return False
        if call := self._open_call(form, name):
            call.arguments.append(arguments)
            self._text = self._text[end:]
        return call is not None

    def _open_call(self, form: CallFormat, name: str) -> _Call | None:
        if not form.opener and name not in self._names:
            return None
        self._calls.append(_Call(secrets.token_hex(5)[:9] if form.short_ids else f"call_{secrets.token_hex(12)}", name))
        return self._calls[-1]

    def _scan_object(self, position: int, sink: list[str] | None) -> _Reading[int]:
        """Find the end of the JSON object at `position`, or of the text. With a sink, also move it there."""
        depth, in_string = 0, False
        while True:
            while sign := _JSON_SIGNS.search(self._text, position):
                position = sign.end()
                if sign[0] == '"':
                    in_string = not in_string
                elif in_string:
                    position += sign[0] == "\\"  # May point past the text, at a character still to come.
                else:
                    depth += (sign[0] == "{") - (sign[0] == "}")
                    if depth == 0:
                        break
            end = position if depth == 0 else len(self._text)
            position = max(position, end)
            if sink is not None:
                self._move(end, sink)
                position -= end
            if depth == 0 or self._ended:
                return end
            yield

    def _copy_until(self, marker: str, sink: list[str]) -> _Reading[int]:
        """Move text up to the spaces before `marker`, and return where the marker ends; 0 if it never comes."""
        while (start := self._text.find(marker)) < 0:
            if self._ended:
                self._move(len(self._text.rstrip()), sink)
                return 0
            begun = next(size for size in reversed(range(len(marker))) if self._text.endswith(marker[:size]))
            self._move(len(self._text[: len(self._text) - begun].rstrip()), sink)
            yield
        moved = len(self._text[:start].rstrip())
        self._move(moved, sink)
        return start - moved + len(marker)

    def _match(self, pattern: str, start: int) -> _Reading["regex.Match[str] | None"]:
        """Wait until it is certain whether `pattern` matches at `start`."""
        while (match := regex.match(pattern, self._text, pos=start, partial=not self._ended)) and match.partial:
            yield
        return match

    def _skip(self, pattern: str) -> _Reading[bool]:
        if match := (yield from self._match(pattern, 0)):
            self._text = self._text[match.end() :]
        return match is not None

    def _skip_spaces(self) -> _Reading[None]:
        while not self._text.strip() and not self._ended:
            yield
        self._text = self._text.lstrip()

    def _move(self, length: int, sink: list[str]) -> None:
        sink.append(self._text[:length])
        self._text = self._text[length:]


def _written_members(text: str) -> dict[str, str]:
    """Return the values of a JSON object, each spelt as in `text`; none if that is not an object."""
    members: dict[str, str] = {}
    if _json_object(text):
        end = 0
        while key := _MEMBER_KEY.match(text, end):
            _, end = json.JSONDecoder().raw_decode(text, key.end())
            members[json.loads(key[1])] = text[key.end() : end]
    return members


def _json_object(text: str) -> dict[str, object] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
