"""One run of `logitd score`: find where the output ends, and go on from there."""

import fcntl
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, redirect_stdout
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from logitd.batch import jsonl, parquet
from logitd.batch.lines import open_input, read_lines
from logitd.batch.records import Line, Record
from logitd.batch.settings import ScoreSettings
from logitd.engine.config import EngineConfig
from logitd.engine.frontend.limits import Limits
from logitd.errors import LogitdError, StartupError

# The settings that change a result. The others may differ between a run and its resumption.
_DECISIVE = {"model", "revision", "load_format", "dtype", "chat_template", "trust_special_tokens"}


def score_file(settings: ScoreSettings, config: EngineConfig, limits: Limits) -> int:
    """Return the exit status, which is 1 when every line failed."""
    try:
        with ExitStack() as stack:
            return _score(settings, config, limits, stack)
    except OSError as error:
        raise LogitdError(f"{error.filename or settings.destination}: {error.strerror or error}") from None


def _score(settings: ScoreSettings, config: EngineConfig, limits: Limits, stack: ExitStack) -> int:
    file = stack.enter_context(open_input(settings.file))
    lines = read_lines(file, config.model_dump_json(include=_DECISIVE).encode())
    writer = stack.enter_context(closing(_open_writer(settings, stack)))
    output, mark, position = settings.destination, writer.mark, 0
    advice = "remove it to start again, or choose another --output"
    if mark:
        last = next((line for line in lines if line.number >= mark.number), None)
        if last is None or last.digest != mark.digest:
            raise StartupError(f"{output} was made from another input, model or settings; {advice}")
        position = last.end
    if (first := next(lines, None)) is None:
        print(f"{output} is already complete." if mark else f"{settings.file} holds no requests.", file=sys.stderr)
        return 0

    records = stack.enter_context(closing(_records(chain([first], lines), settings, config, limits)))
    total, scored, failed = os.fstat(file.fileno()).st_size or None, 0, 0
    with tqdm(total=total, initial=position, unit="B", unit_scale=True, delay=0.01) as bar:
        for record in records:
            if mark and record.fingerprint != mark.fingerprint:
                raise StartupError(f"{output} was made with other weights, or on another device or release; {advice}")
            writer.write(record.encoded)
            scored, failed = scored + (not record.failed), failed + record.failed
            bar.set_postfix_str(f"line {record.line.number}, {failed} failed", refresh=False)
            bar.update(record.line.end - bar.n)
    resumed = f" after line {mark.number}" if mark else ""
    print(f"Lines{resumed}: {scored} scored, {failed} failed. Output: {output}", file=sys.stderr)
    return 0 if scored or mark else 1


def _records(
    lines: Iterator[Line], settings: ScoreSettings, config: EngineConfig, limits: Limits
) -> Generator[Record, None, None]:
    if settings.ray_workers:
        from logitd.cluster.data import score_on_ray

        yield from score_on_ray(lines, settings.ray_workers, config, limits, settings.parquet)
    else:
        from logitd.batch.scorer import Scorer  # Loads torch, which mistakes in the paths need not wait for.

        scorer = Scorer(config, limits, settings.parquet)
        with closing(scorer.engine):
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
