"""Which score rows a generation request asks for, and how many entries they come to."""

from dataclasses import replace

import numpy as np

from logitd.engine.config import EngineConfig
from logitd.engine.scores import ModelShape, ScoreRows, ScoreSpec
from logitd.frontend.limits import Limits, check_logprobs_enabled, resolve_count
from logitd.frontend.outputs import Logprobs
from logitd.frontend.params import GenerationParams
from logitd.frontend.replay import Replay


def count_spec(count: int, field: str, packed: bool, config: EngineConfig, vocab_size: int) -> ScoreSpec:
    return ScoreSpec(k=resolve_count(count, field, config, vocab_size), id_order=packed and count == -1)


def width(spec: ScoreSpec | None) -> int:
    """Return the entries that one row counts for."""
    return max(1, spec.k + spec.selected) if spec else 0


class Reporting:
    """The specs of the generated, echoed and prompt rows; each is None when not asked for."""

    def __init__(
        self, params: GenerationParams, selected: list[int], config: EngineConfig, strings: list[str], shape: ModelShape
    ) -> None:
        """`strings` has every id's."""
        self._params = params
        self._strings = strings if params.include_logprobs_decode_token else None
        vocab_size = len(strings)
        self.selected_ids = np.array(selected, np.int32) if selected else None
        self.prompt = None
        if params.prompt_logprobs is not None:
            self.prompt = count_spec(params.prompt_logprobs, "prompt_logprobs", params.packed, config, vocab_size)

        self._field, count = params.alternatives()
        spec = None if count is None else count_spec(count, self._field, params.packed, config, vocab_size)
        if selected:
            check_logprobs_enabled(field := "logprob_token_ids", config)
            self._field, spec = field, ScoreSpec(selected=len(selected))
        if params.return_entropy:
            check_logprobs_enabled("return_entropy", config)
            spec = replace(spec or ScoreSpec(), entropy=True)
        self.echo = spec if params.echo else None
        self.generated = spec and _in_mode(spec, params, config)
        self.replay = Replay(params, self.generated, config, shape)

    def fit(self, lengths: list[int], budgets: list[int], limits: Limits) -> list[int]:
        """Hold prompts' token budgets to the entry limit."""
        params = self._params
        fixed = params.n * sum(lengths) * (width(self.prompt) + width(self.echo))
        limits.check_entries(fixed, params.packed, "prompt_logprobs" if self.prompt else self._field)
        per_token = params.n * width(self.replay.spec)
        if per_token and params.token_budget() is None:
            room = (limits.entries(params.packed) - fixed) // (per_token * len(budgets))
            budgets = [min(budget, max(room, 1)) for budget in budgets]
        limits.check_entries(fixed + per_token * sum(budgets), params.packed, self._field)
        return budgets

    def prompt_view(self, rows: ScoreRows) -> Logprobs:
        return Logprobs(rows, self._strings, _has_entropy=False)

    def generated_view(self, rows: ScoreRows) -> Logprobs:
        """Chosen ids take the place of the best k. With k = 0 the two layouts are the same bytes."""
        if self.selected_ids is not None:
            rows = rows.view(ScoreSpec(k=len(self.selected_ids)).dtype)
        return Logprobs(rows, self._strings, self._params.return_entropy, self.selected_ids is None)


def _in_mode(spec: ScoreSpec, params: GenerationParams, config: EngineConfig) -> ScoreSpec:
    source, _, kind = (params.logprobs_mode or config.logprobs_mode).partition("_")
    spec = replace(spec, normalized=kind == "logprobs", processed=source == "processed")
    if spec.processed:  # The temperature and the nucleus are already in it.
        return spec
    return replace(
        spec,
        temperature=params.temperature if params.temp_scaled_logprobs and not params.greedy else 1.0,
        top_p=params.nucleus if params.top_p_normalized_logprobs else 1.0,
    )
