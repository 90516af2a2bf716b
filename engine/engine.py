"""The engine's one thread, and the calls that other threads make to it."""

import ctypes
import dataclasses
import logging
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Literal, TypeVar

import torch

from logitd.engine.adapters import ServedAdapters
from logitd.engine.config import EngineConfig
from logitd.engine.devices import choose_device
from logitd.engine.models.group import ALONE
from logitd.engine.models.peft import AdapterSource
from logitd.engine.origin import find_origin
from logitd.engine.parallel.leader import Leader
from logitd.engine.request import DEFAULT_ADAPTER, Request
from logitd.engine.scheduling.scheduler import Scheduler
from logitd.engine.scheduling.step_builder import Ledger
from logitd.engine.sleep import TAGS, Sleep, Tag
from logitd.engine.startup import BackendFactory, exercise, start, tuned_backend
from logitd.engine.step import NO_PLACES, Step, StepResult
from logitd.engine.updates import EngineStats, Update, WeightsId
from logitd.engine.weights import WeightChange, WeightSource
from logitd.errors import (
    EngineError,
    InvalidRequestError,
    LogitdError,
    StartupError,
    UnavailableError,
    UnknownModelError,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")
Action = Callable[[], object]
# Is called on the engine's thread once per step, with the updates of all requests that have this same callable.
Deliver = Callable[[list[Update]], None]

_POLL_SECONDS = 0.0005  # While every sequence waits for its grammar.
_IDLE_SECONDS = 0.02  # A shorter gap is only a client between two calls.


class Engine:
    """Every public method may be called from any thread. All state below them belongs to the engine's thread.

    Those that return a future can take as long as running requests do. Cancelling it drops what has not yet happened.
    """

    def __init__(self, config: EngineConfig, backend_factory: BackendFactory = tuned_backend) -> None:
        self.config = config
        self.device = choose_device(config.device)
        self.origin = find_origin(config)
        self.failure: Exception | None = None
        self._backend_factory = backend_factory
        self._group = ALONE
        self._process = os.getpid()
        self._inbox: SimpleQueue[Action] = SimpleQueue()
        self._inbox_lock = threading.Lock()  # Nothing may enter the inbox once the thread has emptied it for good.
        self._stopped = False
        self._paused = False  # New requests are held back.
        self._frozen = False  # Running requests stand still as well.
        self._consumers: dict[Request, Deliver] = {}
        self._held_back: dict[Request, None] = {}
        self._when_quiet: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._in_flight: deque[tuple[Ledger, Callable[[], StepResult]]] = deque()
        self._step_began: float | None = None
        self._scheduler: Scheduler
        self._adapters: ServedAdapters
        self._sleep: Sleep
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

    def stats(self) -> EngineStats:
        return self._stats

    def check_awake(self) -> None:
        """Unless requests are held back anyway, raise the error that a new one would get."""
        if not self._paused and (refusal := self.sleep_state.refusal):
            raise refusal

    def stalled_for(self) -> float:
        """Seconds spent in the current step; 0 between steps."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def check_usable(self) -> None:
        if os.getpid() != self._process:
            raise EngineError(
                "A forked process cannot use its parent's engine. Use threads, or the spawn start method."
            )
        if self._stopped:
            raise self._stop_error()

    def submit(self, request: Request, deliver: Deliver) -> None:
        def receive() -> None:
            self._consumers[request], self._held_back[request] = deliver, None

        self._post(receive)

    def abort(self, request: Request) -> None:
        with suppress(EngineError):
            self._post(partial(self._abort, request))

    def pause(self, mode: Literal["abort", "wait", "keep"] = "abort") -> Future[WeightsId]:
        """Hold new requests back. The others are aborted, waited for, or kept where they stand."""

        def begin() -> None:
            self._admit()
            self._paused, self._frozen = True, mode == "keep"
            for request in list(self._scheduler.requests) if mode == "abort" else ():
                self._abort(request)

        return self._call(begin, lambda: self.weights, when_quiet=True)

    def resume(self) -> Future[WeightsId]:
        def end() -> None:
            self._paused = self._frozen = False

        return self._call(end, lambda: self.weights)

    def reset_prefix_cache(self) -> Future[WeightsId]:
        return self._call(lambda: self._scheduler.reset_cache(), lambda: self.weights)

    def update_weights(
        self, source: WeightSource, *, version: int | None = None, subset: bool = False, copy: bool = True
    ) -> Future[WeightChange]:
        """Read the weights now, and replace all or none. Unless paused with "keep", submitted requests finish first."""
        with self._while_usable():
            served = self._served
        staged = served.stage(source, subset=subset, copy=copy)

        def replace() -> WeightChange:
            if subset and self._sleep.state.weights_lost:
                raise InvalidRequestError("sleep at level 2 has discarded the weights, so all are needed", "subset")
            self._sleep.end(["weights"])
            change = self._served.replace(*staged, version)
            self.weights = change.weights
            self._sleep.note_update()
            self._adapters.change_base(change.weights)
            if not subset:  # These weights are now the model, with nothing on top.
                self._adapters.unload(DEFAULT_ADAPTER)
            self._scheduler.change_weights(change.weights)
            return change

        return self._call(self._admit, replace, when_quiet=True)

    def load_adapter(self, name: str, source: AdapterSource, *, version: int | None = None) -> Future[WeightsId]:
        """Read the adapter now, and load it between two steps. Running requests keep the one that they began with."""
        with self._while_usable():
            adapters = self._adapters
        staged = adapters.stage(source, "the adapter")

        def load() -> WeightsId:
            self._sleep.end(["weights"])
            return self._adapters.load(name, staged, version)

        return self._call(self._admit, load)

    def unload_adapter(self, name: str) -> Future[WeightsId]:
        def unload() -> WeightsId:
            if name not in self._adapters.by_name:
                raise UnknownModelError(f"no adapter is named {name!r:.200}", "lora_name")
            self._adapters.unload(name)
            return self.weights

        return self._call(self._admit, unload)

    def sleep(self, level: Literal[1, 2] = 1, mode: Literal["abort", "wait"] = "wait") -> Future[WeightsId]:
        """Give the memory of the cache and the weights back. Level 2 keeps no copy of the weights or the adapters."""

        def begin() -> None:
            self._admit()
            for request in list(self._scheduler.requests) if mode == "abort" else ():
                self._abort(request)

        def fall_asleep() -> WeightsId:
            self._scheduler.change_weights(self.weights)  # Requests that a pause has kept are computed again.
            if level == 2:
                for request in [request for request, active in self._scheduler.requests.items() if active.adapter]:
                    self._abort(request)
                for name in self._adapters.by_name:
                    self._adapters.unload(name)
                self._adapters.free_all_but(())
            self._sleep.begin(keep_weights=level == 1)
            return self.weights

        return self._call(begin, fall_asleep, when_quiet=True)

    def wake_up(self, tags: Collection[Tag] = TAGS) -> Future[WeightsId]:
        def wake() -> WeightsId:
            self._sleep.end(tags)
            return self.weights

        return self._call(lambda: None, wake)

    def close(self) -> None:
        """Fail what is unfinished, and stop the thread."""
        with suppress(EngineError):
            self._post(partial(setattr, self, "_stopped", True))
        if threading.current_thread() is not self._thread and os.getpid() == self._process:
            self._thread.join()

    def _abandon_start(self) -> None:
        """Ctrl-C reaches only the main thread. Pass it on, or the load would go on and keep its memory for good."""
        with self._inbox_lock:
            if self._loading:
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))
        self.close()

    @contextmanager
    def _while_usable(self) -> Iterator[None]:
        self.check_usable()  # In a forked process, the lock may be held for good.
        with self._inbox_lock:
            self.check_usable()
            yield

    def _post(self, action: Action) -> None:
        with self._while_usable():
            self._inbox.put(action)

    def _call(self, first: Action, then: Callable[[], T], *, when_quiet: bool = False) -> Future[T]:
        """Run both between two steps. With `when_quiet`, `then` waits until no request is making progress."""
        done: Future[T] = Future()

        def begin() -> None:
            if not self._stopped:
                first()
            if when_quiet or self._stopped:
                self._when_quiet.append((then, done))
            else:
                self._answer(then, done)

        self._post(begin)
        return done

    def _answer(self, action: Callable[[], T], done: Future[T]) -> None:
        if done.set_running_or_notify_cancel():
            try:
                result = action()
            except (InvalidRequestError, UnavailableError) as error:  # These leave the engine sound.
                self._publish()
                done.set_exception(error)
                return
            except Exception:
                done.set_exception(EngineError("The engine has failed."))
                raise
            self._publish()
            done.set_result(result)

    def _main(self, ready: Future[None]) -> None:
        with torch.inference_mode():
            try:
                try:
                    self._load()
                finally:
                    with self._inbox_lock:
                        self._loading = False
            except BaseException as error:
                self._group.close()
                ready.set_exception(StartupError(str(error)) if isinstance(error, EngineError) else error)
                return
            ready.set_result(None)
            try:
                while not self._stopped:
                    self._turn()
            except Exception as error:
                trace = None if isinstance(error, LogitdError) else error
                logger.critical("The engine has stopped: %s", error, exc_info=trace)
                self.failure = error
            finally:
                self._shut_down()

    def _load(self) -> None:
        settings, folder = self.origin.settings.model_copy(update={"device": str(self.device)}), self.origin.folder
        if self.config.tensor_parallel_size > 1:
            self._group = Leader(settings, folder, self._backend_factory, self._lose_group)
        started = start(settings, folder, self._backend_factory, self._group)
        self._runner, self._served, capacity, speculation, self._drafter = started
        self.weights, self.weight_count = self._served.id, self._runner.model.spec.weight_count * self._group.size
        self.shape = self._runner.model.shape
        self.vocab_size, self.max_model_len = capacity.vocab_size, capacity.max_model_len
        self._scheduler = Scheduler(
            capacity,
            self.weights,
            prefix_caching=self.config.enable_prefix_caching,
            speculation=speculation,
            defer_masks=self._runner.backend.overlap,
        )
        self._sleep = Sleep(self._runner, self._drafter.runner if self._drafter else None)
        self._adapters = ServedAdapters(self._runner, self.weights, settings.model)
        for name, source in self.origin.adapters.items():
            try:
                self._adapters.load(name, self._adapters.stage(source, f"The adapter in {source}"))
            except (InvalidRequestError, UnavailableError) as error:
                raise StartupError(str(error)) from error
        self._publish()

    def _lose_group(self, error: Exception) -> None:
        """On any thread. The engine's own may be stuck for good, and the server must still learn of it."""
        self.failure = error
        self._inbox.put(lambda: None)

    def _turn(self) -> None:
        quiet = not self._in_flight and (self._stands_still or not self._scheduler.requests)
        if self._when_quiet and (quiet or self._when_quiet[0][1].cancelled()):
            self._answer(*self._when_quiet.popleft())
        elif quiet:
            self._next_action()()
        while not (self._inbox.empty() or self._stopped):
            self._inbox.get()()
        self._group.check()
        self._admit()
        self._step_began = time.monotonic()
        stepped = self._step()
        self._step_began = None
        self._publish()
        if self._adapters.retired:
            self._adapters.free_all_but({active.adapter for active in self._scheduler.requests.values()})
        if not (stepped or self._stands_still) and self._scheduler.requests:
            with suppress(Empty):
                self._inbox.get(timeout=_POLL_SECONDS)()

    def _next_action(self) -> Action:
        """Wait for one. Idle time goes to the page faults that later requests would wait for."""
        if self._runner.backend.lazy_memory:
            with suppress(Empty):
                return self._inbox.get(timeout=_IDLE_SECONDS)
            used = self._stats.held_slots + self._stats.cached_slots
            while self._inbox.empty() and self._runner.populate_ahead(used):
                pass
        return self._inbox.get()

    def _admit(self) -> None:
        if not (self._paused or self._when_quiet):
            for request in self._held_back:
                adapter = self._adapters.by_name.get(request.adapter) if request.adapter else None
                self._scheduler.add(request, adapter)
                if refusal := self._sleep.state.refusal:
                    self._scheduler.end(request, "error", refusal)
                elif not adapter and request.adapter not in (None, DEFAULT_ADAPTER):
                    gone = UnknownModelError(f"the adapter {request.adapter!r} was unloaded before this request began")
                    self._scheduler.end(request, "error", gone)
            self._held_back.clear()

    @property
    def _stands_still(self) -> bool:
        return self._frozen or any(self._sleep.state)

    def _abort(self, request: Request) -> None:
        if request in self._held_back:
            del self._held_back[request]
            self._scheduler.add(request)
        self._scheduler.end(request, "abort")

    def _step(self) -> bool:
        """Return whether there was anything to launch or to read."""
        scheduler, in_flight = self._scheduler, self._in_flight
        scheduled = scheduler.schedule() if scheduler.requests and not self._stands_still else None
        if not (scheduled or in_flight):
            return False
        # With overlap, the newest step stays unread until the next one has been launched.
        unread = 1 if scheduled and self._runner.backend.overlap and not scheduler.needs_results else 0
        try:
            if scheduled:
                if self._drafter:
                    self._drafter.follow(scheduled.step)
                in_flight.append((scheduled.ledger, self._launch(*scheduled)))
            while len(in_flight) > unread:
                result = in_flight[0][1]()
                scheduler.commit(in_flight.popleft()[0], result)
        except Exception as error:
            self._group.check()
            trace = None if isinstance(error, LogitdError) else error
            logger.error("A step failed (%s); its requests are tried again one at a time.", error, exc_info=trace)
            failed = [ledger for ledger, _ in in_flight] + ([scheduled.ledger] if scheduled else [])
            in_flight.clear()
            exercise(self._runner, 1)  # If even this fails, the device is broken and the engine stops.
            scheduler.recover(failed, error)
        return True

    def _launch(self, step: Step, ledger: Ledger) -> Callable[[], StepResult]:
        if ledger.unmasked:  # Grammars make their masks while the device runs the model.
            self._runner.launch(dataclasses.replace(step, head=[]))
            self._scheduler.make_masks(ledger)
            step = Step(NO_PLACES, NO_PLACES, 0, [], step.chunk_tokens[:0], step.head)
        return self._runner.launch(step)

    def _publish(self) -> None:
        """Refresh the statistics, then wake each consumer once."""
        stats = self._scheduler.stats(sum(len(request.sequences) for request in self._held_back))
        if repeated := self._runner.repeated_rows:
            stats = dataclasses.replace(stats, forward_rows=stats.forward_rows + repeated)
        self._stats, self.adapters, self.sleep_state = stats, self._adapters.by_name, self._sleep.state
        self._deliver(self._scheduler.take_updates())

    def _deliver(self, updates: list[Update]) -> None:
        batches: defaultdict[Deliver, list[Update]] = defaultdict(list)
        for update in updates:
            batches[self._consumers[update.request]].append(update)
        for update in updates:
            if update.finish_reason and update.request not in self._scheduler.requests:
                self._consumers.pop(update.request, None)
        for deliver, batch in batches.items():
            try:
                deliver(batch)
            except Exception:
                logger.exception("A consumer refused its results, so its requests are aborted.")
                for request in {update.request for update in batch}:
                    self.abort(request)

    def _shut_down(self) -> None:
        with self._inbox_lock:
            self._stopped = True
        while not self._inbox.empty():
            with suppress(Exception):
                self._inbox.get()()
        error = self._stop_error()
        # The scheduler's books may be what failed, so they are only read.
        self._deliver([*self._scheduler.take_updates(), *self._scheduler.last_updates(self._held_back, error)])
        for _, done in self._when_quiet:
            if done.set_running_or_notify_cancel():
                done.set_exception(error)
        # Free the device's memory, though the caller may keep this object.
        self._in_flight.clear()
        self._when_quiet.clear()
        self._scheduler.stop_guessing()
        del self._runner, self._served, self._drafter, self._adapters, self._sleep
        self._group.close()

    def _stop_error(self) -> EngineError:
        return EngineError(f"The engine has failed: {self.failure}" if self.failure else "The engine is closed.")
