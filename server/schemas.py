"""The replies, as the OpenAPI document describes them. Large ones are written from arrays, never through these."""

from typing import Any, Literal

from pydantic import BaseModel, Field

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


class Array(BaseModel):
    dtype: Literal["float32", "int32", "bool"]
    shape: list[int]
    data: str = Field(description="base64; little-endian and row-major")


class Columns(BaseModel):
    """One row per token in each array."""

    token_ids: Array | list[int]
    logprobs: Array | list[float | None]
    ranks: Array | list[int | None]
    top_token_ids: Array | list[list[int] | None] | None = Field(description="null when top_logprobs is in id order")
    top_logprobs: Array | list[list[float] | None]
    selected_logprobs: Array | list[list[float] | None] | None = None
    entropy: Array | list[float | None] | None = None


class PromptEntry(BaseModel):
    logprob: float
    rank: int
    decoded_token: str | None


PromptLogprobs = list[dict[str, PromptEntry] | None] | Columns | None


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]
    entropy: list[float | None] | None = None


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int] | None = None
    token_id: int | None = None
    rank: int | None = None


class Entry(Alternative):
    top_logprobs: list[Alternative]
    entropy: float | None = None


class Entries(BaseModel):
    content: list[Entry]
    refusal: None = None


class WeightVersion(BaseModel):
    first_token: int
    version: int


class Choice(BaseModel):
    index: int
    finish_reason: FinishReason
    stop_reason: int | str | None
    token_ids: list[int] | None = None
    weight_versions: list[WeightVersion] | None = None
    sampling_mask: Array | list[list[int]] | None = None
    hidden_states: Array | None = None
    routed_experts: str | None = Field(None, description="a .npy file in base64")


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | Columns | None
    prompt_logprobs: PromptLogprobs
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None


class Function(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: Function


class Message(BaseModel):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None


class ChatChoice(Choice):
    message: Message
    logprobs: Entries | Columns | None
    prompt_logprobs: PromptLogprobs


class GeneratedChoice(Choice):
    logprobs: Entries | Columns | None


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Envelope(BaseModel):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage


class Completion(Envelope):
    choices: list[CompletionChoice]


class ChatCompletion(Envelope):
    choices: list[ChatChoice]
    prompt_logprobs: PromptLogprobs
    prompt_token_ids: list[int] | None = None


class Generated(Envelope):
    request_id: str
    choices: list[GeneratedChoice]
    prompt_logprobs: PromptLogprobs
    prompt_token_ids: list[int] | None = None


ItemStatus = Literal["completed", "incomplete"]


class OutputText(BaseModel):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[Entry]


class MessageItem(BaseModel):
    type: Literal["message"]
    id: str
    status: ItemStatus
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"]
    text: str


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    id: str
    status: ItemStatus
    summary: list[Any]
    content: list[ReasoningText]
    encrypted_content: str | None = None
    logprobs: list[Entry] | None = None


class CallItem(Function):
    type: Literal["function_call"]
    id: str
    status: ItemStatus
    call_id: str
    logprobs: list[Entry] | None = None


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(BaseModel):
    """It also repeats the request's settings, as OpenAI's does."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    system_fingerprint: str
    status: ItemStatus
    incomplete_details: dict[str, str] | None
    output: list[ReasoningItem | MessageItem | CallItem]
    usage: ResponseUsage
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    weight_versions: list[WeightVersion] | None = None


class Score(Columns):
    logprob: float
    probability: float
    is_greedy: bool
    loss_mask: Array | list[bool] | None = Field(default=None, description="of messages without continuations")
    hidden_states: Array | None = None
    tokens: list[str] | None = None


class ScoredItem(BaseModel):
    context_tokens: int
    results: list[Score]


class Scores(Envelope):
    """Holds `items` if the request did, and otherwise one item's fields."""

    context_tokens: int | None = None
    results: list[Score] | None = None
    items: list[ScoredItem] | None = None


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "logitd"
    root: str
    parent: str | None = Field(None, description="of an adapter, the name of its base model")
    max_model_len: int


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str


class TokenizerInfo(BaseModel):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | dict[str, Any] | None


class Status(BaseModel):
    status: str


class WeightState(Status):
    weight_version: int
    system_fingerprint: str


class Sleeping(BaseModel):
    is_sleeping: bool


class WeightUpdate(WeightState):
    rounded_away: float = Field(description="the share of the change that the served type could not hold, from 0 to 1")
