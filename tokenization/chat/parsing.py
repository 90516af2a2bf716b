"""Splits a reply's text into reasoning, content and tool calls, as it arrives."""

import json
import re
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from logitd.tokenization.chat.arguments import read_gemma, read_tagged
from logitd.tokenization.chat.markup import CallFormat, Tags, Thinking
from logitd.tokenization.chat.reading import Reader, Reading, json_object
from logitd.tokenization.chat.schema_options import ArgumentTypes
from logitd.tokenization.chat.tools import Tools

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

    def __init__(self, thinking: Thinking | None, form: CallFormat | None, tools: Tools | None = None) -> None:
        self._thinking, self._form = thinking, form
        self._schemas = {function.name: function.schema for function in tools.functions} if tools else {}
        self._reader = Reader()
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_Call] = []
        self._steps = self._read_reply()

    def feed(self, text: str, final: bool = False) -> ReplyDelta:
        self._reader.text += text
        self._reader.ended = final
        next(self._steps, None)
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
        whole = all(json_object("".join(call.arguments)) is not None for call in self._calls)
        return "tool_calls" if reason == "stop" and self._calls and whole else reason

    def _read_reply(self) -> Reading[None]:
        reader, form = self._reader, self._form
        if self._thinking:
            yield from self._read_reasoning(self._thinking)
        if form and form.opener:
            openers = [*filter(None, (form.opener, form.head_start))]
            while opener := (yield from reader.copy_until(openers, self._content.append, spaces=False)):
                start = reader.text.index(opener)
                if not (yield from self._read_block(form, start + (len(opener) if opener == form.opener else 0))):
                    reader.move(start + len(opener), self._content.append)
        elif form:
            yield from self._read_block(form, 0)
        if self._calls:
            yield from reader.skip_spaces()
        while True:
            reader.move(len(reader.text), self._content.append)
            yield

    def _read_reasoning(self, thinking: Thinking) -> Reading[None]:
        reader = self._reader
        if thinking.begun or (yield from reader.take(r"\s*" + re.escape(thinking.opener))):
            if not thinking.mid_text:
                yield from reader.skip_spaces()
            yield from reader.copy_until([thinking.closer], self._reasoning.append, spaces=False)
            reader.text = reader.text.partition(thinking.closer)[2]
        elif not thinking.ended:
            return
        yield from reader.skip_spaces()

    def _read_block(self, form: CallFormat, start: int) -> Reading[bool]:
        """Read the calls whose opener ends at `start`. If there are none, consume nothing."""
        lead = yield from self._reader.match(form.lead, start)
        if not (yield from self._read_call(form, lead.end() if lead else start)):
            return False
        while separator := (yield from self._reader.match(form.separator)):
            if not (yield from self._read_call(form, separator.end())):
                break
        yield from self._reader.take(form.closer)
        return True

    def _read_call(self, form: CallFormat, start: int) -> Reading[bool]:
        reader = self._reader
        if not (head := (yield from reader.match(form.head, start))):
            return (yield from self._read_whole_call(form, start))
        # Without an opener, only the name tells a call from text.
        bare = not form.opener or (form.head_start and not reader.text[:start].strip())
        if bare and head[1] not in self._schemas:
            return False
        reader.drop(head.end())
        write = self._open_call(form, head[1]).append
        if isinstance(form.arguments, Tags):
            yield from read_tagged(reader, form.arguments, ArgumentTypes(self._schemas.get(head[1], {})), write)
        elif form.arguments == "gemma":
            yield from read_gemma(reader, write)
        else:
            yield from reader.scan_object(0, write)
        yield from reader.take(form.tail)
        return True

    def _read_whole_call(self, form: CallFormat, start: int) -> Reading[bool]:
        """With its keys in another order, or without arguments, a call in JSON can only be judged whole."""
        reader = self._reader
        if not (brace := (yield from reader.match(r"\s*\{", start))):
            return False
        end = yield from reader.scan_object(brace.end() - 1, None)
        members = _written_members(reader.text[start:end])
        name = json.loads(members.get("name", "null"))
        # Bare JSON with a name and no arguments is more likely an answer than a call.
        arguments = members.get("arguments", members.get("parameters", "{}" if form.opener else ""))
        if arguments.startswith('"'):  # Half a surrogate pair stays an escape, as UTF-8 cannot hold it.
            arguments = json.loads(arguments).strip().encode(errors="backslashreplace").decode()
        if not (isinstance(name, str) and name.isprintable() and json_object(arguments) is not None):
            return False
        if not (form.opener or name in self._schemas):
            return False
        self._open_call(form, name).append(arguments)
        reader.drop(end)
        return True

    def _open_call(self, form: CallFormat, name: str) -> list[str]:
        """Return the list that takes its arguments."""
        self._calls.append(_Call(secrets.token_hex(5)[:9] if form.short_ids else f"call_{secrets.token_hex(12)}", name))
        return self._calls[-1].arguments


def _written_members(text: str) -> dict[str, str]:
    """Return the values of a JSON object, each spelt as in `text`; none if that is not an object."""
    members: dict[str, str] = {}
    if json_object(text):
        end = 0
        while key := _MEMBER_KEY.match(text, end):
            _, end = json.JSONDecoder().raw_decode(text, key.end())
            members[json.loads(key[1])] = text[key.end() : end]
    return members
