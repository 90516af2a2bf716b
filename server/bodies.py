"""Request bodies: the front end's own models, plus the fields that only HTTP has."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Self, TypeVar

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, Json, model_validator

from logitd.engine.sleep import TAGS, Tag
from logitd.errors import InvalidRequestError
from logitd.frontend.fields import Int, Messages, Prompts, RequestModel, Text, TokenIds
from logitd.frontend.open_params import MOST_FIELDS, Body, OpenModel, open_config
from logitd.frontend.params import ChatOptions, ChatParams, Priority, SamplingParams

# The JSON parser holds the GIL, and so stops every stream, except while it calls a Python function.
_LARGE_BODY = 2**20
_YIELDING: dict[str, Any] = {
    "parse_int": lambda digits: int(digits),
    "parse_float": lambda digits: float(digits),
    "object_hook": lambda fields: fields,
}
_MOST_PARTS = 2**19  # Lists, objects and strings. It has no such hook for a list or a string.


class StreamOptions(RequestModel):
    model_config = ConfigDict(extra="allow")

    include_usage: bool = False
    continuous_usage_stats: bool = False


class StreamableBody(Body):
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class OpenAIBody(StreamableBody):
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionBody(OpenAIBody, SamplingParams):
    model_config = open_config(prompt="The sky is", logprobs=3)

    prompt: Prompts = None
    prompt_token_ids: Prompts = Field(None, description="overrides prompt")


class ChatBody(OpenAIBody, ChatParams):
    model_config = open_config(messages=[{"role": "user", "content": "Hello"}], max_tokens=16, logprobs=True)

    messages: Messages | None = None
    prompt_token_ids: TokenIds | None = Field(None, description="overrides messages")


class GenerateParams(OpenModel, SamplingParams):
    model_config = open_config(max_tokens=16, logprobs=0)


class GenerateBody(StreamableBody):
    token_ids: TokenIds
    sampling_params: GenerateParams = Field(default_factory=GenerateParams)
    request_id: Text | None = Field(None, max_length=256, description="returned in the reply")
    cache_salt: Text = Field("", max_length=1024)
    priority: Priority = 0
    return_token_ids: bool = Field(False, description="also return prompt_token_ids")

    @model_validator(mode="after")
    def _refuse_misplaced(self) -> Self:
        self.refuse_extra(dict.fromkeys(SamplingParams.model_fields.keys() - {"user"}), "belongs in sampling_params")
        return self


class TokenizeBody(Body, ChatOptions):
    model_config = open_config(prompt="The sky")

    prompt: Text | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(None, description="by default on for a prompt and off for messages")
    return_token_strs: bool = True


class DetokenizeBody(Body):
    tokens: TokenIds


class PauseBody(Body):
    mode: Literal["abort", "wait", "keep"] = Field(
        "abort", description="for running requests; also read from the query"
    )


class TensorsBody(Body):
    """It may be a safetensors file instead of JSON. Its fields then come from the query."""

    weight_version: Int | None = Field(None, ge=0, lt=2**63, description="by default one more than the last")
    _upload: Path | None = None

    @property
    def upload(self) -> Path | None:
        return self._upload


class UpdateWeightsBody(TensorsBody):
    weight_dir: Text | None = Field(None, description="a safetensors folder under that of --enable-weight-updates")
    subset: bool = Field(False, description="keep the tensors that are not sent")


class UnloadAdapterBody(Body):
    lora_name: Text


class LoadAdapterBody(TensorsBody):
    lora_name: Text = Field(description="an adapter that has this name is replaced")
    lora_path: Text | None = Field(None, description="a PEFT folder under that of --enable-weight-updates")
    adapter_config: Json[dict[str, Any]] | None = Field(None, description="with a file as the body, PEFT's config")
    load_inplace: bool = Field(True, description="false refuses to replace an adapter")


class SleepBody(Body):
    level: Int = Field(1, ge=1, le=2, description="2 discards the weights and the adapters")
    mode: Literal["abort", "wait"] = Field("wait", description="for running requests")


class WakeUpBody(Body):
    tags: Annotated[list[Tag], BeforeValidator(lambda tags: [tags] if isinstance(tags, str) else tags)] = Field(
        default_factory=lambda: list(TAGS), min_length=1
    )


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(data: bytes | Path, model: type[AnyBody], query: Mapping[str, object]) -> AnyBody:
    """Read a body as JSON, whatever its Content-Type. This takes long for a large one, so call it in a thread."""
    if isinstance(data, Path):
        body = parse_body(b"", model, query)
        assert isinstance(body, TensorsBody)
        body._upload = data
        return body
    large = len(data) > _LARGE_BODY
    if large and _count_parts(data) > _MOST_PARTS:
        raise InvalidRequestError(f"the body holds over {_MOST_PARTS:,} lists, objects and strings; send less at once")
    try:
        fields = json.loads(data or b"{}", parse_constant=_refuse_constant, **(_YIELDING if large else {}))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("the body must be a JSON object")
    if len(fields) > MOST_FIELDS:
        raise InvalidRequestError(f"the body has {len(fields):,} fields; at most {MOST_FIELDS} are allowed")
    body = model(**{**query, **fields})
    body.log_unknown_fields()
    return body


def _count_parts(data: bytes) -> int:
    """Count the strings, and the opening brackets outside them."""
    codes = np.frombuffer(data.replace(b"\\\\", b"..").replace(b'\\"', b".."), np.uint8)
    quotes = codes == ord('"')
    opens = ((codes == ord("[")) | (codes == ord("{"))) & ~np.logical_xor.accumulate(quotes)
    return int(np.count_nonzero(quotes) // 2 + np.count_nonzero(opens))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
