"""A request body that is a safetensors file. It goes to a temporary folder as it arrives, so it is never held whole."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from pathlib import Path

from logitd.server.failures import HttpError
from logitd.server.settings import MIB

SIGNATURE_BYTES = 9
_WRITTEN_AT_ONCE = 4 * MIB


def is_safetensors(start: bytes) -> bool:
    """Such a file opens with its header's size in eight bytes, and then the header. No JSON text does."""
    return start[4:SIGNATURE_BYTES] == b"\0\0\0\0{"


def refuse_pickle(start: bytes) -> None:
    """For a body that is not safetensors. torch.save writes a zip archive, or in its old form a bare pickle."""
    if start.startswith((b"PK\x03\x04", b"\x80")):
        raise HttpError(400, "the body is a file of torch.save, which logitd never loads; send a safetensors file")


class Upload:
    def __init__(self, most_bytes: int, pool: Executor) -> None:
        self._most_bytes, self._pool = most_bytes, pool
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    async def save(self, start: bytes, rest: AsyncIterator[bytes]) -> Path:
        """Return the file, which is alone in its folder."""
        loop, pending, size = asyncio.get_running_loop(), [start], len(start)
        try:
            self._folder = tempfile.TemporaryDirectory(prefix="logitd-")
            with (path := Path(self._folder.name, "model.safetensors")).open("wb") as file:
                async for piece in rest:
                    pending.append(piece)
                    if (size := size + len(piece)) > self._most_bytes:
                        message = f"the body is larger than {self._most_bytes // MIB} MiB, which is beyond this model"
                        raise HttpError(413, message, code="body_too_large")
                    if size - file.tell() >= _WRITTEN_AT_ONCE:
                        await loop.run_in_executor(self._pool, file.writelines, pending)
                        pending = []
                file.writelines(pending)
        except OSError as error:
            raise HttpError(507, f"the body cannot be kept in TMPDIR: {error.strerror}", code="no_space") from None
        return path

    def discard(self) -> None:
        if self._folder:
            self._pool.submit(self._folder.cleanup)
