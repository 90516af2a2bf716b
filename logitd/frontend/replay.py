"""What a trainer replays besides logprobs: each draw's candidates, the experts and the final hidden states."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from logitd.engine.config import EngineConfig
from logitd.engine.request import PromptIds, SequenceInput
from logitd.engine.scores import ModelShape, ScoreRows, ScoreSpec
from logitd.errors import InvalidRequestError
from logitd.frontend.limits import check_logprobs_enabled
from logitd.frontend.params import CommonOptions, GenerationParams

_ROOM_FOR_TIES = 16  # A tie with the last of the best k is kept too.


def hidden_width(params: CommonOptions, config: EngineConfig, shape: ModelShape) -> int:
    """They give every logprob, so they are refused where not all logprobs may be asked for."""
    if not params.return_hidden_states:
        return 0
    check_logprobs_enabled(field := "return_hidden_states", config)
    if 0 <= config.max_logprobs < shape.vocab_size:
        raise InvalidRequestError(f"{field} would reveal more logprobs than --max-logprobs allows", field)
    return shape.hidden_size


class Replay:
    def __init__(
        self, params: GenerationParams, shown: ScoreSpec | None, config: EngineConfig, shape: ModelShape
    ) -> None:
        """`shown` is for the generated rows that the request reports."""
        self._shape, self._start = shape, params.routed_experts_prompt_start
        self.hidden = hidden_width(params, config, shape)
        self.experts = shape.expert_layers * shape.expert_picks
        if params.return_routed_experts and not self.experts:
            raise InvalidRequestError("return_routed_experts needs a model with experts", "return_routed_experts")
        if not _asked(params.return_routed_experts, config.enable_return_routed_experts):
            self.experts = 0

        obstacle = _no_mask_because(params, shown, shape.vocab_size)
        if obstacle and params.return_sampling_mask:
            raise InvalidRequestError(f"return_sampling_mask needs {obstacle}", "return_sampling_mask")
        self.mask = 0  # Its width.
        if not obstacle and _asked(params.return_sampling_mask, config.return_sampling_mask):
            check_logprobs_enabled("return_sampling_mask", config)
            self.mask = min(params.top_k + _ROOM_FOR_TIES + 1, shape.vocab_size)

        self.spec = shown  # What the engine is asked for.
        if self.hidden or self.experts or self.mask:
            spec = shown or ScoreSpec(processed=bool(self.mask))
            self.spec = replace(spec, k=max(spec.k, self.mask), hidden=self.hidden, experts=self.experts)

    def prompt_sequence(self, prompt: PromptIds) -> SequenceInput:
        """It fetches the experts of all but the prompt's last position, whose come with the first draw."""
        if self._start > len(prompt):
            field = "routed_experts_prompt_start"
            raise InvalidRequestError(f"{field} is {self._start}, beyond the prompt's {len(prompt)} tokens", field)
        return SequenceInput(
            prompt, prompt_scores=ScoreSpec(experts=self.experts), score_from=min(self._start + 1, len(prompt))
        )

    def prompt_bytes(self, prompt: PromptIds) -> int:
        """About what one choice's copy of the prompt's experts takes, as an array and in base64."""
        return 4 * self.experts * (len(prompt) - self._start)

    def routed_experts(self, prompt: PromptIds, columns: list[NDArray[np.int32]]) -> NDArray[np.unsignedinteger]:
        """From the prompt's column and those of the generated rows, in vLLM's shape and type."""
        shape, rows = self._shape, np.concatenate(columns)[int(self._start == len(prompt)) :]
        kind = np.uint8 if shape.expert_count <= 256 else np.uint16
        return rows.reshape(len(rows), shape.expert_layers, shape.expert_picks).astype(kind)

    def sampling_mask(self, rows: ScoreRows) -> NDArray[np.int32]:
        """[tokens, the most that any draw kept], best first and padded with -1."""
        kept = rows["top_logprobs"][:, : self.mask] > -np.inf
        if self.mask < self._shape.vocab_size and kept[:, -1].any():
            message = f"over {_ROOM_FOR_TIES} tokens tied for the last place of top_k, so the mask would be incomplete"
            raise InvalidRequestError(message, "return_sampling_mask")
        return np.where(kept, rows["top_ids"][:, : self.mask], np.int32(-1))[:, : kept.any(0).sum()]


def _asked(field: bool | None, flag: bool) -> bool:
    return flag if field is None else field


def _no_mask_because(params: GenerationParams, shown: ScoreSpec | None, vocab_size: int) -> str | None:
    if params.greedy or not 0 < params.top_k < vocab_size:
        return "a temperature above 0, and a top_k that bounds the mask's size"
    if shown and (shown.id_order or not shown.processed):
        return 'logprobs_mode "processed_logprobs" for any logprobs, and a count other than a packed -1'
    return None
