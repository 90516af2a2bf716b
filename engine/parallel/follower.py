"""Every process but the first: it loads its share as the leader does, and then repeats the leader's calls."""

import logging
import os
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from logitd.engine.backends.quantization import Rows
from logitd.engine.config import EngineConfig
from logitd.engine.models.checkpoint import Weights, locate
from logitd.engine.models.spec import Order
from logitd.engine.parallel.collectives import NO_ROOM, DeviceGroup, dist
from logitd.engine.parallel.link import Link, encode
from logitd.engine.parallel.places import Torchrun
from logitd.engine.startup import BackendFactory, start
from logitd.errors import LogitdError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BEAT_SECONDS = 0.5


class Follower(DeviceGroup):
    def __init__(self, link: Link, torchrun: Torchrun | None = None) -> None:
        self._link, self._torchrun = link, torchrun
        self._mirrored: list[object] = []
        self._store: object
        self._store_file: str | None = None

    def run(self) -> int:
        """Return the exit status."""
        try:
            with torch.inference_mode():
                start(*self._orders(), self)
                while call := self._link.receive(self._resolve):
                    self._repeat(*call)
            return 0
        except (EOFError, ConnectionError):
            return 1
        except Exception as error:
            if not isinstance(error, LogitdError):
                logger.exception("Process %d has failed.", self.rank)
            with suppress(OSError):
                self._link.send(encode(("failed", str(error) if isinstance(error, LogitdError) else repr(error))))
            return 1

    def leave(self, status: int) -> NoReturn:
        """A usual exit could wait for a stuck device. A leader that was killed has left its folder behind."""
        if self._store_file:
            shutil.rmtree(Path(self._store_file).parent, ignore_errors=True)
        os._exit(status)

    def open(self, device: torch.device) -> None:
        self.exchange(None)
        self._connect(self._store, device, loopback=not self._torchrun)

    def collect(self, value: T) -> list[T]:
        self._link.send(encode(("answer", value)))
        return []

    def exchange(self, value: T) -> list[T]:
        self.collect(value)
        values: list[T] | None = self._link.receive()
        if values is None:  # The leader could not start.
            raise EOFError
        return values

    def mirror(self, target: T) -> T:
        self._wait_at_most(self._timeout)
        self._mirrored.append(target)
        return target

    def _repeat(self, number: int, name: str, arguments: Any, keywords: Any, is_step: bool) -> None:
        method = getattr(self._mirrored[number], name)
        if is_step:  # The gathers keep the processes together, and only the leader reads the result.
            method(*arguments, **keywords)
            return
        try:
            method(*arguments, **keywords)
        except NO_ROOM as error:
            self.collect(error)
        else:
            self.collect(None)

    def _orders(self) -> tuple[EngineConfig, Path, BackendFactory]:
        settings, backend_factory, *place = self._link.receive()
        self.size, self._timeout = settings.tensor_parallel_size, settings.tensor_parallel_timeout
        if torchrun := self._torchrun:
            self.rank, self.neighbours, self._store = torchrun.rank, torchrun.neighbours, torchrun.store
            folder = locate(settings.model, settings.revision, weights=settings.load_format != "dummy")
            if settings.device == "cuda":
                settings = settings.model_copy(update={"device": f"cuda:{torchrun.local_rank}"})
        else:
            self.rank, folder, self._store_file = place
            self.neighbours, self._store = self.size, dist.FileStore(self._store_file, -1)
        return settings, folder, backend_factory

    def _resolve(self, reference: Any) -> object:
        kind, number, *names = reference
        return self._mirrored[number] if kind == "mirrored" else _Borrowed(self._link, number, *names)

    def _lost(self, error: Exception) -> Exception:
        time.sleep(2 * _BEAT_SECONDS)  # If another process has died, the leader should hear of that first.
        return LogitdError(f"it lost the others: {error}")


class _Borrowed(Weights):
    """New weights that the leader has staged. Only the rows that this process holds are sent."""

    def __init__(self, link: Link, number: int, names: list[str]) -> None:
        self._link, self._number, self._names = link, number, dict.fromkeys(names)

    def rows(self, name: str, order: Order) -> Rows:
        if name not in self._names:
            raise KeyError(name)
        self._link.send(encode(("read", self._number, name, order)))
        rows: Rows = self._link.receive()
        return rows

    def __getitem__(self, name: str) -> Rows:
        return self.rows(name, None)


def follow(link: Link, torchrun: Torchrun | None = None) -> NoReturn:
    """Be a follower for as long as the leader lives."""
    follower = Follower(link, torchrun)

    def beat() -> None:
        with suppress(OSError):
            while True:
                link.send(encode("alive"))
                time.sleep(_BEAT_SECONDS)
        time.sleep(2 * _BEAT_SECONDS)  # The leader's last message may be a farewell.
        follower.leave(1)

    for number in (signal.SIGINT, signal.SIGTERM):  # A supervisor sends these to all, and the leader then drains.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=beat, name="logitd-beat", daemon=True).start()
    follower.leave(follower.run())


if __name__ == "__main__":
    follow(Link(socket.socket(fileno=int(sys.argv[1]))))
