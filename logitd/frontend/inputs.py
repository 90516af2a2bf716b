"""Texts, conversations and id lists become token ids that the engine can trust."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from logitd.engine.request import PromptIds
from logitd.errors import InvalidRequestError
from logitd.frontend.job import Prompt
from logitd.frontend.params import ChatOptions, GenerationParams
from logitd.tokenization.chat.template import ChatPrompt
from logitd.tokenization.chat.tokenizer import ChatTokenizer
from logitd.tokenization.chat.tools import Tools
from logitd.tokenization.lengths import Length
from logitd.tokenization.text import TextPiece, TextStream


def as_list(value: Any, field: str, expected: str) -> list[Any]:
    """Python callers may also pass tuples, arrays and tensors."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise InvalidRequestError(f"{field} must be {expected}, got {reprlib.repr(value)}", field)
    return value if isinstance(value, list) else list(value)


def split_prompts(prompt: Any, field: str) -> list[Any]:
    """Return one text or id list per prompt."""
    if isinstance(prompt, str):
        return [prompt]
    values = as_list(prompt, field, "a text, token ids, or a list of either")
    first = values[0] if values else None
    return values if isinstance(first, str | list | tuple) or getattr(first, "ndim", None) else [values]


class Inputs:
    def __init__(self, tokenizer: ChatTokenizer, max_model_len: int) -> None:
        self.tokenizer = tokenizer
        self._max_model_len = max_model_len

    def ids(self, ids: Any, field: str, longest: int | None = None) -> list[int]:
        """Return a checked copy of a list of ids."""
        values = as_list(ids, field, "a list of token ids")
        if longest is not None and len(values) > longest:
            raise InvalidRequestError(f"{field} holds {len(values):,} ids; at most {longest:,} are allowed", field)
        kinds = set(map(type, values))
        if not all(kind is int or issubclass(kind, np.integer) for kind in kinds):
            odd = next(value for value in values if type(value) is not int and not isinstance(value, np.integer))
            raise InvalidRequestError(f"{field} must hold token ids, got {reprlib.repr(odd)}", field)
        size = self.tokenizer.vocab_size
        for extreme in (min(values, default=0), max(values, default=0)):
            if not 0 <= extreme < size:
                raise InvalidRequestError(f"{field} holds {extreme}, but token ids run from 0 to {size - 1}", field)
        return values.copy() if kinds == {int} else list(map(int, values))

    def id_set(self, ids: Any, field: str) -> list[int]:
        """The same, for the fields that name some of the vocabulary."""
        return [] if ids is None else self.ids(ids, field, self.tokenizer.vocab_size)

    def bias(self, given: Any, field: str = "logit_bias") -> dict[int, float]:
        """JSON spells the ids as strings."""
        if not isinstance(given, Mapping) or len(given) > self.tokenizer.vocab_size:
            raise InvalidRequestError(f"{field} must be an object with at most one entry per token id", field)
        try:
            bias = {int(key) if isinstance(key, str) else key: float(value) for key, value in given.items()}
        except (TypeError, ValueError, OverflowError):
            raise InvalidRequestError(f"{field} must map token ids to numbers", field) from None
        for value in bias.values():
            if not -100 <= value <= 100:
                raise InvalidRequestError(f"{field} holds {value}, but a bias runs from -100 to 100", field)
        return dict(zip(self.ids(list(bias), field), bias.values(), strict=True))

    def length(self, field: str, params: GenerationParams | None = None, default_max_tokens: int = 0) -> Length:
        """What a prompt must fit, and how `params` ask to cut it."""
        limit = self._max_model_len
        keep = params.truncate_prompt_tokens if params else None
        if params is None or keep is None:
            return Length(field, limit)
        if keep == -1:
            budget = params.token_budget()
            reply = max(default_max_tokens, params.min_tokens) if budget is None else budget
            keep = limit - reply
        # Keeping more than fits is the same as not truncating. So is leaving room for a reply that could never fit.
        return Length(field, limit, keep if 0 < keep <= limit else None, params.truncation_side)

    def prompts(self, given: list[Any], length: Length, *, start: bool = True, echo: bool = False) -> list[Prompt]:
        """Return prompts that are not empty and fit the context."""
        texts = [prompt for prompt in given if isinstance(prompt, str)]
        if "" in texts:  # Refused even where a start token would fill it, so that all models agree.
            raise length.refusal("cannot be empty")
        encoded = iter(self.tokenizer.raw.encode(texts, length, start=start, offsets=echo))
        prompts = []
        for prompt in given:
            if isinstance(prompt, str):
                ids, offsets = next(encoded)
                prompts.append(self._prompt(ids, length, TextPiece(prompt, offsets) if echo else None))
            else:
                ids = as_list(prompt, length.param, "a text or token ids")
                ids = self.ids(length.cut(ids, self.tokenizer.raw.start_length(ids)), length.param)
                spelt = TextStream(self.tokenizer.token_bytes).finish(ids) if echo else None
                prompts.append(self._prompt(ids, length, spelt))
        return prompts

    def render(self, messages: Any, options: ChatOptions, *, for_reply: bool = True) -> ChatPrompt:
        tools = Tools.from_request(options.tools, options.tool_choice, options.parallel_tool_calls)
        effort: dict[str, object] = {}
        if level := options.reasoning_effort:  # Most templates have only a switch, under one of two names.
            effort = {"reasoning_effort": level, "enable_thinking": level != "none", "thinking": level != "none"}
        if (opens_turn := options.add_generation_prompt) is None:
            opens_turn = for_reply and not options.continue_final_message
        return self.tokenizer.chat.render(
            messages,
            tools=tools.definitions if tools else None,
            add_generation_prompt=opens_turn,
            continue_final_message=options.continue_final_message,
            variables=effort | options.chat_template_kwargs,
        )

    def chat(self, chat: ChatPrompt, length: Length, *, start: bool) -> Prompt:
        return self._prompt(chat.encoder.encode([chat.text], length, start=start)[0].ids, length)

    def _prompt(self, ids: list[int], length: Length, echo: TextPiece | None = None) -> Prompt:
        if not ids:
            raise length.refusal("cannot be empty")
        return Prompt(PromptIds.whole(ids), self.tokenizer.decode, echo)
