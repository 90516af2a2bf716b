"""Checks an existing output against the input, record by record, to find where a run may go on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from logitd.batch.records import Line, Mark
from logitd.errors import StartupError

START_AGAIN = "remove it to start again, or choose another --output"


@dataclass
class Tally:
    """What an output holds, whichever runs wrote it."""

    output: Path
    last: Line | None = None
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

    def add(self, line: Line, fingerprint: str, failed: bool) -> None:
        self.require(fingerprint)
        self.last, self.fingerprint = line, fingerprint
        self.scored += not failed
        self.failed += failed


def check_output(output: Path, marks: Iterable[Mark], lines: Iterator[Line]) -> Tally:
    """Take from `lines` those that the output holds. It must hold the first ones, each once and in order."""
    tally = Tally(output)
    for mark in marks:
        if tally.last and mark.number <= tally.last.number:
            raise damaged(output, mark.place, f"line {mark.number} is doubled or out of order")
        due = line = next(lines, None)
        while line and line.number < mark.number:
            line = next(lines, None)
        if not (due and line and line.digest == mark.digest):
            raise StartupError(
                f"{output} was made from another input, model or settings (line {mark.number} differs); {START_AGAIN}"
            )
        if line is not due:
            raise damaged(output, mark.place, f"line {mark.number} stands where line {due.number} is missing")
        if tally.fingerprint not in (None, mark.fingerprint):
            fault = f"system_fingerprint changes from {tally.fingerprint} to {mark.fingerprint} at line {mark.number}"
            raise damaged(output, mark.place, fault)
        tally.add(line, mark.fingerprint, mark.failed)
    return tally


def damaged(output: Path, place: str, fault: str) -> StartupError:
    return StartupError(
        f"{output} is damaged at {place}: {fault}; "
        f"remove {place} and all after it to go on from there, or choose another --output"
    )
