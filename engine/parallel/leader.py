"""The first process's side: it has the others repeat its calls, and watches them."""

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
from logitd.engine.parallel.collectives import DeviceGroup, dist
from logitd.engine.parallel.link import Link, encode
from logitd.engine.parallel.places import Children, Torchrun
from logitd.errors import EngineError

T = TypeVar("T")

_TICK = 0.25  # Seconds. Time is counted in these, so that none passes while this process is suspended.
_VERDICT_SECONDS = 2  # How long a broken connection waits for its explanation.


class Leader(DeviceGroup):
    """Any failure ends the whole group: a process that has missed a call can never be in step again."""

    def __init__(self, settings: EngineConfig, folder: Path, backend_factory: object, wake: Callable[[], object]):
        """`wake` is called from another thread once `check` raises."""
        self.size = self.neighbours = settings.tensor_parallel_size
        self._settings, self._folder, self._backend_factory, self._wake = settings, folder, backend_factory, wake
        self._thread = threading.current_thread()
        self._children: Children | None = None
        self._links: list[Link] = []
        self._answers: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(1, self.size)]
        self._mirrored = 0
        self._lent: list[Staged] = []  # What followers may read from during the current call.
        self._now = 0.0
        self._since: dict[str, float] = {}  # What must not go on for too long, and when it began.
        self._stuck = f"the {self.size} processes have been stuck in one step"
        self._cause: str | None = None
        self._ending, self._ended = threading.Lock(), threading.Event()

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
        threading.Thread(target=self._count_time, name="logitd-clock", daemon=True).start()
        for rank in range(1, self.size):
            threading.Thread(target=self._listen, args=(rank,), name="logitd-listener", daemon=True).start()
        self.exchange(None)  # Unlike connecting, this notices a process that could not start.
        self._connect(store, device, loopback=not Torchrun.offered)

    def exchange(self, value: T) -> list[T]:
        self._tell(values := [value, *self._hear()])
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

    def call(self, number: int, method: Callable[..., Any], name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Other threads never touch the device, so their calls stay here."""
        if threading.current_thread() is not self._thread:
            return method(*arguments, **keywords)
        is_step = name == "launch"
        with self._timed(is_step):
            try:
                self._tell((number, name, arguments, keywords, not is_step))
                result = method(*map(_own, arguments), **{key: _own(value) for key, value in keywords.items()})
                if not is_step:
                    self._hear()
            except Exception as error:
                self._end(f"process 0 of {self.size} failed: {error!r}")
                raise EngineError(self._cause) from error
            finally:
                self._lent.clear()
        return partial(self._collect, result) if is_step else result

    def _collect(self, collect: Callable[[], T]) -> T:
        try:
            with self._timed(True):
                return collect()
        finally:
            self.check()  # Once NCCL is aborted, a card runs on with whatever its buffers hold.

    @contextmanager
    def _timed(self, is_step: bool) -> Iterator[None]:
        if is_step:
            self._since[self._stuck] = self._now
        try:
            yield
        finally:
            self._since.pop(self._stuck, None)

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

    def _hear(self) -> list[Any]:
        """Every follower's next answer."""
        answers: list[Any] = []
        while len(answers) < len(self._answers):
            self.check()
            with suppress(Empty):
                answers.append(self._answers[len(answers)].get(timeout=_TICK))
        return answers

    def _listen(self, rank: int) -> None:
        link, who = self._links[rank - 1], f"process {rank} of {self.size}"
        try:
            while True:
                match link.receive():
                    case "answer", value:
                        self._answers[rank - 1].put(value)
                    case "read", number, name, order:
                        link.send(encode(read_rows(self._lent[number], name, order)))
                    case "failed", why:
                        self._end(f"{who} failed: {why}")
                self._since[f"{who} has given no sign of life"] = self._now
        except (EOFError, OSError):
            if not self._ended.is_set():
                self._end(f"{who} {self._children.ending_of(rank) if self._children else 'closed its connection'}")
        except Exception as error:
            self._end(f"{who} could not be answered: {error!r}")

    def _count_time(self) -> None:
        limit = self._settings.tensor_parallel_timeout
        while not self._ended.wait(_TICK):
            self._now += _TICK
            for what, began in self._since.copy().items():
                # A silent process also holds the step up, and is the better explanation.
                if self._now - began > limit + (1 if what == self._stuck else 0):
                    self._end(f"{what} for {limit:g} s (--tensor-parallel-timeout)")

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
                self._wake()
            for link in self._links:
                if not (cause or self._children):
                    with suppress(OSError):
                        link.send(encode(None))  # So that torchrun sees a clean exit.
                link.close()
            if self._children:
                self._children.end()
            if self._devices:
                self._devices.abort()


class _Mirror:
    """Stands for an object that every process has. Its methods run in all of them, and give this one's result."""

    def __init__(self, leader: Leader, number: int, target: object) -> None:
        self.mirror_leader, self.mirror_number, self.mirror_target = leader, number, target

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.mirror_target, name)
        return partial(self.mirror_leader.call, self.mirror_number, value, name) if callable(value) else value


def _own(value: object) -> object:
    return value.mirror_target if isinstance(value, _Mirror) else value
