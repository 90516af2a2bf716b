"""The page of `logitd compare --html`: the tokens at which two models differ most, each in its text."""

import heapq
import math
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import numpy as np

from logitd.batch.models.base import Model
from logitd.batch.records import Values

_PLACES = 40
_BEFORE, _AFTER = 40, 10  # Tokens shown around each.
_PARTIAL = "\ufffd"


class _Place(NamedTuple):
    kl: float
    row: int
    token: int  # In its row, from 1.
    at: int  # In `around`.
    around: Values  # A copy of the per-token columns near it.


class WorstPlaces:
    def __init__(self) -> None:
        self._heap: list[_Place] = []

    @property
    def largest(self) -> float:
        return max(self._heap).kl

    def add(self, row: int, arrays: Values) -> None:
        kl = arrays["token_kl"]
        for index in np.argsort(-kl, kind="stable")[:_PLACES].tolist():
            if len(self._heap) == _PLACES:
                if kl[index] <= self._heap[0].kl:
                    return
                heapq.heappop(self._heap)
            start = max(0, index - _BEFORE)
            around = {name: array[start : index + 1 + _AFTER].tolist() for name, array in arrays.items()}
            heapq.heappush(self._heap, _Place(float(kl[index]), row, index + 1, index - start, around))

    def page(self, titles: Sequence[str], totals: list[tuple[str, str]], model: Model) -> str:
        places = [
            {**place._asdict(), "spans": list(_spans(place, model)), "best": [_best(place, s, model) for s in "ab"]}
            for place in sorted(self._heap, key=lambda place: (-place.kl, place.row, place.token))
            if place.kl
        ]
        template = (files("logitd.batch") / "static" / "compare.html").read_text("utf-8")
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        return environment.from_string(template).render(titles=titles, totals=totals, places=places, top=self.largest)


def _spans(place: _Place, model: Model) -> Iterator[dict[str, Any]]:
    """The tokens of one character form one span. A character that the excerpt cuts is left out."""
    ids, kl = place.around["token_ids"], place.around["token_kl"]
    first, shown = 0, ""
    for end in range(1, len(ids) + 1):
        text = model.detokenize(ids[:end])
        if not text.endswith(_PARTIAL) or end == len(ids):
            whole = text[len(shown) :].strip(_PARTIAL)
            yield {"text": whole, "kl": max(kl[first:end]), "chosen": first <= place.at < end}
            first, shown = end, text


def _best(place: _Place, side: str, model: Model) -> tuple[str, float]:
    """One model's likeliest token, with its probability. It is spelt after another, so that it keeps its space."""
    before = [model.prefix_id]
    text = model.detokenize([*before, place.around[f"best_ids_{side}"][place.at]])[len(model.detokenize(before)) :]
    visible = text.replace("\n", "↵").replace(" ", "␣").replace(_PARTIAL, "(part of a character)")
    return visible, math.exp(place.around[f"best_logprobs_{side}"][place.at])
