"""One chat template, and what it does. A template is a program, so all of that is learnt by rendering samples."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError

from logitd.errors import InvalidRequestError, StartupError
from logitd.tokenization.chat.markup import PROBE_NAME, THINKING_TAGS, CallFormat, find_call_format

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in which they read.

_MARK = "PROBE WORDS"
_QUESTION: Message = {"role": "user", "content": "PROBE QUESTION"}
_ANSWER: Message = {"role": "assistant", "content": "PROBE ANSWER"}
_NO_ROLE = "proberole"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
_TOOLS = [{"type": "function", "function": {"name": PROBE_NAME, "description": _MARK, "parameters": _PARAMETERS}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": PROBE_NAME, "arguments": {"x": 1}}}


class Template:
    def __init__(self, source: Any, text: str) -> None:
        """`source` is transformers' tokenizer, which supplies variables such as `bos_token`."""
        self.text = text
        self._source = source
        self.knows_role = lru_cache(64)(self._knows_role)

    def render(self, messages: list[Message], tools: Sequence[Mapping[str, Any]] | None = None, **options: Any) -> str:
        tools = [dict(tool) for tool in tools] if tools else None
        try:
            return str(
                self._source.apply_chat_template(messages, tools, chat_template=self.text, tokenize=False, **options)
            )
        except Exception as error:  # A program can raise anything.
            raise InvalidRequestError(
                f"The chat template refused these messages: {error!s:.300}", "messages"
            ) from error

    def check_syntax(self) -> None:
        try:
            self.render([_QUESTION])
        except InvalidRequestError as refusal:
            if isinstance(error := refusal.__cause__, TemplateSyntaxError):
                raise StartupError(f"Fix line {error.lineno} of the chat template: {error.message}") from None

    @cached_property
    def closing(self) -> str:
        """What follows the assistant's words."""
        return self._try([_QUESTION, _ANSWER]).partition(_ANSWER["content"])[2]

    @cached_property
    def opening(self) -> str:
        """The last line of what comes between a question and the assistant's turn, such as `Assistant:`."""
        between = self._try([_QUESTION], add_generation_prompt=True).partition(_QUESTION["content"])[2]
        for opener, _ in THINKING_TAGS:
            between = between.partition(opener)[0]
        return between.strip().rpartition("\n")[2]

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format in which it writes tool calls; None if it writes none, or one that we cannot read."""
        asked = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        before, _, after = self._try(asked, tools=_TOOLS).partition(_QUESTION["content"])
        result = {"role": "tool", "tool_call_id": _CALL["id"], "content": "PROBE RESULT"}
        usable = _MARK in before + after and not self._drops([*asked, result], "PROBE RESULT", tools=_TOOLS)
        return find_call_format(after) if usable else None

    @cached_property
    def thinking_tags(self) -> tuple[str, str] | None:
        """The tags around reasoning, if the template ever writes them, or cuts reasoning out of earlier turns."""
        written = self._try([_QUESTION, _ANSWER | dict.fromkeys(REASONING_KEYS, _MARK)])
        for switches in ({}, *(dict.fromkeys(("enable_thinking", "thinking"), on) for on in (True, False))):
            written += self._try([_QUESTION], add_generation_prompt=True, **switches)
        for opener, closer in THINKING_TAGS:
            earlier = _ANSWER | {"content": f"{opener}{_MARK}{closer}{_ANSWER['content']}"}
            history = self._try([_QUESTION, earlier, _QUESTION])
            if opener in written or closer in written or (_ANSWER["content"] in history and _MARK not in history):
                return opener, closer
        return None

    @cached_property
    def drops_first_system_message(self) -> bool:
        return self._drops([{"role": "system", "content": _MARK}, _QUESTION], _MARK)

    @cached_property
    def drops_later_system_messages(self) -> bool:
        return self._drops([_QUESTION, _ANSWER, {"role": "system", "content": _MARK}, _QUESTION], _MARK)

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

    def _try(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.render(messages, **options)
        except InvalidRequestError:
            return ""
