"""`logitd classify`: each label's probability after a prompt that is made from the row."""

import logging
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from logitd.batch.commands.base import Command, text_in
from logitd.batch.models.base import ARRAYS_ONLY, Json, Model
from logitd.batch.pipeline import Work
from logitd.batch.records import Row, Types, Values
from logitd.batch.settings import ClassifySettings
from logitd.errors import InvalidRequestError, StartupError

logger = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)")


class Classify(Command):
    verb = "classified"

    def __init__(self, settings: ClassifySettings) -> None:
        self._settings = settings
        self._names = [label.strip() for label in settings.labels]
        if len(self._names) < 2:
            raise StartupError("--labels takes two or more, with spaces between them: --labels ' good' ' bad'")
        if "" in self._names or len(set(self._names)) < len(self._names):
            raise StartupError("--labels must not be blank, and must differ in more than their outer spaces")
        self._columns = tuple(dict.fromkeys(filter(None, _PLACEHOLDER.findall(settings.template))))
        if not self._columns:
            raise StartupError("--template names no column; put one in braces, as in 'Review: {text} Mood:'")
        self._chat = settings.chat or settings.system is not None
        if settings.chat_template_kwargs and not self._chat:
            raise StartupError("--chat-template-kwargs needs --chat")
        if "\\n" in settings.template:
            logger.warning("--template holds a backslash and an n. For a line break, write $'\\n' in bash.")
        if settings.template.endswith(" ") and not self._chat:
            logger.warning("--template ends in a space. Models expect it at the start of each label.")
        self.needs = [self._columns]
        self.added = {"prediction": pa.string(), **{f"p_{name}": pa.float64() for name in self._names}}
        if all(map(_NUMBER.fullmatch, self._names)):
            self.added["expected"] = pa.float64()

    def begin(self, row: Row, models: Sequence[Model]) -> Work:
        settings, texts = self._settings, {column: text_in(row, column) for column in self._columns}
        if not "".join(texts.values()).strip():
            raise InvalidRequestError(f"the row has no {' or '.join(texts)}")
        # One pass, so that braces in a value stay as they are.
        prompt = _PLACEHOLDER.sub(lambda found: texts[found[1]] if found[1] else found[0][0], settings.template)
        request: Json = {"continuations": list(settings.labels), **ARRAYS_ONLY}
        if self._chat:
            system = [] if settings.system is None else [{"role": "system", "content": settings.system}]
            request["messages"] = [*system, {"role": "user", "content": prompt}]
            request["chat_template_kwargs"] = settings.chat_template_kwargs
        else:
            request["context"] = prompt
        return Work([models[0].score(request)], self._finish)

    def identity(self, models: Sequence[Model]) -> object:
        return self._settings.model_dump(include={"template", "labels", "chat", "system", "chat_template_kwargs"})

    def trial(self, columns: Types) -> Values:
        return dict.fromkeys(self._columns, "a b.")

    def _finish(self, replies: Iterator[list[Json]]) -> Values:
        shares = _probabilities(next(replies)[0]["results"])
        values: Values = {f"p_{name}": share for name, share in zip(self._names, shares, strict=True)}
        values["prediction"] = self._names[shares.index(max(shares))]
        if "expected" in self.added:
            values["expected"] = math.fsum(float(name) * share for name, share in zip(self._names, shares, strict=True))
        return values


def _probabilities(results: list[Json]) -> list[float]:
    """A label whose tokens start another's first gives up that one's mass, which it would otherwise count too."""
    labels = {tuple(result["token_ids"].tolist()): index for index, result in enumerate(results)}
    given_up: dict[int, float] = {}  # As a share of the label's own mass.
    for ids, longer in labels.items():
        # Only the longest start pays: 100 is part of the mass that 1 gives up for 10.
        if size := next((size for size in range(len(ids) - 1, 0, -1) if ids[:size] in labels), 0):
            share = math.exp(results[longer]["logprobs"][size:].sum(dtype=np.float64))
            given_up[labels[ids[:size]]] = given_up.get(labels[ids[:size]], 0) + share
    masses = [result["probability"] * max(0, 1 - given_up.get(index, 0)) for index, result in enumerate(results)]
    return [mass / total for mass in masses] if given_up and (total := math.fsum(masses)) else masses
