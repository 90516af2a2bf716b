"""Texts, conversations and id lists become token ids that the engine can trust."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from logitd.engine.frontend.limits import Limits
from logitd.engine.frontend.params import ChatOptions
from logitd.errors import InvalidRequestError
from logitd.tokenization.tokenizer import Tokenizer
from logitd.tokenization.tools import Tools

_LONGEST_TRUNCATED = 1 << 20  # Tokens. A text is encoded whole before it is cut, and that cost needs a bound.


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
    def __init__(self, tokenizer: Tokenizer, max_model_len: int, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._limits = limits

    def ids(self, ids: Any, field: str, longest: int | None = None) -> list[int]:
        """Return a checked copy of a list of ids."""
        values = as_list(ids, field, "a list of token ids")
        if longest is not None and len(values) > longest:
            raise InvalidRequestError(f"{field} holds {len(values):,} ids; at most {longest:,} are allowed", field)
        kinds = set(map(type, values))
        if not all(kind is int or issubclass(kind, np.integer) for kind in kinds):
            odd = next(value for value in values if type(value) is not int and not isinstance(value, np.integer))
            raise InvalidRequestError(f"{field} must hold token ids, got {reprlib.repr(odd)}", field)
        size = self._tokenizer.vocab_size
        for extreme in (min(values, default=0), max(values, default=0)):
            if not 0 <= extreme < size:
                raise InvalidRequestError(f"{field} holds {extreme}, but token ids run from 0 to {size - 1}", field)
        return values.copy() if kinds == {int} else list(map(int, values))

    def id_set(self, ids: Any, field: str) -> list[int]:
        """The same, for the fields that name some of the vocabulary."""
        return [] if ids is None else self.ids(ids, field, self._tokenizer.vocab_size)

    def bias(self, given: Any, field: str = "logit_bias") -> dict[int, float]:
        """JSON spells the ids as strings."""
        if not isinstance(given, Mapping) or len(given) > self._tokenizer.vocab_size:
            raise InvalidRequestError(f"{field} must be an object with at most one entry per token id", field)
        try:
            bias = {int(key) if isinstance(key, str) else key: float(value) for key, value in given.items()}
        except (TypeError, ValueError, OverflowError):
            raise InvalidRequestError(f"{field} must map token ids to numbers", field) from None
        for value in bias.values():
            if not -100 <= value <= 100:
                raise InvalidRequestError(f"{field} holds {value}, but a bias runs from -100 to 100", field)
        return dict(zip(self.ids(list(bias), field), bias.values(), strict=True))

    def text(self, text: str, field: str, add_special_tokens: bool = True) -> list[int]:
        """Encode a text of any length."""
        return self._tokenizer.encode([text], add_special_tokens=add_special_tokens, param=field)[0]

    def prompts(
        self, prompts: list[Any], field: str, add_special_tokens: bool = True, keep: int | None = None
    ) -> list[list[int]]:
        """Return prompts that are not empty and fit the context. `keep` is `truncate_prompt_tokens`."""
        self._limits.check("max_prompts", len(prompts), field, "prompts")
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if "" in texts:  # Refused even where a start token would fill it, so that all models agree.
            raise InvalidRequestError(f"{field} cannot be empty", field)
        encoded = iter(
            self._encode(
                lambda limit: self._tokenizer.encode(
                    texts, add_special_tokens=add_special_tokens, limit=limit, param=field
                ),
                keep,
            )
        )
        batch = [next(encoded) if isinstance(p, str) else as_list(p, field, "a text or token ids") for p in prompts]
        return [self.ids(self.fit(ids, field, keep), field) for ids in batch]

    def chat(
        self,
        messages: Any,
        options: ChatOptions,
        add_special_tokens: bool = False,
        continuations: Sequence[str] = ("",),
        keep: int | None = None,
    ) -> list[list[int]]:
        """Encode a conversation jointly with each continuation."""
        tools = Tools.from_request(options.tools, options.tool_choice, options.parallel_tool_calls)
        effort = {"reasoning_effort": options.reasoning_effort} if options.reasoning_effort else {}
        opens_turn = options.add_generation_prompt
        batch = self._encode(
            lambda limit: self._tokenizer.encode_chat(
                messages,
                continuations=continuations,
                tools=tools.definitions if tools else None,
                add_generation_prompt=not options.continue_final_message if opens_turn is None else opens_turn,
                continue_final_message=options.continue_final_message,
                chat_template_kwargs=effort | options.chat_template_kwargs,
                add_special_tokens=add_special_tokens,
                limit=limit,
            ),
            keep,
        )
        return [self.fit(ids, "messages", keep) for ids in batch]

    def fit(self, ids: list[Any], field: str, keep: int | None = None) -> list[Any]:
        if keep is not None:
            ids = ids[-(self._max_model_len if keep == -1 else keep) :]
        if not ids:
            raise InvalidRequestError(f"{field} cannot be empty", field)
        if len(ids) > self._max_model_len:
            message = f"{field} has {len(ids)} tokens, but the maximum context length is {self._max_model_len} tokens"
            raise InvalidRequestError(message, field, "context_length_exceeded")
        return ids

    def _encode(self, encode: Callable[[int], list[list[int]]], keep: int | None) -> list[list[int]]:
        if keep is None:
            return encode(self._max_model_len)
        try:
            return encode(limit := max(_LONGEST_TRUNCATED, self._max_model_len))
        except InvalidRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            message = f"{error.param} has over {limit:,} tokens, which is too long to truncate"
            raise InvalidRequestError(message, error.param, error.code) from None
