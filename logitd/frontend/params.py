"""The fields of a generation request. Whatever needs the model or the settings is checked later, by `Frontend`."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SkipValidation, model_validator

from logitd.engine.config import LogprobsMode
from logitd.errors import InvalidRequestError
from logitd.frontend.fields import Count, Int, LogprobsFormat, Objects, RequestModel, Text, TokenIds, check_text

Phrase = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(check_text)]
Choices = Annotated[list[Text], Field(min_length=1, fail_fast=True)]
Stops = Annotated[list[Phrase], Field(max_length=64, fail_fast=True)]
Priority = Annotated[Int, Field(ge=-(2**63), lt=2**63, description="lower goes first, among one key's requests")]

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-5, 1e4  # Between these, scaled logits stay finite in float32.
_SMALLEST_NUCLEUS = 1e-9  # The best token always has more than this.


class CommonOptions(RequestModel):
    """What generating and scoring share."""

    model: Text | None = Field(default=None, description="the served name or an adapter's; may be left out")
    add_special_tokens: bool | None = Field(default=None, description="by default on for a prompt and off for messages")
    cache_salt: Text = Field(
        default="", max_length=1024, description="only requests with equal salts share cached work"
    )
    logprobs_format: LogprobsFormat = "json"
    include_logprobs_decode_token: bool = True
    return_entropy: bool = False
    return_hidden_states: bool = False
    priority: Priority = 0
    user: Text | None = None

    @property
    def packed(self) -> bool:
        return self.logprobs_format == "base64"


class ChatOptions(RequestModel):
    """How a conversation becomes a prompt."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = Field(
        default=None, description="by default on, unless the last message is continued"
    )
    continue_final_message: bool = False
    reasoning_effort: Text | None = Field(default=None, description="passed to the chat template")
    tools: Objects | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True


class GenerationParams(CommonOptions):
    """What completions and chat share."""

    n: Int = Field(default=1, ge=1)
    best_of: Int | None = Field(default=None, ge=1, description="no more than n")
    max_tokens: Int | None = Field(default=None, ge=0)
    min_tokens: Int = Field(default=0, ge=0)
    thinking_token_budget: Int = Field(default=-1, ge=-1, description="the most tokens of reasoning; -1 is no limit")
    truncate_prompt_tokens: Int | None = Field(
        default=None, ge=-1, description="keep k tokens; -1 keeps what fits beside max_tokens"
    )
    truncation_side: Literal["left", "right"] = Field(default="left", description="where tokens are dropped")

    temperature: float = Field(default=1.0, ge=0, le=MAX_TEMPERATURE)
    top_p: float = Field(default=1.0, ge=0, le=1, description="0 keeps the best token alone")
    top_k: Int = Field(default=0, ge=-1, description="0 and -1 are off")
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.001, le=1000)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: SkipValidation[dict[int, float]] = Field(default_factory=dict, description="from -100 to 100")
    allowed_token_ids: TokenIds | None = None
    bad_words: list[Phrase] = Field(default_factory=list, max_length=1024, fail_fast=True)
    seed: Int | None = Field(default=None, ge=-(2**63), lt=2**64, description="-1 is none, as in vLLM")

    stop: Annotated[
        Stops,
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=Stops | Phrase),
    ] = Field(default_factory=list)
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    prompt_logprobs: Count | None = None
    logprobs_mode: LogprobsMode | None = None
    temp_scaled_logprobs: bool = False
    top_p_normalized_logprobs: bool = False
    logprob_token_ids: TokenIds | None = Field(default=None, description="reported in place of the best k")
    echo: bool = False
    return_sampling_mask: bool | None = Field(default=None, description="the ids that each draw kept; needs top_k")
    return_routed_experts: bool | None = None
    routed_experts_prompt_start: Int = Field(default=0, ge=0, description="the first position to report")

    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | Text | None = None
    guided_regex: Text | None = None
    guided_choice: Choices | None = None
    guided_grammar: Text | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.best_of and self.best_of > self.n:
            raise InvalidRequestError("best_of above n is not supported", "best_of")
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequestError("truncate_prompt_tokens is 0, which leaves no prompt", "truncate_prompt_tokens")
        if (budget := self.token_budget()) is not None and self.min_tokens > budget:
            raise InvalidRequestError(f"min_tokens is {self.min_tokens}, above max_tokens of {budget}", "min_tokens")
        return self

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE

    @property
    def nucleus(self) -> float:
        return max(self.top_p, _SMALLEST_NUCLEUS)

    def token_budget(self) -> int | None:
        return self.max_tokens

    @abstractmethod
    def alternatives(self) -> tuple[str, int | None]:
        """Return the field that asks for generated tokens' logprobs, and its count."""


class SamplingParams(GenerationParams):
    """How to continue a prompt, and which logprobs to report."""

    logprobs: Count | None = None

    def alternatives(self) -> tuple[str, int | None]:
        return "logprobs", self.logprobs


class ChatParams(GenerationParams, ChatOptions):
    """The same, as OpenAI's chat route spells it."""

    logprobs: bool = False
    top_logprobs: Count | None = None
    max_completion_tokens: Int | None = Field(default=None, ge=0, description="wins over max_tokens")

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError(f"top_logprobs is {self.top_logprobs} but logprobs is not true", "top_logprobs")
        return self

    def token_budget(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def alternatives(self) -> tuple[str, int | None]:
        if self.top_logprobs is None:
            return "logprobs", 0 if self.logprobs else None
        return "top_logprobs", self.top_logprobs if self.logprobs else None
