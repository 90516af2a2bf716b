"""The one writer: picks the form by the output's name, and holds the output for one run."""

import fcntl
import os
import sys
from contextlib import ExitStack, closing, redirect_stdout, suppress
from pathlib import Path

from logitd.batch.reading.opening import STANDARD_STREAM
from logitd.batch.records import Layout
from logitd.batch.writing.delimited import CsvWriter, TsvWriter
from logitd.batch.writing.jsonl import JsonlWriter
from logitd.batch.writing.parquet import ParquetWriter
from logitd.errors import StartupError

Writer = JsonlWriter | CsvWriter | ParquetWriter

_FORMS: dict[str, type[Writer]] = {".csv": CsvWriter, ".tsv": TsvWriter, ".parquet": ParquetWriter}
_MISLEADING = {".gz", ".zip", ".zst", ".xls", ".xlsx", ".html"}  # JSON Lines under such a name would not open.


def form_of(path: Path) -> type[Writer]:
    if (suffix := path.suffix.lower()) in _MISLEADING:
        raise StartupError(f"--output cannot be {suffix}; end its name in .jsonl, .csv, .tsv or .parquet")
    return _FORMS.get(suffix, JsonlWriter)


def open_writer(path: Path, layout: Layout, part_seconds: float, stack: ExitStack) -> Writer:
    """An output that this run makes, and never writes to, is removed again."""
    form, is_new = form_of(path), not path.exists()
    if path == STANDARD_STREAM:
        stream = sys.stdout.buffer
        stack.enter_context(redirect_stdout(sys.stderr))  # Libraries print too, Ray above all.
        return JsonlWriter(stream, None, layout)
    if issubclass(form, ParquetWriter):
        if path.is_file():
            raise StartupError(
                f"{path} is a file, but Parquet is written as a folder of parts; choose another --output"
            )
        path.mkdir(parents=True, exist_ok=True)
        stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        writer: Writer = form(path, layout, part_seconds)
    elif is_new or path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = (file := stack.enter_context(path.open("a+b"))).fileno()
        writer = form(file, path, layout)
    else:
        return form(stack.enter_context(path.open("wb")), None, layout)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(f"another logitd is writing {path}; wait for it, or choose another --output") from None
    if is_new:
        stack.callback(_remove_if_empty, path)
    return stack.enter_context(closing(writer))


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        elif not path.stat().st_size:
            path.unlink()
