"""The engine's one thread, and the calls that other threads make to it."""

import ctypes
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

import torch

from logitd.engine.config import EngineConfig
from logitd.engine.key_offsets import measure_key_offsets
from logitd.engine.models.checkpoint import locate
from logitd.engine.models.loading import stage_update
from logitd.engine.plan import Plan
from logitd.engine.scheduling.scheduler import Scheduler
from logitd.engine.startup import BackendFactory, exercise, start, tuned_backend
from logitd.engine.task import EngineStats, Task, Update
from logitd.errors import EngineError

logger = logging.getLogger(__name__)

Action = Callable[[], object]


class Engine:
    """Every method may be called from any thread. All state below them belongs to the engine's thread."""

    def __init__(self, config: EngineConfig, backend_factory: BackendFactory = tuned_backend) -> None:
        self.config = config
        self.folder = locate(config.model, config.revision, weights=config.load_format != "dummy")
        self.failure: Exception | None = None
        self._backend_factory = backend_factory
        self._inbox: SimpleQueue[Action] = SimpleQueue()
        self._inbox_lock = threading.Lock()  # Nothing may enter the inbox once the thread has emptied it for good.
        self._stopped = False
        self._paused = False  # New tasks are held back.
        self._frozen = False  # Running tasks stand still as well.
        self._held_back: list[list[Task]] = []
        self._when_quiet: deque[tuple[Action, Future[None]]] = deque()
        self._in_flight: deque[tuple[Plan, Action]] = deque()
        self._step_began: float | None = None
        # Loading happens on the engine's thread too, because thread pools and the current device are per thread.
        self._loading = True
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, args=(ready,), name="logitd-engine", daemon=True)
        self._thread.start()
        try:
            ready.result()
        except BaseException:
            self._abandon_start()
            raise

    @property
    def weight_version(self) -> int:
        return self._scheduler.weight_version

    def stats(self) -> EngineStats:
        return self._stats

    def stalled_for(self) -> float:
        """Seconds spent in the current step; 0 between steps."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def submit(self, tasks: list[Task]) -> None:
        self._post(partial(self._held_back.append, tasks))

    def abort(self, tasks: list[Task]) -> None:
        with suppress(EngineError):
            self._post(partial(self._abort, tasks))

    def pause(self, mode: Literal["abort", "wait", "keep"] = "abort") -> None:
        """Hold new tasks back. The others are aborted, waited for, or kept where they stand."""

        def begin() -> None:
            self._admit()
            self._paused, self._frozen = True, mode == "keep"
            if mode == "abort":
                self._scheduler.abort(self._scheduler.tasks)

        self._call(begin, when_quiet=lambda: None)

    def resume(self) -> None:
        def end() -> None:
            self._paused = self._frozen = False

        self._call(end)

    def reset_prefix_cache(self) -> None:
        self._call(lambda: self._scheduler.tree.evict(self._scheduler.tree.capacity))

    def update_weights(self, source: str | Path | Mapping[str, torch.Tensor]) -> None:
        """Replace all weights or none. Unless paused with "keep", this waits for the tasks already submitted."""
        with self._inbox_lock:
            if self._stopped:
                raise self._stop_error()
            model, dtype = self._model, self._runner.backend.dtype
        weights, record = stage_update(model, source, dtype)

        def load() -> None:
            self._scheduler.restart()
            model.load(weights)
            self._scheduler.weight_version += 1
            measure_key_offsets(model, self._runner.layers, self._runner.backend)
            self.fingerprint = self._fingerprint(record.digest)

        self._call(self._admit, when_quiet=load)

    def close(self) -> None:
        """Fail what is unfinished, and stop the thread."""
        with suppress(EngineError):
            self._post(partial(setattr, self, "_stopped", True))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _abandon_start(self) -> None:
        """Ctrl-C reaches only the main thread. Pass it on, or the load would go on and keep its memory for good."""
        with self._inbox_lock:
            if self._loading:
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))
        self.close()

    def _post(self, action: Action) -> None:
        with self._inbox_lock:
            if self._stopped:
                raise self._stop_error()
            self._inbox.put(action)

    def _call(self, now: Action, when_quiet: Action | None = None) -> None:
        """Run `now` between two steps, and then `when_quiet` as soon as no task is making progress."""
        done: Future[None] = Future()

        def begin() -> None:
            if not self._stopped:
                now()
            if when_quiet or self._stopped:
                self._when_quiet.append((when_quiet or now, done))
            else:
                self._publish()
                done.set_result(None)

        self._post(begin)
        done.result()

    def _main(self, ready: Future[None]) -> None:
        with torch.inference_mode():
            try:
                try:
                    self._load()
                finally:
                    with self._inbox_lock:
                        self._loading = False
            except BaseException as error:
                ready.set_exception(error)
                return
            ready.set_result(None)
            try:
                while not self._stopped:
                    self._turn()
            except Exception as error:
                logger.critical("The engine has stopped.", exc_info=error)
                self.failure = error
            finally:
                self._shut_down()

    def _load(self) -> None:
        self._model, record, self._runner, capacity = start(self.config, self.folder, self._backend_factory)
        self._scheduler = Scheduler(capacity, prefix_caching=self.config.enable_prefix_caching)
        self.vocab_size, self.max_model_len = capacity.vocab_size, capacity.max_model_len
        self.fingerprint = self._fingerprint(record.digest)
        self._publish()

    def _turn(self) -> None:
        quiet = not self._in_flight and (self._frozen or self._scheduler.idle)
        if quiet and self._when_quiet:
            action, done = self._when_quiet[0]
            action()
            self._when_quiet.popleft()
            self._publish()
            done.set_result(None)
        elif quiet:
            self._inbox.get()()
        while not (self._inbox.empty() or self._stopped):
            self._inbox.get()()
        self._admit()
        self._step_began = time.monotonic()
        self._step()
        self._step_began = None
        self._publish()

    def _admit(self) -> None:
        if not (self._paused or self._when_quiet):
            while self._held_back:
                self._scheduler.add(self._held_back.pop(0))

    def _abort(self, tasks: list[Task]) -> None:
        self._scheduler.abort(tasks)
        unwanted = set(tasks)
        for group in self._held_back:
            self._scheduler.updates += [Update(task, None, b"", "abort") for task in group if task in unwanted]
        remaining = ([task for task in group if task not in unwanted] for group in self._held_back)
        self._held_back[:] = [group for group in remaining if group]

    def _step(self) -> None:
        scheduler, in_flight = self._scheduler, self._in_flight
        plan = None if self._frozen or scheduler.idle else scheduler.plan()
        # With overlap, the newest step stays unread until the next one has been launched.
        unread = 1 if plan and self._runner.backend.overlap and not scheduler.needs_results else 0
        try:
            if plan:
                in_flight.append((plan, self._runner.launch(plan)))
            while len(in_flight) > unread:
                in_flight[0][1]()
                scheduler.commit(in_flight.popleft()[0])
        except Exception as error:
            logger.error("A step failed; its requests are tried again one at a time.", exc_info=error)
            failed = [earlier for earlier, _ in in_flight] + ([plan] if plan else [])
            in_flight.clear()
            exercise(self._runner, self._model, 1)  # If even this fails, the device is broken and the engine stops.
            scheduler.recover(failed, error)

    def _publish(self) -> None:
        """Refresh the statistics, then wake each consumer once."""
        updates, self._scheduler.updates = self._scheduler.updates, []
        self._stats = self._scheduler.stats(sum(map(len, self._held_back)))
        batches: defaultdict[Callable[[list[Update]], None], list[Update]] = defaultdict(list)
        for update in updates:
            batches[update.task.deliver].append(update)
        for deliver, batch in batches.items():
            try:
                deliver(batch)
            except Exception:
                logger.exception("A consumer refused its results, so its tasks are aborted.")
                self.abort([update.task for update in batch if not update.finish_reason])

    def _shut_down(self) -> None:
        with self._inbox_lock:
            self._stopped = True
        while not self._inbox.empty():
            with suppress(Exception):
                self._inbox.get()()
        error = self._stop_error()
        for task in self._scheduler.tasks + [task for group in self._held_back for task in group]:
            task.error = error
            self._scheduler.updates.append(Update(task, None, b"", "error"))
        self._publish()
        for _, done in self._when_quiet:
            done.set_exception(error)
        # Free the device's memory, though the caller may keep this object.
        self._in_flight.clear()
        del self._model, self._runner

    def _stop_error(self) -> EngineError:
        return EngineError("The engine has failed." if self.failure else "The engine is closed.")

    def _fingerprint(self, weights: str) -> str:
        """Covers what decides a result's bits: the release, the weights, the kind of device and the precision."""
        backend, release = self._runner.backend, "source"
        with suppress(PackageNotFoundError):
            release = version("logitd")
        precision = backend.arithmetic
        device = torch.cuda.get_device_name() if backend.device.type == "cuda" else "cpu"
        parts = (release, self.config.load_format, weights, device, precision)
        return "fp_" + blake2b(repr(parts).encode(), digest_size=6).hexdigest()
