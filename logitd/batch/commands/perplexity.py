"""`logitd perplexity`: how well a model predicts whole documents."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from logitd.batch.commands.base import Command, document_in
from logitd.batch.commands.windows import Ids, Predictions, Window, predict, windows
from logitd.batch.models.base import Model
from logitd.batch.pipeline import Work
from logitd.batch.records import Row, Types, Values
from logitd.batch.settings import DocumentSettings
from logitd.errors import InvalidRequestError


class DocumentCommand(Command):
    """One that scores every token of a text once, in windows that all its models can hold."""

    def __init__(self, settings: DocumentSettings) -> None:
        self._column = self.text_column = settings.column
        self._stride = settings.stride
        self.needs = [(settings.column,)]

    def identity(self, models: Sequence[Model]) -> object:
        return self._column, self._stride, _context(models)

    def trial(self, columns: Types) -> Values:
        return {self._column: "Steps:\n\n1. Boil 100 ml of water, naïvely. 水"}

    def _ids(self, text: str, model: Model) -> Ids:
        return np.concatenate([[model.prefix_id], model.document_ids(text)], dtype=np.int32)

    def _watched(self, parts: Iterator[Predictions], tokens: int) -> Iterator[Predictions]:
        done = 0
        for part in parts:
            if (done := done + len(part.logprobs)) < tokens and self.on_progress:
                self.on_progress(done / tokens)
            yield part

    def _windows(self, ids: Ids, models: Sequence[Model]) -> Iterator[Window]:
        if (self._stride or 0) > (context := _context(models)):
            raise InvalidRequestError(f"--stride is above the context of {context} tokens")
        return windows(len(ids), context, self._stride)


class Perplexity(DocumentCommand):
    summed = ("logprob", "token_count", "byte_count")

    def __init__(self, settings: DocumentSettings) -> None:
        super().__init__(settings)
        self.added = {
            "logprob": pa.float64(),
            "token_count": pa.int64(),
            "byte_count": pa.int64(),
            "perplexity": pa.float64(),
            "bits_per_byte": pa.float64(),
        }
        self._totals = Counter[str]()

    def begin(self, row: Row, models: Sequence[Model]) -> Work:
        def finish(parts: Iterator[Predictions]) -> Values:
            logprob = math.fsum(part.logprobs.sum(dtype=np.float64) for part in self._watched(parts, len(ids) - 1))
            return _measures(logprob, len(ids) - 1, len(text.encode()))

        [model], text = models, document_in(row, self._column)
        ids = self._ids(text, model)
        return Work((call for window in self._windows(ids, models) for call in predict(model, ids, window)), finish)

    def add_to_totals(self, number: int, values: Values) -> None:
        self._totals.update(values)

    def report(self, models: Sequence[Model]) -> list[tuple[str, str]]:
        totals = _measures(*(self._totals[column] for column in self.summed))
        return [(name, f"{value:.10g}" if isinstance(value, float) else str(value)) for name, value in totals.items()]


def perplexity(logprob: float, tokens: int) -> float:
    return float(np.exp(-logprob / tokens))


def _measures(logprob: float, tokens: int, size: int) -> Values:
    values = {"logprob": logprob, "token_count": tokens, "byte_count": size}
    if not tokens:
        return values
    return values | {"perplexity": perplexity(logprob, tokens), "bits_per_byte": -logprob / size / math.log(2)}


def _context(models: Sequence[Model]) -> int:
    return min(model.max_model_len for model in models)
