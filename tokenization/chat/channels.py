"""gpt-oss's replies: messages whose headers name a channel, and for a call the function that they go to."""

import re

from logitd.tokenization.chat.grammar import GrammarWriter
from logitd.tokenization.chat.lark import ANY_TEXT
from logitd.tokenization.chat.markup import HARMONY
from logitd.tokenization.chat.parsing import ReplyParser
from logitd.tokenization.chat.reading import Reading
from logitd.tokenization.chat.tools import NAME_PATTERN, Tools

_NEXT = "<|end|><|start|>assistant"
_HEADER_PART = r"<\|(?:start|channel|constrain)\|>"
_HEADER = rf"\s*(?=<\||to=)((?:{_HEADER_PART}|[^<\n]){{0,300}}?)<\|message\|>"
_RECIPIENT = re.compile(rf"\bto=(functions\.)?({NAME_PATTERN})")


def open_header(turn: str) -> str | None:
    """The header of the message that a prefill leaves open. `turn` is what the prompt holds of the reply."""
    header, begun, words = turn.rpartition("<|start|>")[2].partition("<|message|>")
    return header if begun and "<|end|>" not in words and "<|return|>" not in words else None


class ChannelParser(ReplyParser):
    """`analysis` is reasoning. The other channels are content, and so is text that has no header."""

    def __init__(self, header: str | None, tools: Tools | None) -> None:
        self._header = header
        self._written: set[bool] = set()  # Whether there has been reasoning (true) and content (false).
        super().__init__(None, HARMONY if tools else None, tools)

    def _read_reply(self) -> Reading[None]:
        reader, header = self._reader, self._header
        while True:
            if header is None:
                header = yield from self._read_header()
            if not (yield from self._read_call_to(header)):
                yield from self._read_words("<|channel|>analysis" in header)
            yield from reader.take(r"\s*<\|end\|>")
            if reader.ended and not reader.text:
                return
            header = None

    def _read_header(self) -> Reading[str]:
        """One that breaks off, or is followed by words without `<|message|>`, is no content either."""
        reader = self._reader
        if whole := (yield from reader.take(_HEADER)):
            return whole[0]
        parts: list[str] = []
        while part := (yield from reader.take(rf"\s*(?:{_HEADER_PART}|to=functions)")):
            parts.append(part[0])
            yield from reader.copy_until([" ", "\n", "<"], parts.append)
        if parts:
            yield from reader.skip_spaces()
        return "".join(parts)

    def _read_words(self, is_reasoning: bool) -> Reading[None]:
        """An empty line parts them from those of an earlier message."""
        pieces = self._reasoning if is_reasoning else self._content
        gap = "\n\n" if is_reasoning in self._written else ""

        def write(text: str) -> None:
            nonlocal gap
            pieces.append(gap + text)
            self._written.add(is_reasoning)
            gap = ""

        yield from self._reader.copy_until(["<|end|>", "<|start|>"], write)

    def _read_call_to(self, header: str) -> Reading[bool]:
        to = _RECIPIENT.search(header)
        if not (
            self._form and to and (to[1] or to[2] in self._schemas) and (yield from self._reader.take(r"\s*(?=\{)"))
        ):
            return False
        yield from self._reader.scan_object(0, self._open_call(self._form, to[2]).append)
        return True


def channel_grammar(writer: GrammarWriter, answer: str | None, *, header: str | None, tools: Tools | None) -> str:
    """Any reasoning, and then a call or the final message. `answer` binds that, and None leaves it free."""
    text = writer.rules.text
    json_note = f'(" "? {text("<|constrain|>")} "json" | " json")?'
    endings = []
    if tools:
        calls = []
        for function in tools.functions:
            to, channel = text(f" to=functions.{function.name}"), text("<|channel|>commentary")
            head = f"({channel} {to} | {to} {channel}) {json_note} {text('<|message|>')}"
            calls.append(f"{head} {writer.arguments(HARMONY, function, tools)}")
        endings.append(writer.rules.rule(" | ".join(calls)))
    answers = not (tools and tools.required)
    if header is not None:  # A prefill has opened the final message.
        return " | ".join([*([answer or ANY_TEXT] if answers else []), *(f"{text(_NEXT)} {call}" for call in endings)])
    if answers:
        endings.append(f"{text('<|channel|>final')} {json_note} {text('<|message|>')} {answer or ANY_TEXT}")
    words = f"{text('<|message|>')} {writer.rules.text_through(_NEXT)}"
    preamble = f"({text('<|channel|>commentary')} {words})?" if answers and not answer else ""
    return f"({text('<|channel|>analysis')} {words})? {preamble} ({' | '.join(endings)})"
