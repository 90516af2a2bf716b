"""A job that scores continuations or conversations, and generates nothing."""

from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from logitd.engine.request import Request, SequenceInput
from logitd.engine.scores import ScoreRows, fitted
from logitd.errors import AbortedError
from logitd.frontend.job import Job, Prompt
from logitd.frontend.outputs import Score, ScoreOutput
from logitd.frontend.score_inputs import ItemInput
from logitd.frontend.score_params import ScoreParams
from logitd.tokenization.tokenizer import Tokenizer


class Scoring(Job):
    def __init__(
        self, items: list[ItemInput], adapter: str | None, text_settings: str, params: ScoreParams, tokenizer: Tokenizer
    ) -> None:
        sequences = [given for item in items for given in item.sequences]
        prompts = {index: Prompt(given.prompt, tokenizer.decode) for index, given in enumerate(sequences)}
        request = Request(sequences, adapter=adapter, cache_salt=params.cache_salt, priority=params.priority)
        super().__init__(request, prompts, text_settings)
        self.params = params
        self._items = items
        self._strings = tokenizer.token_strings if params.include_logprobs_decode_token else None

    def read(self) -> list[ScoreOutput]:
        """Return one result per item. The job must be `done`."""
        self.raise_failure()
        indices, outputs = count(), []
        for sequences, loss_mask in self._items:
            openings = [self._openings[index] for index in islice(indices, len(sequences))]
            rows = [opening.prompt_rows for opening in openings if opening.prompt_rows is not None]
            if len(rows) < len(sequences):
                raise AbortedError
            start, cached = sequences[0].score_from, sum(opening.cached_tokens for opening in openings)
            outputs.append(ScoreOutput(start, self._scores(rows, sequences[0], loss_mask), cached))
        return outputs

    def _scores(
        self, continuations: list[ScoreRows], first: SequenceInput, loss_mask: NDArray[np.bool_] | None
    ) -> list[Score]:
        start, spec = first.score_from, first.prompt_scores
        assert spec
        counted = slice(0 if start else 1, None) if loss_mask is None else loss_mask
        sums = np.array([rows["logprob"][counted].astype(np.float64).sum() for rows in continuations])
        weights = np.exp(sums - sums.max())
        greedy = [bool((rows["rank"][counted] == 1).all()) for rows in continuations]
        scores = []
        probabilities = (weights / weights.sum()).tolist()
        for rows, logprob, probability, is_greedy in zip(
            continuations, sums.tolist(), probabilities, greedy, strict=True
        ):
            hidden = rows["hidden"] if spec.hidden else None
            rows = fitted(rows, spec.of_head)
            scores.append(Score(rows, self._strings, spec.entropy, logprob, probability, is_greedy, loss_mask, hidden))
        return scores
