"""The first process's side: it has the others repeat its calls, and watches them."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

import torch

from logitd.engine.config import EngineConfig
from logitd.engine.models.checkpoint import Staged, read_rows
from logitd.engine.parallel.collectives import NO_ROOM, DeviceGroup, dist
from logitd.engine.parallel.link import Link, encode
from logitd.engine.parallel.places import Children, Torchrun
from logitd.errors import EngineError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TICK = 0.25  # Seconds. Time is counted in these, so that none passes while this process is suspended.
_VERDICT_SECONDS = 2  # How long a broken connection waits for its explanation.
_ABORT_SECONDS = 5  # How long closing waits for NCCL or gloo to let go.
_STUCK = "the processes have been stuck in one step"
_OUT_OF_STEP = "one process has run out of room, and the others have waited"


class Leader(DeviceGroup):
    """A failure ends the whole group: a process that has missed a call can never be in step again."""

    def __init__(
        self, settings: EngineConfig, folder: Path, backend_factory: object, on_failure: Callable[[Exception], object]
    ) -> None:
        """`on_failure` may be called from any thread, with what `check` raises from then on."""
        self.size = self.neighbours = settings.tensor_parallel_size
        self._settings, self._folder, self._backend_factory = settings, folder, backend_factory
        self._on_failure = on_failure
        self._thread = threading.current_thread()
        self._children: Children | None = None
        self._links: list[Link] = []
        self._answers: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(1, self.size)]
        self._mirrored = 0
        self._lent: list[Staged] = []  # What followers may read from during the current call.
        self._now = 0.0
        self._since: dict[str, float] = {}  # What must not go on for too long, and when it began.
        self._cause: str | None = None
        self._ending, self._ended = threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="logitd-watcher", daemon=True)
        self._to_abort: SimpleQueue[Any] = SimpleQueue()

    def open(self, device: torch.device) -> None:
        # Only this process has the draft model. The others see its guesses as rows.
        settings = self._settings.model_copy(update={"speculative_model": "none", "device": device.type})
        if Torchrun.offered:
            torchrun = Torchrun()
            self._links, self.neighbours, store = torchrun.accept(self.size), torchrun.neighbours, torchrun.store
            self._tell((settings, self._backend_factory))
        else:
            children = self._children = Children(self.size, device)
            self._links, store = children.links, dist.FileStore(children.store_file, -1)
            for rank, link in enumerate(self._links, 1):
                own = settings.model_copy(update={"device": children.devices[rank]})
                link.send(encode((own, self._backend_factory, rank, self._folder, children.store_file)))
        self._watcher.start()
        for rank in range(1, self.size):
            threading.Thread(target=self._listen, args=(rank,), name="logitd-listener", daemon=True).start()
        self.exchange(None)  # Unlike connecting, this notices a process that could not start.
        self._connect(store, device, loopback=not Torchrun.offered)

    def collect(self, value: T) -> list[T]:
        values = [value]
        while len(values) < self.size:
            self.check()
            with suppress(Empty):
                values.append(self._answers[len(values) - 1].get(timeout=_TICK))
        return values

    def exchange(self, value: T) -> list[T]:
        self._tell(values := self.collect(value))
        return values

    def mirror(self, target: T) -> T:
        self._wait_at_most(self._settings.tensor_parallel_timeout)
        self._mirrored += 1
        return cast(T, _Mirror(self, self._mirrored - 1, target))

    def check(self) -> None:
        if self._cause:
            raise EngineError(self._cause)

    def close(self) -> None:
        self._end(None)
        if self._watcher.is_alive():
            self._watcher.join(_ABORT_SECONDS)
        self._devices = None  # That closes its ports.

    def call(self, number: int, method: Callable[..., Any], name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Other threads never touch the device, so their calls stay here."""
        if threading.current_thread() is not self._thread:
            return method(*arguments, **keywords)
        is_step = name == "launch"
        own = partial(method, *map(_own, arguments), **{key: _own(value) for key, value in keywords.items()})
        with self._ending_on_errors():
            if is_step:
                with self._timed_step():
                    self._tell((number, name, arguments, keywords, True))
                    return partial(self._read_step, own())
            self._tell((number, name, arguments, keywords, False))
            result, lack = None, None
            try:
                result = own()
            except NO_ROOM as error:
                lack = self._note_lack(error)
            lacks = [error for error in self.collect(lack) if error]
            self._since.pop(_OUT_OF_STEP, None)
            self._lent.clear()
        if lacks:
            raise lacks[0]
        return result

    def _note_lack(self, error: Exception) -> Exception:
        """If the call has gathers, the others will now never finish it."""
        self._since.setdefault(_OUT_OF_STEP, self._now)
        return error

    def _read_step(self, read: Callable[[], T]) -> T:
        try:
            with self._timed_step():
                return read()
        finally:
            self.check()  # Once NCCL is aborted, a card runs on with whatever its buffers hold.

    @contextmanager
    def _ending_on_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._cause:
                logger.exception("Process 0 has failed.")
            self._end(f"process 0 of {self.size} failed: {error!r}")
            raise EngineError(self._cause) from error

    @contextmanager
    def _timed_step(self) -> Iterator[None]:
        self._since[_STUCK] = self._now + 1  # A silent process also holds a step up, and is the better explanation.
        try:
            yield
        finally:
            del self._since[_STUCK]

    def _tell(self, message: object) -> None:
        self.check()
        data = encode(message, self._refer)
        try:
            for link in self._links:
                link.send(data)
        except OSError as error:
            raise self._lost(error) from error

    def _refer(self, value: object) -> object:
        if isinstance(value, Staged):
            self._lent.append(value)
            return "staged", len(self._lent) - 1, list(value)
        return ("mirrored", value.mirror_number) if isinstance(value, _Mirror) else None

    def _listen(self, rank: int) -> None:
        link, who = self._links[rank - 1], f"process {rank} of {self.size}"
        try:
            while True:
                match link.receive():
                    case "answer", value:
                        self._answers[rank - 1].put(self._note_lack(value) if isinstance(value, NO_ROOM) else value)
                    case "read", number, name, order:
                        link.send(encode(read_rows(self._lent[number], name, order)))
                    case "failed", why:
                        self._end(f"{who} failed: {why}")
                    case "alive":
                        self._since[f"{who} has given no sign of life"] = self._now
        except (EOFError, OSError):
            if not self._ended.is_set():
                self._end(f"{who} {self._children.ending_of(rank) if self._children else 'closed its connection'}")
        except Exception as error:
            self._end(f"{who} could not be answered: {error!r}")

    def _watch(self) -> None:
        """Count the time until the group ends, and then abort its collectives.

        NCCL's abort returns only once every CUDA graph that uses it is gone, and an error's traceback can keep those
        alive. So it runs on this thread, which nothing has to wait for.
        """
        limit = self._settings.tensor_parallel_timeout
        while not self._ended.wait(_TICK):
            self._now += _TICK
            for what, began in self._since.copy().items():
                if self._now - began > limit:
                    self._end(f"{what} for {limit:g} s (--tensor-parallel-timeout)")
        if devices := self._to_abort.get():
            devices.abort()

    def _lost(self, error: Exception) -> Exception:
        self._ended.wait(_VERDICT_SECONDS)
        self._end(f"process 0 of {self.size} lost the others: {error}")
        return EngineError(self._cause)

    def _end(self, cause: str | None) -> None:
        """Only the first call counts."""
        with self._ending:
            if self._ended.is_set():
                return
            self._cause = cause
            self._ended.set()
            if cause:
                self._on_failure(EngineError(cause))
            for link in self._links:
                if not (cause or self._children):
                    with suppress(OSError):
                        link.send(encode(None))  # So that torchrun sees a clean exit.
                link.close()
            if self._children:
                self._children.end()
            self._to_abort.put(self._devices)


class _Mirror:
    """Stands for an object that every process has. Its methods run in all of them, and give this one's result."""

    def __init__(self, leader: Leader, number: int, target: object) -> None:
        self.mirror_leader, self.mirror_number, self.mirror_target = leader, number, target

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.mirror_target, name)
        return partial(self.mirror_leader.call, self.mirror_number, value, name) if callable(value) else value


def _own(value: object) -> object:
    return value.mirror_target if isinstance(value, _Mirror) else value
