"""One run of a file command: check the input and what the output holds, and go on from there."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import chain

from tqdm import tqdm

from logitd.batch.commands.base import Command
from logitd.batch.commands.classify import Classify
from logitd.batch.commands.compare import Compare
from logitd.batch.commands.perplexity import Perplexity
from logitd.batch.commands.requests import Requests
from logitd.batch.commands.sequences import Sequences
from logitd.batch.models.base import Model
from logitd.batch.models.choice import DECISIVE, DECISIVE_IF_SET, ModelChoice
from logitd.batch.reading.source import Source
from logitd.batch.records import Record, Row, to_json
from logitd.batch.scorer import Scorer, joint_fingerprint
from logitd.batch.settings import ClassifySettings, CompareSettings, FileSettings, PerplexitySettings, ScoreSettings
from logitd.batch.writing.jsonl import JsonlWriter
from logitd.batch.writing.output import Writer, form_of, open_writer
from logitd.batch.writing.parquet import ParquetWriter
from logitd.batch.writing.resume import START_AGAIN, Tally
from logitd.errors import LogitdError, StartupError

# Scores rows somewhere other than in this process.
Elsewhere = Callable[[Scorer, Iterator[Row], ModelChoice], Iterator[Record]]


def run_command(settings: FileSettings, choices: Sequence[ModelChoice], elsewhere: Elsewhere | None = None) -> int:
    """Return the exit status, which is 1 when every row of the output failed."""
    try:
        with ExitStack() as stack:
            return _run(settings, choices, elsewhere, stack)
    except OSError as error:
        raise LogitdError(f"{error.filename or settings.destination}: {error.strerror or error}") from None


def _run(settings: FileSettings, choices: Sequence[ModelChoice], elsewhere: Elsewhere | None, stack: ExitStack) -> int:
    source, scorer = _prepare(settings, choices, stack)
    if source.count == 0:
        print(f"{settings.files[0]} holds no rows.", file=sys.stderr)
        return 0
    command, layout, output = scorer.command, scorer.layout, settings.destination
    writer = open_writer(output, layout, settings.part_seconds, stack)

    @cache
    def models() -> list[Model]:
        if elsewhere:
            return []
        opened = [stack.enter_context(closing(choice.open(forgets=not layout.requests))) for choice in choices]
        scorer.try_out(opened)
        return opened

    # A complete output of requests is recognised without a model. Rows have totals, which must be this model's.
    needs_model = bool(settings.url) or not layout.requests
    rows = source.rows(_identity(scorer, choices, models() if needs_model else []))
    tally = Tally(output, layout.unit, command.add_to_totals)
    tally.take_stock(writer.marks(), rows)
    first = next(rows, None)
    if (first or needs_model) and not elsewhere:
        tally.require(joint_fingerprint(models()))
    if first:
        opening = f"Resumed after {layout.unit} {tally.last}. " if tally.last else ""
        rows = chain([first], rows)
        records = elsewhere(scorer, rows, choices[0]) if elsewhere else scorer.records(rows, models())
        _write(records, writer, tally, source.count, command)
    elif writer.cut_at is not None:
        raise StartupError(f"{output} ends in part of a record that the input has no {layout.unit} for; {START_AGAIN}")
    else:
        opening = "The output is already complete. "
    counts = f"{layout.unit.title()}s: {tally.scored} {command.verb}, {tally.failed} failed."
    print(f"{opening}{counts} Output: {output}", file=sys.stderr)
    if tally.scored and needs_model:
        for name, value in command.report(models()):
            print(f"{name:<19}{value}")
    return 0 if tally.scored else 1


def _prepare(settings: FileSettings, choices: Sequence[ModelChoice], stack: ExitStack) -> tuple[Source, Scorer]:
    """All that can be checked without a model or an output."""
    command, form = _command(settings, choices), form_of(settings.destination)
    _check_paths(settings)
    source = Source(
        list(settings.files),
        command.needs,
        stack,
        text_column=command.text_column,
        as_text=getattr(settings, "text", False),
        takes_requests=command.takes_requests,
    )
    if isinstance(command, Sequences) and source.requests:
        command = Requests(command.defaults, flat=form is not JsonlWriter)
    command.from_parquet = source.is_parquet
    if form is ParquetWriter:
        source.infer_types()
    return source, Scorer(command, command.layout(source.columns), form)


def _command(settings: FileSettings, choices: Sequence[ModelChoice]) -> Command:
    match settings:
        case ClassifySettings():
            return Classify(settings)
        case PerplexitySettings():
            return Perplexity(settings)
        case CompareSettings():
            return Compare(settings, [choice.title for choice in choices])
    assert isinstance(settings, ScoreSettings)
    return Sequences(settings)


def _check_paths(settings: FileSettings) -> None:
    output, page = settings.destination, getattr(settings, "html", None)
    for flag, path in (("--output", output), ("--html", page)):
        if path and path.exists() and any(file.exists() and path.samefile(file) for file in settings.files):
            raise StartupError(f"{flag} is the input file; choose another")
    if page and page.suffix.lower() not in (".html", ".htm"):  # It is overwritten, so it must not be any other file.
        raise StartupError("--html must end in .html")


def _identity(scorer: Scorer, choices: Sequence[ModelChoice], models: Sequence[Model]) -> bytes:
    """What the digests begin with. For requests, it must stay as earlier releases had it."""
    identity = b""
    for index, choice in enumerate(choices):
        config = choice.config.model_copy(update={"model": models[index].name}) if choice.url else choice.config
        given = {name for name in DECISIVE_IF_SET if getattr(config, name)}
        identity += config.model_dump_json(include=DECISIVE | given).encode()
    if settings := scorer.command.identity(models):
        identity += to_json(settings)
    if scorer.form is ParquetWriter and not scorer.layout.requests:  # All parts must have one schema.
        identity += str(scorer.layout.types).encode()
    return identity


def _write(records: Iterator[Record], writer: Writer, tally: Tally, total: int | None, command: Command) -> None:
    def show(share: float = 0) -> None:
        notes = [f"{tally.failed} failed"] * bool(tally.failed) + [f"{share:.0%} of this row"] * bool(share)
        bar.set_postfix_str(", ".join(notes), refresh=False)
        bar.update(0 if share else 1)

    with tqdm(total=total, initial=tally.scored + tally.failed, unit=tally.unit, miniters=0) as bar:
        command.on_progress = show if command.text_column else None
        for record in records:
            tally.add(record)  # First, since Ray's workers may differ.
            writer.write(record.encoded)
            if record.failed and tally.failed == 1:
                bar.write(f"The first to fail is {tally.unit} {record.number}: {record.error!s:.300}", sys.stderr)
            show()
