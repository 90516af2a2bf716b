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
        self._roles = [message["role"] for message in self._messages]
        self._secret = str(secrets.randbits(96))  # Digits survive `tojson`, `upper` and `trim`.
        self._any_mark = re.compile(rf"{self._secret}(\d{{6}})")
        self._prompt_options = rendering.options | {"add_generation_prompt": True, "continue_final_message": False}
        self._leads: dict[str, str] = {}
        form = self._template.call_format
        endings = self._template.turn_endings + ((form.end_of_turn,) if form and form.end_of_turn else ())
        self._ending = re.compile("|".join(map(re.escape, endings)))

    def spans(self) -> list[Span]:
        roles = self._roles
        others = [-1, *(index for index, role in enumerate(roles) if role != "assistant"), len(roles)]
        gaps = [(before, after) for before, after in pairwise(others) if after > before + 1 or self._late_words(before)]
        edges = self._edges({index for gap in gaps for side in gap for index in self._group(side)} - {-1, len(roles)})
        if edges is None:
            return self._headed_turns(0, len(self._text), roles.count("assistant"))
        edges |= {-1: (0, 0), len(roles): (len(self._text),) * 2}
        spans: list[Span] = []
        for before, after in gaps:
            start, end = max(edges[i][1] for i in self._group(before)), min(edges[i][0] for i in self._group(after))
            spans += self._in_gap(before, after, start, end)
        return spans

    def _group(self, index: int) -> range:
        """A template may put the results of one turn's calls in another order, so they count as one message."""
        first = last = index
        if self._roles[index : index + 1] == ["tool"]:
            while self._roles[first - 1 : first] == ["tool"]:
                first -= 1
            while self._roles[last + 1 : last + 2] == ["tool"]:
                last += 1
        return range(first, last + 1)

    def _late_words(self, index: int) -> bool:
        """Whether this is the last of some results, after which the template writes the words of their calls."""
        if self._roles[index : index + 1] != ["tool"] or self._roles[index + 1 : index + 2] == ["tool"]:
            return False
        return self._template.writes_words_after_results and bool(self._messages[self._group(index)[0] - 1]["content"])

    def _edges(self, indices: set[int]) -> dict[int, Span] | None:
        """Where these messages' words are. None if the template reads them, so that marks change what it writes."""
        marked = [self._marked(index) if index in indices else m for index, m in enumerate(self._messages)]
        rendered = self._template.render(marked, self._rendering.tools, **self._rendering.options)
        text, *rest = self._any_mark.split(rendered)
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
            start = self._skip(lead := self._lead(before), start)
            if self._template.header not in lead and self._text.startswith(self._template.header, start):
                start = self._skip(self._full_header, start)  # Written after results, though not in a prompt.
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
        if (role := self._roles[index]) not in self._leads:
            group = self._group(index)
            # Words that came with a call would pass for a lead, if they are written after its results.
            earlier = [m | {"content": ""} if "tool_calls" in m else m for m in self._messages[: group[0]]]
            asked = [*earlier, *map(self._marked, group)]
            prompt = self._template.render(asked, self._rendering.tools, **self._prompt_options)
            self._leads[role] = self._any_mark.split(prompt)[-1] + self._template.unprompted_header
        return self._leads[role]

    def _skip(self, lead: str, place: int) -> int:
        """Pass as much of `lead` as the text has here. A finished turn may lack the `<think>` that a prompt ends in."""
        if lead := lead.lstrip():  # A message's own white space comes first.
            place = _SPACES.match(self._text, place).end()  # type: ignore[union-attr]  # It always matches.
        shared = lead[: shared_length(lead, self._text[place : place + len(lead)])]
        return place + len(shared if shared == lead else _UNFINISHED_TAG.sub("", shared))

    def _marked(self, index: int) -> Message:
        """The marks go inside any white space, which templates often trim."""
        content, mark = self._messages[index]["content"], f"{self._secret}{index:06d}"
        start = len(content) - len(content.lstrip())
        end = start + len(content.strip())
        return self._messages[index] | {"content": mark.join([content[:start], content[start:end], content[end:]])}
