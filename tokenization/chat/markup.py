"""How each family of models writes tool calls and reasoning. The parser and the grammar both read these tables."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from logitd.tokenization.chat.tools import NAME_PATTERN

PROBE_NAME = "probe"  # Of the call that is rendered to see which format a template writes.
THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
GEMMA_QUOTE = '<|"|>'
GEMMA_KEY = r'[^\s<"{}\[\],:][^<"{}\[\],:]{0,127}'
TAGGED_KEY = r'[^<>"\n]{1,128}'

_NAME = f"({NAME_PATTERN})"
_OBJECT_NEXT = r"\s*(?=\{)"


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments that each stand between tags. A string is written as it is, and any other value as JSON."""

    # For reading.
    key: str  # Captures `key`, and `is_string` where the tag says so. Otherwise the tool's schema has to.
    value_ends: tuple[str, ...]  # A value runs to the first of these. Where a model forgets its tag, so to the next.
    end: str

    # As a grammar writes them. KEY stands for the argument's name.
    written_key: str
    written_value_end: str
    written_end: str
    written_json_key: str | None = None  # Before a value that is no string, where that differs.
    written_gap: str = ""  # After each argument.


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A block of calls is `opener lead call (separator call)* closer`, and a call is `head arguments tail`."""

    signature: str  # Found in the rendered probe.
    opener: str  # Empty where a call is bare JSON, which counts only at the start of a reply.
    arguments: Literal["json", "gemma"] | Tags = "json"

    # Patterns for reading, which forgive spacing. Each ends on a fixed character, so more text cannot change a match.
    lead: str = ""
    head: str = rf'\s*\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"(?:arguments|parameters)"\s*:{_OBJECT_NEXT}'
    tail: str = r'(?:\s*,\s*"id"\s*:\s*"\w*")?\s*\}'
    separator: str = "(?!)"
    closer: str = ""
    head_start: str = ""  # Begins a block too, for models that tend to leave the opener out.

    # The same parts as a grammar writes them. NAME stands for the function's name.
    written_lead: str = ""
    written_head: str = '{"name": "NAME", "arguments": '
    written_tail: str = "}"
    written_separator: str | None = None  # None where the template takes one call per turn.
    written_closer: str = ""

    markers: tuple[str, ...] = ()  # Must reach the parser, even where they are special tokens.
    end_of_turn: str = ""  # Where a turn with calls has its own.
    short_ids: bool = False  # Mistral's templates insist on call ids of nine letters and digits.
    hides_tools: bool = False  # DeepSeek V3's templates leave it to the caller to describe the tools.


HERMES = CallFormat(
    signature=r"<tool_call>\s*\{",
    opener="<tool_call>",
    closer=r"\s*</tool_call>",
    written_lead="\n",
    written_separator="\n</tool_call>\n<tool_call>\n",
    written_closer="\n</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
MISTRAL_LIST = CallFormat(
    signature=r"\[TOOL_CALLS\]\s*\[",
    opener="[TOOL_CALLS]",
    lead=r"\s*\[",
    separator=r"\s*,",
    closer=r"\s*\]",
    written_lead="[",
    written_separator=", ",
    written_closer="]",
    markers=("[TOOL_CALLS]",),
    short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    signature=rf"\[TOOL_CALLS\]{PROBE_NAME}",
    opener="[TOOL_CALLS]",
    head=rf"\s*{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]{_OBJECT_NEXT}",
    tail="",
    written_head="NAME[ARGS]",
    written_tail="",
    written_separator="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
LLAMA = CallFormat(
    signature=rf'\{{"name": "{PROBE_NAME}", "parameters":',
    opener="",
    lead=r"\s*<\|python_tag\|>",
    separator=r"\s*;",
    written_head='{"name": "NAME", "parameters": ',
)
QWEN_TAGS = replace(
    HERMES,
    signature=rf"<tool_call>\s*<function={PROBE_NAME}>\s*<parameter=",
    arguments=Tags(
        key=rf"\s*<parameter=(?P<key>{TAGGED_KEY})>(?:\n|(?=[^\n]))",
        value_ends=("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>"),
        end=r"\s*(?:</function>|(?=</tool_call>))",
        written_key="<parameter=KEY>\n",
        written_value_end="\n</parameter>",
        written_gap="\n",
        written_end="</function>",
    ),
    head=rf"\s*<function={_NAME}>",
    tail="",
    head_start="<function=",
    written_head="<function=NAME>\n",
    written_tail="",
)


def _glm(gap: str) -> CallFormat:
    return CallFormat(
        signature=rf"<tool_call>{PROBE_NAME}{gap}<arg_key>",
        opener="<tool_call>",
        arguments=Tags(
            key=rf"\s*<arg_key>(?P<key>{TAGGED_KEY})</arg_key>\s*<arg_value>",
            value_ends=("</arg_value>",),
            end=r"\s*</tool_call>",
            written_key=f"<arg_key>KEY</arg_key>{gap}<arg_value>",
            written_value_end="</arg_value>",
            written_gap=gap,
            written_end="</tool_call>",
        ),
        head=rf"\s*{_NAME}\s*(?=<arg_key>|</tool_call>)",
        tail="",
        written_head=f"NAME{gap}",
        written_tail="",
        written_separator=f"{gap}<tool_call>",
        markers=(*HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        end_of_turn="<|observation|>",
    )


GLM_4_5, GLM_4_7 = _glm("\n"), _glm("")
GEMMA = CallFormat(
    signature=rf"<\|tool_call>call:{PROBE_NAME}\{{",
    opener="<|tool_call>",
    arguments="gemma",
    head=rf"\s*call:{_NAME}{_OBJECT_NEXT}",
    tail="",
    closer=r"\s*<tool_call\|>",
    written_head="call:NAME",
    written_tail="",
    written_separator="<tool_call|><|tool_call>",
    written_closer="<tool_call|>",
    markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    end_of_turn="<|tool_response>",
)

_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = _DEEPSEEK_MARKERS = tuple(
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
DEEPSEEK_V3_1 = CallFormat(
    signature=f"{_CALL_BEGIN}{PROBE_NAME}{_SEP}",
    opener=_CALLS_BEGIN,
    head=rf"\s*{_CALL_BEGIN}\s*{_NAME}\s*{_SEP}{_OBJECT_NEXT}",
    tail=rf"\s*{_CALL_END}",
    separator="",
    closer=rf"\s*{_CALLS_END}",
    written_head=f"{_CALL_BEGIN}NAME{_SEP}",
    written_tail=_CALL_END,
    written_separator="",
    written_closer=_CALLS_END,
    markers=_DEEPSEEK_MARKERS,
    hides_tools=True,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    signature=f"{_CALL_BEGIN}function{_SEP}{PROBE_NAME}",
    head=rf"\s*{_CALL_BEGIN}function{_SEP}{_NAME}\s*(?:```(?:json)?)?{_OBJECT_NEXT}",
    tail=rf"\s*(?:```\s*)?{_CALL_END}",
    written_head=f"{_CALL_BEGIN}function{_SEP}NAME\n```json\n",
    written_tail=f"\n```{_CALL_END}",
    written_separator="\n",
)
DEEPSEEK_V4 = CallFormat(
    signature=f'<｜DSML｜ calls>\n<｜DSML｜ invoke name="{PROBE_NAME}">',
    opener="<｜DSML｜ calls>",
    arguments=Tags(
        key=rf'\s*<｜DSML｜ parameter name="(?P<key>{TAGGED_KEY})" string="(?P<is_string>true|false)">',
        value_ends=("</｜DSML｜ parameter>",),
        end=r"\s*</｜DSML｜ invoke>",
        written_key='<｜DSML｜ parameter name="KEY" string="true">',
        written_json_key='<｜DSML｜ parameter name="KEY" string="false">',
        written_value_end="</｜DSML｜ parameter>",
        written_gap="\n",
        written_end="</｜DSML｜ invoke>",
    ),
    head=rf'\s*<｜DSML｜ invoke name="{_NAME}">',
    tail="",
    separator="",
    closer=r"\s*</｜DSML｜ calls>",
    written_lead="\n",
    written_head='<｜DSML｜ invoke name="NAME">\n',
    written_tail="\n",
    written_separator="",
    written_closer="</｜DSML｜ calls>",
    markers=("｜DSML｜",),
)
# gpt-oss addresses a message to the function. `channels.py` reads and writes those.
HARMONY = CallFormat(
    signature=rf"to=functions\.{PROBE_NAME}\b",
    opener="",
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    end_of_turn="<|call|>",
)
_FORMATS = (
    *(HERMES, MISTRAL_LIST, MISTRAL_ARGS, LLAMA, QWEN_TAGS, GLM_4_5, GLM_4_7, GEMMA),
    *(DEEPSEEK_V3, DEEPSEEK_V3_1, DEEPSEEK_V4, HARMONY),
)


def find_call_format(rendered_probe: str) -> CallFormat | None:
    return next((known for known in _FORMATS if re.search(known.signature, rendered_probe)), None)


class Thinking(NamedTuple):
    opener: str
    closer: str
    indent: str = ""  # What the model writes before the opener.
    begun: bool = False  # The prompt has written the opener already.
    mid_text: bool = False  # It has written some reasoning too, so a space that comes next belongs to the text.
    ended: bool = False  # It ends in the closer, so white space that comes next is no part of the answer.

    @property
    def markers(self) -> tuple[str, str]:
        """Gemma's opener is a token and a word."""
        return self.opener.removesuffix("thought"), self.closer

    def after(self, turn: str) -> "Thinking | None":
        """Say how a reply may start with reasoning. `turn` is what the prompt holds of the assistant's turn."""
        # Some templates write an empty pair of tags before a prefill, which may then open its own.
        _, closed, rest = turn.rpartition(self.closer)
        _, opened, reasoning = rest.partition(self.opener)
        if closed and not opened:
            return None if rest else self._replace(ended=True)
        return self._replace(begun=bool(opened), mid_text=bool(reasoning.strip()))
