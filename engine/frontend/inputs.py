"""Texts, conversations and id lists become token ids that the engine can trust."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from logitd.engine.frontend.params import ChatOptions
from logitd.errors import InvalidRequestError
from logitd.tokenization.lengths import too_long
from logitd.tokenization.tokenizer import Tokenizer
from logitd.tokenization.tools import Tools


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
    def __init__(self, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._tokenizer = tokenizer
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

    def prompts(
        self, prompts: list[Any], field: str, add_special_tokens: bool = True, keep: int | None = None
    ) -> list[list[int]]:
        """Return prompts that are not empty and fit the context. `keep` is `truncate_prompt_tokens`."""
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if "" in texts:  # Refused even where a start token would fill it, so that all models agree.
            raise InvalidRequestError(f"{field} cannot be empty", field)
        limit, keep = self._max_model_len, self._kept(keep)
        encoded = iter(
            self._tokenizer.encode(texts, add_special_tokens=add_special_tokens, limit=limit, keep=keep, param=field)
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
        must_fit: bool = True,
    ) -> list[list[int]]:
        """Encode a conversation jointly with each continuation."""
        tools = Tools.from_request(options.tools, options.tool_choice, options.parallel_tool_calls)
        effort = {"reasoning_effort": options.reasoning_effort} if options.reasoning_effort else {}
        opens_turn = options.add_generation_prompt
        batch = self._tokenizer.encode_chat(
            messages,
            continuations=continuations,
            tools=tools.definitions if tools else None,
            add_generation_prompt=not options.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=options.continue_final_message,
            chat_template_kwargs=effort | options.chat_template_kwargs,
            add_special_tokens=add_special_tokens,
            limit=self._max_model_len if must_fit else None,
            keep=self._kept(keep),
        )
        return [self.fit(ids, "messages") for ids in batch] if must_fit else batch

    def fit(self, ids: list[Any], field: str, keep: int | None = None) -> list[Any]:
        ids = ids[-keep:] if keep else ids
        if not ids:
            raise InvalidRequestError(f"{field} cannot be empty", field)
        if len(ids) > self._max_model_len:
            raise too_long(str(len(ids)), self._max_model_len, field)
        return ids

    def _kept(self, keep: int | None) -> int | None:
        """Keeping more than fits is the same as not truncating."""
        if keep is None or keep > self._max_model_len:
            return None
        return self._max_model_len if keep == -1 else keep
