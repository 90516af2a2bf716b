"""`logitd score` on rows of texts, prompts with completions, or conversations: a teacher's output for a student."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from logitd.batch.commands.base import FLAGS, FLOATS, INTS, Command, document_in
from logitd.batch.models.base import ARRAYS_ONLY, Json, Model
from logitd.batch.pipeline import Work
from logitd.batch.records import Row, Types, Values, matching
from logitd.batch.settings import ScoreSettings
from logitd.errors import InvalidRequestError
from logitd.tokenization.encoder import shared_length
from logitd.tokenization.lengths import Length

_SHAPES = [("messages",), ("prompt", "completion"), ("text",)]  # A row is read as the first that it fills.
_CHAT_COLUMNS = ("tools", "chat_template_kwargs")
_REQUEST_FLAGS = {"top_logprobs", "temperature", "return_entropy", "score_end_token", "chat_template_kwargs"}


class Sequences(Command):
    def __init__(self, settings: ScoreSettings) -> None:
        self.needs = self._shapes = [settings.columns] if settings.columns else _SHAPES
        self.takes_requests = not settings.columns
        self.defaults = settings.model_dump(include=_REQUEST_FLAGS, exclude_defaults=True)
        self.added = {
            "logprob": pa.float64(),
            "token_count": pa.int64(),
            "token_ids": INTS,
            "loss_mask": FLAGS,
            "logprobs": FLOATS,
        }
        if settings.top_logprobs == -1:  # In id order, so there are no ids, and no rest.
            self.added["top_logprobs"] = pa.list_(FLOATS)
        elif settings.top_logprobs:
            self.added |= {"top_token_ids": pa.list_(INTS), "top_logprobs": pa.list_(FLOATS), "rest_mass": FLOATS}
        if settings.return_entropy:
            self.added["entropy"] = FLOATS

    def begin(self, row: Row, models: Sequence[Model]) -> Work:
        [model], request = models, ARRAYS_ONLY | self.defaults
        shape = next((shape for shape in self._shapes if _fills(row, shape)), None)
        if shape is None:
            raise InvalidRequestError("the row has no " + ", or ".join(map(" and ".join, self._shapes)))
        parts = [_decoded(row, column) if column == "messages" else row.get(column) for column in shape]
        if all(isinstance(part, list) for part in parts):
            chat = {column: value for column in _CHAT_COLUMNS if (value := _decoded(row, column))}
            chat["messages"] = [message for part in parts for message in part]
            call = model.score(request | self._as_written(chat))
            return Work([call], partial(self._finish, 0, sum(map(_is_reply, parts[0])) if len(parts) > 1 else 0))
        texts = [document_in(row, column) for column in shape]
        ids = model.prompt_ids("".join(texts))
        # As in /v1/logprobs, a token that spans the join belongs to the completion.
        start = shared_length(model.prompt_ids(texts[0]), ids) if len(texts) > 1 else 0
        if len(ids) + request.get("score_end_token", 0) < 2:
            raise InvalidRequestError(f"{shape[-1]} has no token that follows another, so there is nothing to score")
        if len(ids) > model.max_model_len:
            raise Length("the row", model.max_model_len).too_long(str(len(ids)))
        return Work([model.score(request | {"context": [], "continuations": [ids]})], partial(self._finish, start, 0))

    def identity(self, models: Sequence[Model]) -> object:
        return self._shapes, self.defaults

    def trial(self, columns: Types) -> Values:
        shape = next(shape for shape in self._shapes if all(matching(column, columns) for column in shape))
        if shape == ("messages",):
            return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
        return dict.fromkeys(shape, "a b")

    def _finish(self, start: int, turns: int, replies: Iterator[list[Json]]) -> Values:
        """The mask leaves out the tokens before `start`, and the assistant's first `turns`."""
        result = next(replies)[0]["results"][0]
        places, logprobs = np.arange(len(result["token_ids"])), result["logprobs"]
        mask = places >= max(start, 1) if result.get("loss_mask") is None else np.array(result["loss_mask"], bool)
        if turns:
            mask &= np.cumsum(np.diff(mask.astype(np.int8), prepend=0) == 1) > turns
        if not mask.any():  # Its sum would be 0, which reads as certain.
            raise InvalidRequestError("the completion has no token, or no assistant turn, so there is nothing to score")
        values = {name: np.ascontiguousarray(result[name]) for name in self.added if result.get(name) is not None}
        if "rest_mass" in self.added:
            rest = 1 - np.exp(result["top_logprobs"], dtype=np.float64).sum(1)
            values["rest_mass"] = np.maximum(rest, 0).astype(np.float32)
        summary = {"logprob": float(logprobs[mask].sum(dtype=np.float64)), "token_count": int(mask.sum())}
        return values | summary | {"loss_mask": mask}


def _fills(row: Row, shape: tuple[str, ...]) -> bool:
    """A prompt may be empty."""
    return None not in map(row.get, shape) and row.get(shape[-1]) not in ("", [])


def _decoded(row: Row, column: str) -> Any:
    """CSV holds a list as JSON text."""
    if not (isinstance(value := row.get(column), str) and value):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"{column} is a text, and not JSON: {error}") from None


def _is_reply(message: Any) -> bool:
    return isinstance(message, dict) and str(message.get("role")).lower() == "assistant"
