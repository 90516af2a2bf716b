"""A job that scores continuations of contexts, and generates nothing."""

from itertools import count, islice

import numpy as np

from logitd.engine.request import Request, SequenceInput
from logitd.engine.scores import ScoreRows
from logitd.errors import AbortedError
from logitd.frontend.job import Job, Prompt
from logitd.frontend.outputs import Score, ScoreOutput
from logitd.frontend.score_params import ScoreParams
from logitd.tokenization.tokenizer import Tokenizer


class Scoring(Job):
    def __init__(
        self, items: list[list[SequenceInput]], text_settings: str, params: ScoreParams, tokenizer: Tokenizer
    ) -> None:
        sequences = [given for item in items for given in item]
        prompts = {index: Prompt(given.prompt, tokenizer.decode) for index, given in enumerate(sequences)}
        request = Request(sequences, cache_salt=params.cache_salt, priority=params.priority)
        super().__init__(request, prompts, text_settings)
        self.params = params
        self._items = items
        self._strings = tokenizer.token_strings if params.include_logprobs_decode_token else None

    def read(self) -> list[ScoreOutput]:
        """Return one result per item. The job must be `done`."""
        self.raise_failure()
        indices, outputs = count(), []
        for item in self._items:
            openings = [self._openings[index] for index in islice(indices, len(item))]
            rows = [opening.prompt_rows for opening in openings if opening.prompt_rows is not None]
            if len(rows) < len(item):
                raise AbortedError
            start, cached = item[0].score_from, sum(opening.cached_tokens for opening in openings)
            outputs.append(ScoreOutput(start, self._scores(rows, start), cached))
        return outputs

    def _scores(self, continuations: list[ScoreRows], start: int) -> list[Score]:
        scored = [rows if start else rows[1:] for rows in continuations]
        sums = np.array([rows["logprob"].astype(np.float64).sum() for rows in scored])
        weights = np.exp(sums - sums.max())
        greedy = [bool((rows["rank"] == 1).all()) for rows in scored]
        return [
            Score(rows, self._strings, self.params.return_entropy, *summary)
            for rows, *summary in zip(
                continuations, sums.tolist(), (weights / weights.sum()).tolist(), greedy, strict=True
            )
        ]
