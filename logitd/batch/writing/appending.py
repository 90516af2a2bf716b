"""What JSON Lines and CSV share: one file, to which whole records are appended."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from logitd.batch.records import Layout


class Appender:
    def __init__(self, file: BinaryIO, path: Path | None, layout: Layout) -> None:
        """`file` is open for appending. Without a `path` it is a stream, which cannot be resumed."""
        self._file, self._path, self._layout = file, path, layout
        self.cut_at: int | None = None  # Where a last, unfinished record begins.

    def write(self, encoded: Iterable[bytes]) -> None:
        if self.cut_at is not None:  # Only now is it certain that this run continues that output.
            self._file.truncate(self.cut_at)
            self.cut_at = None
        self._file.writelines(encoded)
        self._file.flush()

    def close(self) -> None:
        self._file.flush()
