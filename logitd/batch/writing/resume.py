"""Checks an existing output against the input, record by record, to find where a run may go on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from logitd.batch.records import Mark, Record, Row, Values
from logitd.errors import StartupError

START_AGAIN = "remove it to start again, or choose another --output"


@dataclass
class Tally:
    """What an output holds, whichever runs wrote it."""

    output: Path
    unit: str  # "row" or "line"
    add_to_totals: Callable[[int, Values], None]
    last: int = 0
    fingerprint: str | None = None
    scored: int = 0
    failed: int = 0

    def require(self, fingerprint: str) -> None:
        if self.fingerprint not in (None, fingerprint):
            raise StartupError(
                f"{self.output} was made with other weights, or another tokenizer, chat template, arithmetic, device "
                f"or release (its system_fingerprint is {self.fingerprint}, not {fingerprint}); "
                f"finish it with the setup that began it, {START_AGAIN}"
            )

    def add(self, record: Record | Mark) -> None:
        self.require(record.fingerprint)
        self.last, self.fingerprint = record.number, record.fingerprint
        if record.failed:
            self.failed += 1
        else:
            self.scored += 1
            self.add_to_totals(record.number, record.summed)

    def take_stock(self, marks: Iterable[Mark], rows: Iterator[Row]) -> None:
        """Take from `rows` those that the output holds. It must hold the first ones, each once and in order."""
        for mark in marks:
            output, held = self.output, f"{self.unit} {mark.number}"
            if mark.number <= self.last:
                raise damaged(output, mark.place, f"{held} is doubled or out of order")
            due = row = next(rows, None)
            while row and row.number < mark.number:
                row = next(rows, None)
            if not (due and row and row.digest == mark.digest):
                raise StartupError(
                    f"{output} was made from another input, model or settings ({held} differs); {START_AGAIN}"
                )
            if row is not due:
                raise damaged(output, mark.place, f"{held} stands where {self.unit} {due.number} is missing")
            if self.fingerprint not in (None, mark.fingerprint):
                fault = f"system_fingerprint changes from {self.fingerprint} to {mark.fingerprint} at {held}"
                raise damaged(output, mark.place, fault)
            self.add(mark)


def damaged(output: Path, place: str, fault: str) -> StartupError:
    return StartupError(
        f"{output} is damaged at {place}: {fault}; "
        f"remove {place} and all after it to go on from there, or choose another --output"
    )


def foreign(output: Path, where: str = "") -> StartupError:
    return StartupError(
        f"{output} holds something other than scores{where}, or those of another job; "
        "remove that or choose another --output"
    )
