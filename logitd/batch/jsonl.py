"""JSON Lines output: one record per input line, appended."""

import mmap
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from logitd.batch.records import Mark
from logitd.engine.frontend.scoring import Scoring
from logitd.errors import LogitdError, StartupError
from logitd.server.encoding.document import Document
from logitd.server.encoding.rows import TokenTable
from logitd.server.encoding.scoring import score_reply
from logitd.tokenization.tokenizer import Tokenizer

_START = b'{"line":,"digest":"'  # With the number taken out.
_HEAD = re.compile(rb'\{"line":(\d+),"digest":"(\w+)","system_fingerprint":"(\w+)"')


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
        self._whole_bytes: int | None = None
        self.mark = self._find_mark(path) if path and path.stat().st_size else None

    def write(self, encoded: Iterable[bytes]) -> None:
        if self._whole_bytes is not None:  # Only now is it certain that this run continues that output.
            self._file.truncate(self._whole_bytes)
            self._whole_bytes = None
        self._file.writelines(encoded)
        self._file.flush()

    def close(self) -> None:
        self._file.flush()

    def _find_mark(self, path: Path) -> Mark | None:
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            end = data.rfind(b"\n") + 1
            last = _HEAD.match(data, data.rfind(b"\n", 0, end - 1) + 1) if end else None
            # A kill can cut a record anywhere. Any other ending is somebody else's data.
            cut = re.sub(rb"(?<=:)\d+", b"", data[end : end + 64], count=1)[: len(_START)]
            if (end and not last) or not _START.startswith(cut):
                raise StartupError(f"{path} holds something other than scores; remove it or choose another --output")
            self._whole_bytes = end
            return Mark(int(last[1]), last[2].decode(), last[3].decode()) if last else None
