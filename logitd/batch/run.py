"""One run of `logitd score`: check what the output holds, and go on from there."""

import fcntl
import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, redirect_stdout
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from logitd.batch import jsonl, parquet
from logitd.batch.lines import open_input, read_lines
from logitd.batch.records import Line, Record
from logitd.batch.resume import START_AGAIN, Tally, check_output
from logitd.batch.settings import ScoreSettings
from logitd.engine.config import EngineConfig
from logitd.errors import LogitdError, StartupError
from logitd.frontend.limits import Limits

# The settings that change a result. The others may differ between a run and its resumption.
_DECISIVE = {"model", "revision", "load_format", "dtype", "chat_template", "trust_special_tokens"}

# Scores lines somewhere other than in this process. The flag says whether to encode them for Parquet.
RemoteScorer = Callable[[Iterator[Line], EngineConfig, Limits, bool], Iterator[Record]]


def score_file(
    settings: ScoreSettings, config: EngineConfig, limits: Limits, remote: RemoteScorer | None = None
) -> int:
    """Return the exit status, which is 1 when every line of the output failed."""
    try:
        with ExitStack() as stack:
            return _score(settings, config, limits, remote, stack)
    except OSError as error:
        raise LogitdError(f"{error.filename or settings.destination}: {error.strerror or error}") from None


def _score(
    settings: ScoreSettings, config: EngineConfig, limits: Limits, remote: RemoteScorer | None, stack: ExitStack
) -> int:
    file = stack.enter_context(open_input(settings.file))
    decisive = _DECISIVE | ({"quantization"} if config.quantization else set())  # Stored digests predate this one.
    lines = read_lines(file, config.model_dump_json(include=decisive).encode())
    writer = stack.enter_context(closing(_open_writer(settings, stack)))
    output = settings.destination
    tally = check_output(output, writer.marks(), lines)
    if first := next(lines, None):
        opening = f"Resumed after line {tally.last.number}. " if tally.last else ""
        records = stack.enter_context(closing(_records(chain([first], lines), tally, settings, config, limits, remote)))
        _write(records, writer, tally, os.fstat(file.fileno()).st_size)
    elif writer.cut_at is not None:
        raise StartupError(f"{output} ends in part of a record that the input has no line for; {START_AGAIN}")
    elif tally.last:
        opening = "The output is already complete. "
    else:
        print(f"{settings.file} holds no requests.", file=sys.stderr)
        return 0
    print(f"{opening}Lines: {tally.scored} scored, {tally.failed} failed. Output: {output}", file=sys.stderr)
    return 0 if tally.scored else 1


def _write(records: Iterator[Record], writer: jsonl.Writer | parquet.Writer, tally: Tally, input_bytes: int) -> None:
    position = tally.last.end if tally.last else 0
    with tqdm(total=input_bytes or None, initial=position, unit="B", unit_scale=True, delay=0.01) as bar:
        for record in records:
            tally.add(record.line, record.fingerprint, record.failed)  # First, since Ray's workers may differ.
            writer.write(record.encoded)
            bar.set_postfix_str(f"line {record.line.number}, {tally.failed} failed", refresh=False)
            bar.update(record.line.end - bar.n)


def _records(
    lines: Iterator[Line],
    tally: Tally,
    settings: ScoreSettings,
    config: EngineConfig,
    limits: Limits,
    remote: RemoteScorer | None,
) -> Generator[Record, None, None]:
    if remote:
        yield from remote(lines, config, limits, settings.parquet)
    else:
        from logitd.batch.scorer import Scorer  # Loads torch, which mistakes in the paths need not wait for.

        scorer = Scorer(config, limits, settings.parquet)
        with closing(scorer.engine):
            tally.require(scorer.fingerprint)
            yield from scorer.records(lines)


def _open_writer(settings: ScoreSettings, stack: ExitStack) -> jsonl.Writer | parquet.Writer:
    path = settings.destination
    if path == Path("-"):
        stream = sys.stdout.buffer
        stack.enter_context(redirect_stdout(sys.stderr))  # Libraries print too, Ray above all.
        return jsonl.Writer(stream, None)
    if path.exists() and path.samefile(settings.file):
        raise StartupError("--output is the input file; choose another")
    if settings.parquet:
        path.mkdir(parents=True, exist_ok=True)
        stack.callback(os.close, folder := os.open(path, os.O_RDONLY))
        _lock(folder, path)
        return parquet.Writer(path, settings.part_seconds)
    if path.exists() and not path.is_file():
        return jsonl.Writer(stack.enter_context(path.open("wb")), None)
    path.parent.mkdir(parents=True, exist_ok=True)
    file = stack.enter_context(path.open("a+b"))
    _lock(file.fileno(), path)
    return jsonl.Writer(file, path)


def _lock(descriptor: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(
            f"another `logitd score` is writing {path}; wait for it, or choose another --output"
        ) from None
