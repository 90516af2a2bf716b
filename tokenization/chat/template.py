"""A conversation becomes the text of a prompt."""

import inspect
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd.errors import InvalidRequestError
from logitd.tokenization.chat.history import fit_calls, fit_tools
from logitd.tokenization.chat.literal import LiteralSpecials
from logitd.tokenization.chat.messages import template_messages
from logitd.tokenization.chat.probing import Message, Rendering, Template, ToolDefinitions
from logitd.tokenization.chat.tool_prompt import describe_tools, spell_out_tools
from logitd.tokenization.chat.turns import assistant_spans
from logitd.tokenization.encoder import Encoder
from logitd.tokenization.lengths import Length


class ChatPrompt(NamedTuple):
    rendering: Rendering
    encoder: Encoder  # The one that keeps special tokens typed by the caller as text.

    @property
    def text(self) -> str:
        return self.rendering.text

    @property
    def turn(self) -> str:
        """What the template and any prefill have written of the reply. Empty unless the model reasons."""
        _, template, messages, tools, options = self.rendering
        if not (template.thinking or template.has_channels):
            return ""
        # The end of the last finished message is marked, so that nothing which the caller wrote before it is mistaken.
        last = len(messages) - (2 if options["continue_final_message"] else 1)
        mark = str(secrets.randbits(96))
        marked = [
            message | {"content": message["content"] + mark} if index == last else message
            for index, message in enumerate(messages)
        ]
        _, found, after = template.render(marked, tools, **options).rpartition(mark)
        return after if found or last < 0 else ""

    def with_loss_mask(self, length: Length, *, start: bool) -> tuple[list[int], NDArray[np.bool_]]:
        """Return the ids, and which of them the assistant wrote. The first has no prediction, and never counts."""
        [(ids, offsets)] = self.encoder.encode([self.text], length, start=start, offsets=True)
        mask = self.encoder.tokens_in(assistant_spans(self.rendering), self.text, offsets)
        mask[: max(1, self.encoder.start_length(ids))] = False
        return ids, mask


class ChatTemplates:
    """A model's templates: a few keep a second one for requests with tools. `override` takes the place of both."""

    def __init__(self, source: Any, override: str | None, raw: Encoder, literal: LiteralSpecials | None) -> None:
        if override is not None:
            source.chat_template = override
        texts = source.chat_template if isinstance(source.chat_template, dict) else {"default": source.chat_template}
        specials = [token.content for token in raw.backend.get_added_tokens_decoder().values() if token.special]
        self.plain = None if texts.get("default") is None else Template(source, texts["default"], specials)
        self.with_tools = Template(source, texts["tool_use"], specials) if texts.get("tool_use") else self.plain
        if self.plain and override is not None:
            self.plain.check_syntax()
        self._raw, self._literal = raw, literal
        self._reserved = {
            *inspect.signature(source.apply_chat_template).parameters,
            "self",
            "conversations",
            "messages",
        }

    def choose(self, tools: ToolDefinitions) -> Template | None:
        return self.with_tools if tools else self.plain

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: ToolDefinitions = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        if reserved := sorted(self._reserved.intersection(variables or ()) - {"documents"}):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        if (template := self.choose(tools)) is None:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or start with --chat-template.", "messages"
            )
        try:
            fitted = self._with_tools(template_messages(messages, template), tools, add_generation_prompt)
            typed: list[Any] = [*fitted, dict(variables or {})]
            hidden = self._literal.hide(typed) if self._literal else typed
        except RecursionError:
            raise InvalidRequestError("messages or tools are nested too deeply.", "messages") from None
        encoder = self._literal.encoder if self._literal and hidden != typed else self._raw
        conversation, tools, options = hidden
        if tools and template.call_format and not template.shows_tools:  # Only now, as its markup is no typed text.
            conversation = describe_tools(conversation, tools, template.call_format)
        options |= {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        text = template.render(conversation, tools, **options)
        return ChatPrompt(Rendering(text, template, conversation, tools, options), encoder)

    def turn_in(self, prompt: str, without_header: str = "") -> str:
        """`ChatPrompt.turn`, for a prompt that the caller has rendered."""
        header = self.plain.header if self.plain else ""
        return prompt.rpartition(header)[2] if header and header in prompt else without_header

    def _with_tools(
        self, messages: list[Message], tools: ToolDefinitions, for_reply: bool
    ) -> tuple[list[Message], ToolDefinitions]:
        if tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
            if self.with_tools is None or (form := self.with_tools.call_format) is None:
                return spell_out_tools(messages, tools), None
            messages = fit_calls(messages, self.with_tools, form, for_reply=for_reply)
            tools = fit_tools(tools, self.with_tools)
        return messages, [dict(tool) for tool in tools or ()]
