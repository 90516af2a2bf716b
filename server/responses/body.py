"""A request to /v1/responses, and the chat that it stands for."""

import json
import re
from typing import Any, Literal, Self

import orjson
from pydantic import Field, SkipValidation, model_validator

from logitd.encoding.logprobs import Json
from logitd.errors import InvalidRequestError
from logitd.frontend.fields import Count, Int, RequestModel, Text
from logitd.frontend.frontend import Frontend
from logitd.frontend.generation import Generation
from logitd.frontend.open_params import open_config
from logitd.frontend.params import ChatOptions, GenerationParams
from logitd.server.bodies import OpenAIBody
from logitd.server.responses import chat_form
from logitd.server.responses.chat_form import NO_STATE

_LOGPROBS = "message.output_text.logprobs"
_STATEFUL = ("background", "context_management", "conversation", "previous_response_id", "store")
_CHAT_SPELLINGS = {
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


class TextOptions(RequestModel):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(RequestModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # The whole reasoning is returned anyway.
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class ResponsesBody(OpenAIBody, GenerationParams, ChatOptions):
    model_config = open_config(input="Hi", max_output_tokens=16)

    input: SkipValidation[str | list[Json]] = Field(default_factory=list)
    instructions: Text | None = None
    max_output_tokens: Int | None = Field(None, ge=0)
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: list[Text] = Field(default_factory=list, fail_fast=True, description=f"{_LOGPROBS} turns logprobs on")
    top_logprobs: Count | None = None
    truncation: Literal["auto", "disabled"] = Field("disabled", description="an input that is too long is always 400")
    metadata: dict[Text, Text] = Field(default_factory=dict, max_length=16, description="returned in the reply")
    prompt_cache_options: Json = Field(default_factory=dict)
    store: bool = Field(False, description="true is 400: nothing is stored")
    # What the reply has no place for.
    n: Literal[1] = 1
    prompt_logprobs: None = None
    logprobs_format: Literal["json"] = "json"
    return_hidden_states: Literal[False] = False
    return_routed_experts: Literal[False] = False
    return_sampling_mask: Literal[False] = False

    @model_validator(mode="after")
    def _refuse_unhonoured(self) -> Self:
        if stateful := next((name for name in _STATEFUL if getattr(self, name, None)), None):
            raise InvalidRequestError(f"{stateful} {NO_STATE}", stateful)
        self.refuse_extra({"logprobs": None}, f'is spelt "include": ["{_LOGPROBS}"] on this route')
        if any("logprob" in entry and entry != _LOGPROBS for entry in self.include):
            raise InvalidRequestError(f'in include, logprobs are spelt "{_LOGPROBS}"', "include")
        for name, spelling in _CHAT_SPELLINGS.items():
            if getattr(self, name) is not None:
                raise InvalidRequestError(f"{name} is spelt {spelling} on this route", name)
        if self.prompt_cache_options.get("prewarm"):
            message = "prompt_cache_options.prewarm is not supported; a max_output_tokens of 1 fills the cache"
            raise InvalidRequestError(message, "prompt_cache_options")
        return self

    def token_budget(self) -> int | None:
        return self.max_output_tokens

    def alternatives(self) -> tuple[str, int | None]:
        if self.top_logprobs:
            return "top_logprobs", self.top_logprobs
        return "include", 0 if _LOGPROBS in self.include else None

    def as_chat(self, frontend: Frontend) -> Generation:
        chat_fields = {
            "tools": [*map(chat_form.tool, self.tools or ())],
            "tool_choice": chat_form.tool_choice(self.tool_choice),
            "response_format": chat_form.response_format(self.text.format),
            "reasoning_effort": self.reasoning.effort,
        }
        messages = chat_form.messages(self.instructions, self.input)
        try:
            return frontend.chat(messages, self.model_copy(update=chat_fields))
        except InvalidRequestError as error:
            raise self._respelt(error) from None

    def _respelt(self, error: InvalidRequestError) -> InvalidRequestError:
        """Name the field as it was sent. A message's index is not its item's, so it is left out."""
        if not (name := {"messages": "input", **_CHAT_SPELLINGS}.get(error.param or "")):
            return error
        message = re.sub(rf"\b{error.param}\b(\[\d+\])?", name, str(error), count=1)
        if self.truncation == "auto" and error.code == "context_length_exceeded":
            message += ' truncation "auto" drops no items here; send truncate_prompt_tokens to drop tokens.'
        return InvalidRequestError(message, name, error.code)

    def settings(self) -> dict[str, orjson.Fragment]:
        """The fields that every response repeats, as JSON."""
        unchanged = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice")
        fields = {name: getattr(self, name) for name in unchanged} | {
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": self.text.format},
            "tools": [{"parameters": None, "strict": False, **tool} for tool in self.tools or ()],
            "top_logprobs": self.top_logprobs or 0,
        }
        return {name: _as_json(value, name) for name, value in fields.items()}


def _as_json(value: Any, field: str) -> orjson.Fragment:
    """A caller's schema may hold what orjson refuses: a huge integer, a lone surrogate or deep nesting."""
    try:
        return orjson.Fragment(json.dumps(value, allow_nan=False, separators=(",", ":")))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} is not valid JSON: {error}", field) from None
