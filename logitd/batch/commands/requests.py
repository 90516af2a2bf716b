"""`logitd score` on a file of /v1/logprobs requests."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from logitd.batch.commands.base import FLAGS, FLOATS, INTS, Command
from logitd.batch.models.base import Json, Model
from logitd.batch.pipeline import Work
from logitd.batch.records import Layout, Row, Types, Values
from logitd.errors import InvalidRequestError, LogitdError


class Requests(Command):
    def __init__(self, defaults: Json, flat: bool) -> None:
        """A `flat` output has a row for each continuation. Otherwise each request has its whole reply."""
        self._defaults, self._flat = defaults, flat
        self.added = {
            "line": pa.int64(),
            **dict.fromkeys(["digest", "system_fingerprint", "id", "error"], pa.string()),
            **dict.fromkeys(["item", "continuation", "context_tokens"], pa.int32()),
            "logprob": pa.float64(),
            "probability": pa.float64(),
            "is_greedy": pa.bool_(),
            "tokens": pa.list_(pa.string()),
            "token_ids": INTS,
            "logprobs": FLOATS,
            "ranks": INTS,
            "entropy": FLOATS,
            "top_token_ids": pa.list_(INTS),
            "top_logprobs": pa.list_(FLOATS),
            "selected_logprobs": pa.list_(FLOATS),
            "loss_mask": FLAGS,
        }

    def begin(self, row: Row, models: Sequence[Model]) -> Work:
        if isinstance(row.values.get("id"), list | dict):
            raise InvalidRequestError("id must be a text or a number", "id")
        own = {name: value for name, value in row.values.items() if name != "id" and value is not None}
        request = self._defaults | self._as_written(own)
        if self._flat and request.get(field := "return_hidden_states"):
            raise InvalidRequestError(f"{field} needs an output in JSON Lines", field)
        return Work([(models[0].score if self._flat else models[0].reply)(request)], next)

    def identity(self, models: Sequence[Model]) -> object:
        return self._defaults

    def layout(self, own: Types) -> Layout:
        return Layout({}, self.added)

    def output(self, row: Row, fingerprint: str, outcome: Any, layout: Layout) -> list[Values]:
        given = None if isinstance(given := row.values.get("id"), list | dict) else given
        head = {"line": row.number, "digest": row.digest, "system_fingerprint": fingerprint, "id": given}
        if isinstance(outcome, LogitdError):
            details = {name: getattr(outcome, name, None) for name in ("param", "code")}
            return [head | {"error": str(outcome) if self._flat else {"message": str(outcome), **details}}]
        if not self._flat:
            del outcome["usage"]["prompt_tokens_details"]  # Cache hits differ after a restart, and an output must not.
            return [head | outcome]
        return [
            head | {"item": item_index, "continuation": index, "context_tokens": item["context_tokens"]} | result
            for item_index, item in enumerate(outcome)
            for index, result in enumerate(item["results"])
        ]
