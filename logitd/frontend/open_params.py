"""Requests that come as JSON, and so may hold fields that logitd does not know."""

import logging
from collections.abc import Iterator
from typing import Any, Self, cast

from pydantic import ConfigDict, Field, model_validator

from logitd.frontend.fields import RequestModel, Text, defaults_of
from logitd.frontend.params import ChatOptions
from logitd.frontend.score_params import ScoreParams
from logitd.frontend.unsupported import UNSUPPORTED

logger = logging.getLogger(__name__)

MOST_FIELDS = 512  # In one body, and among the unknown names that are remembered.
_logged_names: set[str] = set()

# Each is known to some routes, and must not be dropped by the others.
_ROUTE_FIELDS = {
    **dict.fromkeys(["prompt", "prompt_token_ids", "messages", "max_completion_tokens", "top_logprobs"]),
    **dict.fromkeys(["truncate_prompt_tokens", "context", "continuations", "score_end_token"]),
    **dict.fromkeys(["max_output_tokens", "instructions", "lora_name"]),
    **defaults_of(ChatOptions),
}


def open_config(**example: Any) -> ConfigDict:
    """Unknown fields pass, so that they can be logged. The example is for the OpenAPI document."""
    return ConfigDict(extra="allow", json_schema_extra={"examples": [example]})


class OpenModel(RequestModel):
    """Unknown fields pass, unless their sender expects them to change the answer."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _refuse_dropped(self) -> Self:
        self.refuse_extra(UNSUPPORTED, "is not supported")
        self.refuse_extra(_ROUTE_FIELDS, "is not a field of this route")
        return self

    def log_unknown_fields(self) -> None:
        """Each name is logged once in the life of the process."""
        for name in (name[:64] for name in self._unknown_names()):
            if len(_logged_names) >= MOST_FIELDS:
                break
            if name not in _logged_names:
                _logged_names.add(name)
                logger.warning("ignoring the unknown request field %r", name)

    def _unknown_names(self) -> Iterator[str]:
        yield from self.model_extra or ()
        for value in vars(self).values():
            if isinstance(value, OpenModel):
                yield from value._unknown_names()


class Body(OpenModel):
    model: Text | None = Field(None, description="the served name or an adapter's; may be left out")


class ScoreBody(Body, ScoreParams):
    model_config = open_config(context="The sky is", continuations=[" blue", " green"])

    def _unknown_names(self) -> Iterator[str]:
        yield from super()._unknown_names()
        if isinstance(items := cast(object, self.items), list):  # Not yet checked.
            for item in items:
                if isinstance(item, dict):
                    yield from (name for name in item if name not in ScoreParams.model_fields)
