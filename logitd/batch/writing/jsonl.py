"""JSON Lines output: one record per input row, which begins with the row's number, digest and fingerprint."""

import re
from collections.abc import Iterable, Iterator

import orjson

from logitd.batch.records import Layout, Mark, Values, to_json
from logitd.batch.writing.appending import Appender
from logitd.batch.writing.resume import damaged, foreign
from logitd.encoding.document import Document

_REPLY_HEAD = re.compile(rb'\{"line":(\d+),"digest":"(\w+)","system_fingerprint":"(\w+)"')
_REPLY_TAIL = re.compile(rb'"(?:total_tokens":\d+|(?P<error>code)":(?:null|"\w+"))\}\}\r?\n')
_PIECE_BYTES, _TAIL_BYTES = 1 << 16, 128  # A reply can be gigabytes, so it is read in pieces, and not parsed.


class JsonlWriter(Appender):
    @staticmethod
    def encode(layout: Layout, results: list[Values]) -> Iterable[bytes]:
        [values] = results
        return Document(values, suffix=b"\n") if layout.requests else [to_json(values) + b"\n"]

    def marks(self) -> Iterator[Mark]:
        """Read these to their end before the first write."""
        if not self._path:
            return
        names = self._layout.names
        opening = f'{{"{names[self._layout.unit]}":,"{names["digest"]}":"'.encode()  # With the number taken out.
        read_rest = self._reply if self._layout.requests else self._row
        start, number = self._file.seek(0), 0
        while piece := self._file.readline(_PIECE_BYTES):
            number += 1
            # A kill can cut a record anywhere, even in its head. Any other start is somebody else's data.
            if not opening.startswith(re.sub(rb"(?<=:)\d+", b"", piece[:256], count=1)[: len(opening)]):
                raise foreign(self._path, f", at its line {number}")
            ending, mark = read_rest(piece, place := f"record {number}")
            if not ending.endswith(b"\n"):
                self.cut_at = start
                return
            if not mark:
                raise damaged(self._path, place, "it is not a whole record")
            yield mark
            start = self._file.tell()

    def _row(self, piece: bytes, place: str) -> tuple[bytes, Mark | None]:
        record = piece if piece.endswith(b"\n") else piece + self._file.readline()
        try:
            return record, self._layout.mark(orjson.loads(record), place)
        except orjson.JSONDecodeError:
            return record, None

    def _reply(self, piece: bytes, place: str) -> tuple[bytes, Mark | None]:
        """It is broken if it holds a second head, or the zeros that a power cut leaves."""
        head, window, broken = _REPLY_HEAD.match(piece), piece[1:], False
        while True:
            broken = broken or b"\0" in window or b'{"line":' in window  # In a string, the quotes would be escaped.
            if window.endswith(b"\n") or not (piece := self._file.readline(_PIECE_BYTES)):
                break
            window = window[-_TAIL_BYTES:] + piece
        if broken or not (head and (tail := _REPLY_TAIL.search(window[-_TAIL_BYTES:]))):
            return window, None
        return window, Mark(int(head[1]), head[2].decode(), head[3].decode(), bool(tail["error"]), {}, place)
