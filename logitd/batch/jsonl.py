"""JSON Lines output: one record per input line, appended."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from logitd.batch.records import Mark
from logitd.batch.resume import damaged
from logitd.encoding.document import Document
from logitd.encoding.rows import TokenTable
from logitd.encoding.scoring import score_reply
from logitd.errors import LogitdError, StartupError
from logitd.frontend.scoring import Scoring
from logitd.tokenization.tokenizer import Tokenizer

_START = b'{"line":,"digest":"'  # With the number taken out.
_HEAD = re.compile(rb'\{"line":(\d+),"digest":"(\w+)","system_fingerprint":"(\w+)"')
_TAIL = re.compile(rb'"(?:total_tokens":\d+|(?P<error>code)":(?:null|"\w+"))\}\}\r?\n')
_PIECE_BYTES, _TAIL_BYTES = 1 << 16, 128  # One record can be gigabytes, so it is read in pieces, and not parsed.


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._table = TokenTable(tokenizer.token_strings, tokenizer.token_bytes)

    def result(self, head: dict[str, Any], scoring: Scoring) -> Document:
        reply = score_reply(scoring, self._table)
        del reply["usage"]["prompt_tokens_details"]  # Cache hits differ after a restart, and an output must not.
        return Document(head | reply, suffix=b"\n")

    def error(self, head: dict[str, Any], error: LogitdError) -> Document:
        fault = {"message": str(error), "param": getattr(error, "param", None), "code": getattr(error, "code", None)}
        return Document(head | {"error": fault}, suffix=b"\n")


class Writer:
    def __init__(self, file: BinaryIO, path: Path | None) -> None:
        """`file` is open for appending. Without a `path` it is a stream, which cannot be resumed."""
        self._file = file
        self._path = path
        self.cut_at: int | None = None  # Where a last, unfinished record begins.

    def marks(self) -> Iterator[Mark]:
        """Read these to their end before the first write."""
        if not self._path:
            return
        start, number = self._file.seek(0), 0
        while piece := self._file.readline(_PIECE_BYTES):
            number += 1
            place, head = f"record {number}", _HEAD.match(piece)
            # A kill can cut a record anywhere, even in its head. Any other start is somebody else's data.
            if not (head or _START.startswith(re.sub(rb"(?<=:)\d+", b"", piece[:64], count=1)[: len(_START)])):
                raise StartupError(
                    f"{self._path} holds something other than scores, at its line {number}; "
                    "remove that or choose another --output"
                )
            ending, broken = self._read_rest(piece)
            if not ending.endswith(b"\n"):
                self.cut_at = start
                return
            if broken or not (head and (tail := _TAIL.search(ending))):
                raise damaged(self._path, place, "it is not a whole record")
            yield Mark(int(head[1]), head[2].decode(), head[3].decode(), bool(tail["error"]), place)
            start = self._file.tell()

    def write(self, encoded: Iterable[bytes]) -> None:
        if self.cut_at is not None:  # Only now is it certain that this run continues that output.
            self._file.truncate(self.cut_at)
            self.cut_at = None
        self._file.writelines(encoded)
        self._file.flush()

    def close(self) -> None:
        self._file.flush()

    def _read_rest(self, piece: bytes) -> tuple[bytes, bool]:
        """Return the record's last bytes, and whether it holds a second head, or the zeros that a power cut leaves."""
        window, broken = piece[1:], False
        while True:
            broken = broken or b"\0" in window or b'{"line":' in window  # In a string, the quotes would be escaped.
            if window.endswith(b"\n") or not (piece := self._file.readline(_PIECE_BYTES)):
                return window[-_TAIL_BYTES:], broken
            window = window[-_TAIL_BYTES:] + piece
