"""Rows become records: a command, its models and the output's form, put together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from logitd.batch.commands.base import Command
from logitd.batch.models.base import Model
from logitd.batch.pipeline import Work, run_ahead
from logitd.batch.records import Layout, Record, Row
from logitd.batch.writing.output import Writer
from logitd.errors import InvalidRequestError, LogitdError, StartupError


@dataclass
class Scorer:
    """It holds no model, so that Ray can send it to its workers."""

    command: Command
    layout: Layout
    form: type[Writer]

    def try_out(self, models: Sequence[Model]) -> None:
        """Flags that would fail every row stop the run before it has an output."""
        if values := self.command.trial(self.layout.own):
            [(_, outcome)] = self._outcomes([Row(0, values)], models)
            if isinstance(outcome, InvalidRequestError):
                raise StartupError(str(outcome))

    def records(self, rows: Iterable[Row], models: Sequence[Model]) -> Iterator[Record]:
        command, layout, fingerprint = self.command, self.layout, joint_fingerprint(models)
        for row, outcome in self._outcomes(rows, models):
            failed = isinstance(outcome, LogitdError)
            summed = {} if failed else {column: outcome.get(column) for column in layout.summed}
            encoded = self.form.encode(layout, command.output(row, fingerprint, outcome, layout))
            yield Record(row.number, fingerprint, str(outcome) if failed else None, summed, encoded)

    def _outcomes(self, rows: Iterable[Row], models: Sequence[Model]) -> Iterator[tuple[Row, Any]]:
        def begin(row: Row) -> Work:
            if row.fault:
                raise InvalidRequestError(row.fault)
            return self.command.begin(row, models)

        return run_ahead(rows, begin, lambda row: len(row.content))


def joint_fingerprint(models: Sequence[Model]) -> str:
    return " ".join(model.fingerprint for model in models)
