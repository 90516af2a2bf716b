"""The fields of a scoring request."""

from typing import Self

from pydantic import ConfigDict, Field, SkipValidation, model_validator

from logitd.errors import InvalidRequestError
from logitd.frontend.fields import Count, Messages, TextOrIds, defaults_of
from logitd.frontend.params import MAX_TEMPERATURE, MIN_TEMPERATURE, ChatOptions, CommonOptions, SamplingParams
from logitd.frontend.unsupported import UNSUPPORTED

# Those that would change the scores or the reply, if they applied.
_GENERATION_FIELDS = {"stream": False} | defaults_of(
    SamplingParams,
    *("logprobs", "prompt_logprobs", "logprobs_mode", "top_p_normalized_logprobs", "truncate_prompt_tokens"),
    *("allowed_token_ids", "bad_words", "logit_bias", "return_routed_experts", "return_sampling_mask"),
)


class ScoreItem(ChatOptions):
    """A context and its continuations, or `messages` alone to score the assistant's turns."""

    context: TextOrIds | None = None
    messages: Messages | None = None
    continuations: SkipValidation[list[str | list[int]] | None] = None
    logprob_token_ids: SkipValidation[list[int] | list[list[list[int]]] | None] = Field(
        default=None, description="one list for all positions, or per continuation one list per position"
    )


class ScoreParams(ScoreItem, CommonOptions):
    items: SkipValidation[list[ScoreItem] | None] = Field(default=None, description="in place of one context")
    score_end_token: bool = False
    top_logprobs: Count | None = None
    temperature: float = Field(default=1.0, ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        self.refuse_extra(_GENERATION_FIELDS, "is for generating, and does not apply to scoring")
        if self.items is not None and (beside := self.model_fields_set & {"context", "messages", "continuations"}):
            raise InvalidRequestError(f"items cannot be sent with {min(beside)}", "items")
        return self


class ListedItem(ScoreItem):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _refuse_misplaced(self) -> Self:
        self.refuse_extra(_GENERATION_FIELDS | dict.fromkeys(ScoreParams.model_fields), "cannot be set for one item")
        self.refuse_extra(UNSUPPORTED, "is not supported")
        return self
