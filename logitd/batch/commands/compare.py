"""`logitd compare`: how far model B's predictions are from model A's, over the whole vocabulary."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from logitd.batch.commands.base import FLOATS, INTS, document_in
from logitd.batch.commands.compare_page import WorstPlaces
from logitd.batch.commands.perplexity import DocumentCommand, perplexity
from logitd.batch.commands.windows import Ids, Predictions, Window, predict
from logitd.batch.models.base import Call, Model
from logitd.batch.pipeline import Work
from logitd.batch.records import Row, Values
from logitd.batch.settings import CompareSettings
from logitd.errors import InvalidRequestError

Floats = NDArray[np.float32]

_PART_TOKENS = 64  # Each holds a distribution per token. The cache serves what comes before it.
_PER_TOKEN = {
    "token_ids": INTS,
    "token_kl": FLOATS,
    "best_ids_a": INTS,
    "best_ids_b": INTS,
    "best_logprobs_a": FLOATS,
    "best_logprobs_b": FLOATS,
}
_PERCENTILES = {"kl_p50": 50, "kl_p90": 90, "kl_p99": 99, "kl_p99.9": 99.9}
_ROW_PERCENTILES = {"kl_p50": 50, "kl_p99": 99, "kl_max": 100}
_DROPPED_BITS = 12  # Of a float32, for the histogram of all tokens. Its percentiles are then within 0.05%.


class Compare(DocumentCommand):
    verb = "compared"
    summed = ("logprob_a", "logprob_b", *_PER_TOKEN)

    def __init__(self, settings: CompareSettings, titles: Sequence[str]) -> None:
        super().__init__(settings)
        measures = ("kl", *_ROW_PERCENTILES, "top1_agreement", "perplexity_a", "perplexity_b", "perplexity_change")
        self.added = {
            **dict.fromkeys((*measures, "logprob_a", "logprob_b"), pa.float64()),
            "token_count": pa.int64(),
            **_PER_TOKEN,
        }
        self._html, self._titles = settings.html, titles
        self._totals = Counter[str]()
        self._histogram = np.zeros(1 << (31 - _DROPPED_BITS), np.int64)
        self._worst = WorstPlaces()

    def begin(self, row: Row, models: Sequence[Model]) -> Work:
        text = document_in(row, self._column)
        ids = self._ids(text, models[0])
        if not np.array_equal(ids[1:], models[1].document_ids(text)):
            raise InvalidRequestError("A and B give a text different token ids, so their predictions do not compare")
        calls = self._calls(ids, self._windows(ids, models), models)
        return Work(calls, lambda parts: _finish(ids[1:], self._watched(parts, len(models) * (len(ids) - 1))))

    def add_to_totals(self, number: int, values: Values) -> None:
        if values["token_ids"] is None:
            return
        arrays = {
            name: np.asarray(values[name], np.int32 if kind == INTS else np.float32)
            for name, kind in _PER_TOKEN.items()
        }
        self._totals.update(_sums(arrays, values["logprob_a"], values["logprob_b"]))
        np.add.at(self._histogram, arrays["token_kl"].view(np.int32) >> _DROPPED_BITS, 1)
        self._worst.add(number, arrays)

    def report(self, models: Sequence[Model]) -> list[tuple[str, str]]:
        if not (tokens := self._totals["token_count"]):
            return []
        bins = np.cumsum(self._histogram).searchsorted([tokens * share / 100 for share in _PERCENTILES.values()])
        percentiles = (bins << _DROPPED_BITS).astype(np.int32).view(np.float32).tolist()
        measures = _measures(self._totals)
        totals = [
            ("token_count", str(tokens)),
            ("kl", f"{measures.pop('kl'):.6g}"),
            *((name, f"{value:.3g}") for name, value in zip(_PERCENTILES, percentiles, strict=True)),
            ("kl_max", f"{self._worst.largest:.6g}"),
            *((name, f"{value:.6g}") for name, value in measures.items()),
        ]
        if self._html:
            self._html.parent.mkdir(parents=True, exist_ok=True)
            self._html.write_text(self._worst.page(self._titles, totals, models[0]), "utf-8")
        return totals

    def _calls(self, ids: Ids, windows: Iterator[Window], models: Sequence[Model]) -> Iterator[Call]:
        """A's and B's in turn, for the same tokens."""
        for start, first, end in windows:
            # The last token stands alone if either model cannot run it.
            fits = min(end, *(start + model.max_model_len for model in models))
            edges = sorted({*range(first, fits, _PART_TOKENS), fits, end})
            for part in pairwise(edges):
                for model in models:
                    yield from predict(model, ids, Window(start, *part), distributions=True)


def _finish(ids: Ids, parts: Iterator[Predictions]) -> Values:
    pieces, logprob_a, logprob_b = [], 0.0, 0.0
    for a, b in zip(parts, parts, strict=True):
        logprob_a += float(a.logprobs.sum(dtype=np.float64))
        logprob_b += float(b.logprobs.sum(dtype=np.float64))
        pieces.append(_differences(a.distributions, b.distributions))
    values: Values = {"logprob_a": logprob_a, "logprob_b": logprob_b, "token_count": len(ids)}
    if not pieces:
        return values
    arrays = dict(zip(_PER_TOKEN, [ids, *map(np.concatenate, zip(*pieces, strict=True))], strict=True))
    percentiles = np.percentile(arrays["token_kl"], list(_ROW_PERCENTILES.values()), method="inverted_cdf").tolist()
    values |= zip(_ROW_PERCENTILES, percentiles, strict=True)
    return values | arrays | _measures(_sums(arrays, logprob_a, logprob_b))


def _differences(a: Floats, b: Floats) -> tuple[Floats, Ids, Ids, Floats, Floats]:
    """From [tokens, vocabulary] logprobs to the columns of `_PER_TOKEN` after the first."""
    size = min(a.shape[1], b.shape[1])  # Sizes of one family pad their vocabularies differently.
    kl, best_a, best_b = np.empty(len(a), np.float32), np.empty(len(a), np.int32), np.empty(len(a), np.int32)
    for token, (log_p, log_q) in enumerate(zip(a[:, :size], b[:, :size], strict=True)):  # One fits the L2 cache.
        p = np.exp(log_p)
        # q - p sums to 0. With it, the rounding of the two normalisers cancels, which is as large as a small KL.
        kl[token] = (p * (log_p - log_q) + (np.exp(log_q) - p)).sum()
        best_a[token], best_b[token] = log_p.argmax(), log_q.argmax()
    tokens = np.arange(len(a))
    return np.maximum(kl, 0), best_a, best_b, a[tokens, best_a], b[tokens, best_b]


def _sums(arrays: Values, logprob_a: float, logprob_b: float) -> Values:
    return {
        "token_count": len(arrays["token_kl"]),
        "kl": float(arrays["token_kl"].sum(dtype=np.float64)),
        "agreed": int((arrays["best_ids_a"] == arrays["best_ids_b"]).sum()),
        "logprob_a": logprob_a,
        "logprob_b": logprob_b,
    }


def _measures(sums: Values) -> Values:
    tokens = sums["token_count"]
    a, b = perplexity(sums["logprob_a"], tokens), perplexity(sums["logprob_b"], tokens)
    return {
        "kl": sums["kl"] / tokens,
        "top1_agreement": sums["agreed"] / tokens,
        "perplexity_a": a,
        "perplexity_b": b,
        "perplexity_change": b - a,
    }
