"""One chat template, and what it does. A template is a program, so all of that is learnt by rendering samples."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from logitd.errors import InvalidRequestError, StartupError
from logitd.tokenization.chat.markup import PROBE_NAME, THINKING_TAGS, CallFormat, Thinking, find_call_format
from logitd.tokenization.encoder import Span, shared_length

Message = dict[str, Any]
ToolDefinitions = Sequence[Mapping[str, Any]] | None  # As a request has them.

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in which they read.

_MARK = "PROBE WORDS"
_QUESTION: Message = {"role": "user", "content": "PROBE QUESTION"}
_ANSWER: Message = {"role": "assistant", "content": "PROBE ANSWER"}
_NO_ROLE = "proberole"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
_TOOLS = [{"type": "function", "function": {"name": PROBE_NAME, "description": _MARK, "parameters": _PARAMETERS}}]
_RESULT: Message = {"role": "tool", "tool_call_id": "123456789", "content": "PROBE RESULT"}


def _calling(arguments: Any, *names: str) -> Message:
    functions = [{"name": name, "arguments": arguments} for name in (PROBE_NAME, *names)]
    calls = [{"id": _RESULT["tool_call_id"], "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class Template:
    def __init__(self, source: Any, text: str, specials: Collection[str]) -> None:
        """`source` is transformers' tokenizer, which supplies variables such as `bos_token`."""
        self.text = text
        self.has_generation_markers = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", text))
        self._source = source
        self._specials = specials
        self.knows_role = lru_cache(64)(self._knows_role)
        self.drops_role = lru_cache(self._drops_role)

    def render(self, messages: list[Message], tools: ToolDefinitions = None, **options: Any) -> str:
        tools = [dict(tool) for tool in tools] if tools else None
        try:
            return str(
                self._source.apply_chat_template(messages, tools, chat_template=self.text, tokenize=False, **options)
            )
        except Exception as error:  # A program can raise anything.
            raise InvalidRequestError(
                f"The chat template refused these messages: {error!s:.300}", "messages"
            ) from error

    def generation_spans(self, messages: list[Message], tools: ToolDefinitions, **options: Any) -> list[Span]:
        """Where `render` writes the template's `{% generation %}` blocks."""
        render: Any = render_jinja_template  # It is declared to return only the text.
        options = self._source.special_tokens_map | options
        _, [spans] = render(
            [messages], tools or None, chat_template=self.text, return_assistant_tokens_mask=True, **options
        )
        return list(spans)

    def check_syntax(self) -> None:
        try:
            self.render([_QUESTION])
        except InvalidRequestError as refusal:
            if isinstance(error := refusal.__cause__, TemplateSyntaxError):
                raise StartupError(f"Fix line {error.lineno} of the chat template: {error.message}") from None

    @cached_property
    def turn_endings(self) -> tuple[str, ...]:
        """What ends the assistant's last turn, and an earlier one: special tokens, or else one plain text."""
        last, earlier = self._between([_QUESTION, _ANSWER], _ANSWER), self._before_next_question
        tokens = self._specials_in(last)
        # Only the first counts if more follows the last turn than an earlier one, such as an end of text.
        tokens = tokens if earlier.startswith(last) else tokens[:1]
        return tuple(dict.fromkeys(tokens + self._specials_in(earlier)[:1])) or (last[: shared_length(last, earlier)],)

    @cached_property
    def question_opening(self) -> str:
        """What comes between the end of the assistant's turn and the user's words, such as `User:`."""
        between = self._before_next_question
        return min((between.split(end, 1)[-1] if end else between for end in self.turn_endings), key=len).strip()

    def lead(self, **options: Any) -> str:
        """All that comes between a question and the assistant's turn."""
        return (
            self._between([_QUESTION], _QUESTION, **options | {"add_generation_prompt": True}) + self.unprompted_header
        )

    @cached_property
    def header(self) -> str:
        """What names the assistant there, such as `Assistant:`."""
        lead = _before_thinking(self.lead())
        for ending in filter(str.strip, self.turn_endings):
            lead = lead.rpartition(ending)[2]
        return lead.strip().rpartition("\n")[2]

    @cached_property
    def unprompted_header(self) -> str:
        """Where a template has no generation prompt, what it writes before the assistant's words all the same."""
        asked = self._between([_QUESTION], _QUESTION)
        if asked != self._between([_QUESTION], _QUESTION, add_generation_prompt=True):
            return ""
        answered = self._between([_QUESTION, _ANSWER], _QUESTION, _ANSWER)
        return _before_thinking(answered[len(asked) :]) if answered.startswith(asked) else ""

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format in which it writes tool calls; None if it writes none, or one that we cannot read."""
        asked = [_QUESTION, self._calling()]
        form = find_call_format(self._between(asked, _QUESTION, tools=_TOOLS))
        usable = form and (self.shows_tools or form.hides_tools)
        return form if usable and not self._drops([*asked, _RESULT], _RESULT["content"], tools=_TOOLS) else None

    @cached_property
    def shows_tools(self) -> bool:
        return _MARK in self._try([_QUESTION], tools=_TOOLS)

    @cached_property
    def needs_whole_tools(self) -> bool:
        """Whether it refuses a tool that has only a name."""
        return not self._try([_QUESTION], tools=[{"type": "function", "function": {"name": PROBE_NAME}}])

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        return not self._try([_QUESTION, _calling({"x": 1})], tools=_TOOLS)

    @cached_property
    def takes_one_call_per_turn(self) -> bool:
        return "second_probe" not in self._try([_QUESTION, self._calling("second_probe")], tools=_TOOLS)

    @cached_property
    def takes_one_text_per_call(self) -> bool:
        """Whether it refuses a call that comes with both words and reasoning."""
        both = self._calling() | _ANSWER | dict.fromkeys(REASONING_KEYS, _MARK)
        return not self._try([_QUESTION, both], tools=_TOOLS)

    @cached_property
    def writes_words_after_results(self) -> bool:
        """Gemma's put the words that came with a call there, and then end the turn."""
        return _ANSWER["content"] in self._between(
            [_QUESTION, self._calling() | _ANSWER, _RESULT], _RESULT, tools=_TOOLS
        )

    @cached_property
    def has_channels(self) -> bool:
        return "<|channel|>final<|message|>" in self._between([_QUESTION, _ANSWER], _QUESTION)

    @cached_property
    def thinking(self) -> Thinking | None:
        """The tags around reasoning, if the template ever writes them, or cuts reasoning out of earlier turns."""
        written = self._try([_QUESTION, _ANSWER | dict.fromkeys(REASONING_KEYS, _MARK)])
        reasoned = written.partition(_QUESTION["content"])[2]
        for switches in ({}, *(dict.fromkeys(("enable_thinking", "thinking"), on) for on in (True, False))):
            written += self._try([_QUESTION], add_generation_prompt=True, **switches)
        for opener, closer in THINKING_TAGS:
            earlier = _ANSWER | {"content": f"{opener}{_MARK}{closer}{_ANSWER['content']}"}
            history = self._try([_QUESTION, earlier, _QUESTION])
            if opener in written or closer in written or (_ANSWER["content"] in history and _MARK not in history):
                indent = reasoned.removeprefix(self.lead()).partition(opener)[0]
                return Thinking(opener, closer, indent if indent.isspace() else "")
        return None

    @property
    def reasoning_closer(self) -> str:
        """Empty if the model does not reason."""
        return "<|end|>" if self.has_channels else self.thinking.closer if self.thinking else ""

    def _calling(self, *names: str) -> Message:
        return _calling('{"x": 1}' if self.wants_arguments_as_text else {"x": 1}, *names)

    def _drops_role(self, role: str, *, later: bool) -> bool:
        earlier = [_QUESTION, _ANSWER] if later else []
        return self._drops([*earlier, {"role": role, "content": _MARK}, _QUESTION], _MARK)

    def _knows_role(self, role: str) -> bool:
        """Whether it shows such a message, and not merely as it would show one with a made-up role."""
        for before, after in (([], [_QUESTION]), ([_QUESTION], []), ([_QUESTION, _ANSWER], [])):
            real, made_up = (self._try([*before, {"role": r, "content": _MARK}, *after]) for r in (role, _NO_ROLE))
            if _MARK in real and real.lower() != made_up.lower().replace(_NO_ROLE, role.lower()):
                return True
        return False

    def _drops(self, messages: list[Message], words: str, **options: Any) -> bool:
        """A refusal is no silent loss."""
        prompt = self._try(messages, **options)
        return bool(prompt) and words not in prompt

    @cached_property
    def _before_next_question(self) -> str:
        return self._between([_QUESTION, _ANSWER, _QUESTION], _ANSWER, _QUESTION)

    def _specials_in(self, text: str) -> list[str]:
        found = [token for token in self._specials if token in text]
        return sorted(found, key=lambda token: (text.index(token), -len(token)))

    def _between(
        self, messages: list[Message], first: Message, second: Message | None = None, /, **options: Any
    ) -> str:
        """What it writes after the words of one message, up to those of another."""
        after = self._try(messages, **options).partition(first["content"])[2]
        return after.partition(second["content"])[0] if second else after

    def _try(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.render(messages, **options)
        except InvalidRequestError:
            return ""


class Rendering(NamedTuple):
    """A template's text, and all that it was made from."""

    text: str
    template: Template
    messages: list[Message]
    tools: ToolDefinitions
    options: dict[str, Any]


def _before_thinking(text: str) -> str:
    for tags in THINKING_TAGS:
        for tag in tags:
            text = text.partition(tag)[0]
    return text
