"""Finds what the assistant wrote in a rendered conversation.

Rendering ever longer parts of it would not do: many templates write a turn differently once another follows it.
"""

import re
import secrets
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.probing import Message, Rendering
from logitd.tokenization.encoder import Span, shared_length

_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_SPACES = re.compile(r"\s*")


def assistant_spans(rendering: Rendering) -> list[Span]:
    """Each runs from where the model would have begun to generate, through its end of turn."""
    template = rendering.template
    if template.has_generation_markers:
        return template.generation_spans(rendering.messages, rendering.tools, **rendering.options)
    return _TurnFinder(rendering).spans()


class _TurnFinder:
    """Renders again with marks around the messages that border on the assistant's. Its turns lie in the gaps."""

    def __init__(self, rendering: Rendering) -> None:
        self._rendering = rendering
        self._template, self._messages, self._text = rendering.template, rendering.messages, rendering.text
        self._secret = str(secrets.randbits(96))  # Digits survive `tojson`, `upper` and `trim`.
        self._prompt_options = rendering.options | {"add_generation_prompt": True, "continue_final_message": False}
        self._leads: dict[str, str] = {}
        self._ending = re.compile("|".join(map(re.escape, self._template.turn_endings)))

    def spans(self) -> list[Span]:
        roles = [message["role"] for message in self._messages]
        others = [-1, *(index for index, role in enumerate(roles) if role != "assistant"), len(roles)]
        gaps = [(before, after) for before, after in pairwise(others) if after > before + 1]
        edges = self._edges({index for gap in gaps for index in gap} - {-1, len(roles)})
        if edges is None:
            return self._headed_turns(0, len(self._text), roles.count("assistant"))
        edges |= {-1: (0, 0), len(roles): (len(self._text),) * 2}
        return [
            span for before, after in gaps for span in self._in_gap(before, after, edges[before][1], edges[after][0])
        ]

    def _edges(self, indices: set[int]) -> dict[int, Span] | None:
        """Where these messages' words are. None if the template reads them, so that marks change what it writes."""
        marked = [self._marked(index) if index in indices else m for index, m in enumerate(self._messages)]
        rendered = self._template.render(marked, self._rendering.tools, **self._rendering.options)
        text, *rest = re.split(rf"{self._secret}(\d{{6}})", rendered)
        places: dict[int, list[int]] = {}
        length = len(text)
        for index, piece in zip(rest[::2], rest[1::2], strict=True):
            places.setdefault(int(index), []).append(length)
            length += len(piece)
        if text + "".join(rest[1::2]) != self._text or any(len(places.get(index, ())) != 2 for index in indices):
            return None
        return {index: (start, end) for index, (start, end) in places.items()}

    def _in_gap(self, before: int, after: int, start: int, end: int) -> Iterator[Span]:
        """The turns between two other messages, whose words end at `start` and begin at `end`."""
        turns = after - before - 1
        if before < 0:
            start = self._headed_turns(start, end, 1)[0][0] if self._template.header else start
        else:
            start = self._skip(self._lead(before), start)
        # Between two turns in a row, the template has written an ending and a header.
        joint = re.compile(rf"({self._ending.pattern})\s*(?={re.escape(self._template.header)})")
        for _ in range(turns - 1 if self._template.header else 0):
            if found := joint.search(self._text, start, end):
                yield start, found.end(1)
                start = self._skip(self._full_header, found.end())
        if after < len(self._messages):
            if (opening := self._text.rfind(self._template.question_opening, start, end)) >= 0:
                end = opening
        elif self._rendering.options["continue_final_message"]:
            yield start, end
            return
        yield start, max((found.end() for found in self._ending.finditer(self._text, start, end)), default=end)

    def _headed_turns(self, start: int, end: int, count: int) -> list[Span]:
        """The first `count` turns that begin with the assistant's header, each up to its first ending."""
        spans: list[Span] = []
        while len(spans) < count:
            if not self._template.header or (start := self._text.find(self._template.header, start, end)) < 0:
                raise InvalidRequestError(
                    "The assistant's turns cannot be found in what the chat template wrote. "
                    "Give --chat-template one with {% generation %} markers.",
                    "messages",
                )
            first = self._skip(self._full_header, start)
            ending = self._ending.search(self._text, first, end) if self._ending.pattern else None
            start = ending.end() if ending else end
            spans.append((first, start))
        return spans

    @cached_property
    def _full_header(self) -> str:
        """With what this request's prompts have after it, such as an empty pair of thinking tags."""
        header = self._template.header
        return header + self._template.lead(**self._prompt_options).partition(header)[2]

    def _lead(self, index: int) -> str:
        """What a prompt holds after the words of a message with this one's role."""
        if (role := self._messages[index]["role"]) not in self._leads:
            asked = [*self._messages[:index], self._marked(index)]
            prompt = self._template.render(asked, self._rendering.tools, **self._prompt_options)
            self._leads[role] = prompt.rpartition(self._mark(index))[2] + self._template.unprompted_header
        return self._leads[role]

    def _skip(self, lead: str, place: int) -> int:
        """Pass as much of `lead` as the text has here. A finished turn may lack the `<think>` that a prompt ends in."""
        if lead := lead.lstrip():  # A message's own white space comes first.
            place = _SPACES.match(self._text, place).end()  # type: ignore[union-attr]  # It always matches.
        shared = lead[: shared_length(lead, self._text[place : place + len(lead)])]
        return place + len(shared if shared == lead else _UNFINISHED_TAG.sub("", shared))

    def _marked(self, index: int) -> Message:
        """The marks go inside any white space, which templates often trim."""
        content, mark = self._messages[index]["content"], self._mark(index)
        start = len(content) - len(content.lstrip())
        end = start + len(content.strip())
        return self._messages[index] | {"content": mark.join([content[:start], content[start:end], content[end:]])}

    def _mark(self, index: int) -> str:
        return f"{self._secret}{index:06d}"
