"""How each family of models writes tool calls and reasoning. The parser and the grammar both read these tables."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from logitd.tokenization.chat.tools import NAME_PATTERN

PROBE_NAME = "probe"  # Of the call that is rendered to see which format a template writes.
THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))

_JSON_HEAD = rf'\s*\{{\s*"name"\s*:\s*"({NAME_PATTERN})"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{{'
_JSON_TAIL = r'(?:\s*,\s*"id"\s*:\s*"\w*")?\s*\}'


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A block of calls is `opener lead call (separator call)* closer`, and a call is `head arguments tail`."""

    signature: str  # Found in the rendered probe.
    opener: str  # Empty where a call is bare JSON, which counts only at the start of a reply.

    # Patterns for reading, which forgive spacing. Each ends on a fixed character, so more text cannot change a match.
    lead: str = ""
    head: str = _JSON_HEAD  # Captures the name, and ends with the arguments' opening brace.
    tail: str = _JSON_TAIL
    separator: str = "(?!)"
    closer: str = ""

    # The same parts as a grammar writes them, piece by piece. NAME stands for the function's name.
    written_lead: tuple[str, ...] = ()
    written_head: tuple[str, ...] = ('{"name": "', "NAME", '", "arguments": ')
    written_tail: tuple[str, ...] = ("}",)
    written_separator: tuple[str, ...] | None = None  # None where the template takes one call per turn.
    written_closer: tuple[str, ...] = ()

    markers: tuple[str, ...] = ()  # Must reach the parser, even where they are special tokens.
    short_ids: bool = False  # Mistral's templates insist on call ids of nine letters and digits.


HERMES = CallFormat(
    signature=r"<tool_call>\s*\{",
    opener="<tool_call>",
    closer=r"\s*</tool_call>",
    written_lead=("\n",),
    written_separator=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    written_closer=("\n", "</tool_call>"),
    markers=("<tool_call>", "</tool_call>"),
)
MISTRAL_LIST = CallFormat(
    signature=r"\[TOOL_CALLS\]\s*\[",
    opener="[TOOL_CALLS]",
    lead=r"\s*\[",
    separator=r"\s*,",
    closer=r"\s*\]",
    written_lead=("[",),
    written_separator=(", ",),
    written_closer=("]",),
    markers=("[TOOL_CALLS]",),
    short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    signature=rf"\[TOOL_CALLS\]{PROBE_NAME}",
    opener="[TOOL_CALLS]",
    head=rf"\s*({NAME_PATTERN})(?:\[CALL_ID\]\w*)?\[ARGS\]\s*\{{",
    tail="",
    written_head=("NAME", "[ARGS]"),
    written_tail=(),
    written_separator=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
LLAMA = CallFormat(
    signature=rf'\{{"name": "{PROBE_NAME}", "parameters":',
    opener="",
    lead=r"\s*<\|python_tag\|>",
    separator=r"\s*;",
    written_head=('{"name": "', "NAME", '", "parameters": '),
)


def find_call_format(rendered_probe: str) -> CallFormat | None:
    formats = (HERMES, MISTRAL_LIST, MISTRAL_ARGS, LLAMA)
    return next((known for known in formats if re.search(known.signature, rendered_probe)), None)


class Thinking(NamedTuple):
    opener: str
    closer: str
    begun: bool = False  # The prompt has written the opener already.
    mid_text: bool = False  # It has written some reasoning too, so a space that comes next belongs to the text.


def find_thinking(opener: str, closer: str, turn: str) -> Thinking | None:
    """Say whether a reply may start with reasoning. `turn` is what the prompt holds of the assistant's turn."""
    # Some templates write an empty pair of tags before a prefill, which may then open its own.
    _, closed, rest = turn.rpartition(closer)
    _, opened, reasoning = rest.partition(opener)
    return Thinking(opener, closer, bool(opened), bool(reasoning.strip())) if opened or not closed else None
