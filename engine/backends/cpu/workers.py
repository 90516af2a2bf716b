"""Runs a list of operations on all cores, in one call that holds no GIL.

The cores are shared with the event loop, and often with clients. An OpenMP pool waits for every thread at both
ends of a region, which costs a whole time slice when one has lost its core. Here a thread waits only for tasks
that another has begun, and a helper that comes late finds nothing left to do.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from logitd.engine.backends.cpu.lowering import I64, IS_X86, call, inlined, primitive, shared
from logitd.engine.backends.cpu.operations import FIELDS, RIDES, TASKS, Operation, compiler, invoke
from logitd.engine.backends.cpu.vectors import Pointer, prefetch, prefetch_to_write
from logitd.engine.sizes import round_up

_LINE = 8  # int64s in a cache line: each counter has its own.
# What the threads share: a run's number (negative ends the helpers) and address, and counts of helpers.
_NUMBER, _RUN, _WORKING, _ASLEEP = 0, 1, _LINE, 2 * _LINE
# A run starts with these, and goes on with [operations, workers + 1] counters: tasks taken by owner, and tasks done.
_TABLE, _OPERATIONS, _WORKERS, _SCRATCH, _SCRATCH_BYTES = range(5)
# A waiting thread spins, then offers its core, and then leaves it, so that the system moves the straggler there.
_SPINS, _OFFERS = 300, 1500


class Workers:
    """One thread at a time may run programs."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._scratch = np.empty((count, 0), np.float32)
        self._state = np.zeros(3 * _LINE, np.int64)
        self._runs: list[object] = []  # Those that a late helper may still look at.
        alarm, self._bell = os.pipe()
        helpers = [
            threading.Thread(target=_help, args=(self._state, worker, alarm), name="logitd-kernels", daemon=True)
            for worker in range(1, count)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _dismiss, helpers, self._state, self._runs, alarm, self._bell)

    def program(self, operations: list[Operation]) -> Callable[[], None]:
        """The caller keeps the operations' tensors alive for as long as it runs the program."""
        table = np.array([operation.fields for operation in operations], np.int64)
        if (floats := max(operation.scratch for operation in operations)) > self._scratch.shape[1]:
            self._scratch = torch.zeros(self._count, round_up(floats, 1024), dtype=torch.float32).numpy()
        workers = self._count if any(operation.fields[TASKS] > 1 for operation in operations) else 1

        def run() -> None:
            counters = np.zeros((1 + len(table) * (workers + 1)) * _LINE, np.int64)
            if workers > 1:
                if not self._state[_WORKING]:
                    del self._runs[:-1]
                self._runs.append((table, counters))
            _lead(self._state, counters, table, workers, self._scratch, self._bell)

        return run


def _dismiss(helpers: list[threading.Thread], state: NDArray[np.int64], runs: object, alarm: int, bell: int) -> None:
    state[_NUMBER] = -1
    os.write(bell, bytes(len(helpers)))
    for helper in helpers:
        helper.join()
    os.close(alarm)
    os.close(bell)


@primitive(types.CPointer(types.int64))
def _at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address[0], I64.as_pointer())


@primitive(types.int64)
def _fetch_add(builder: Any, pointer: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", pointer[0], amount[0], "seq_cst")


@primitive(types.int64)
def _exchange(builder: Any, pointer: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", pointer[0], value[0], "seq_cst")


@primitive(types.int64)
def _peek(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer[0], "seq_cst", 8)


@primitive(types.void)
def _spin(builder: Any) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


_offer_core = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.int32))
_read, _write = (
    types.ExternalFunction(name, types.intp(types.int32, types.intp, types.intp)) for name in ("read", "write")
)


@inlined
def _wait_a_little(attempt: int) -> None:
    if attempt < _SPINS:
        _spin()
    elif attempt < _SPINS + _OFFERS:
        _offer_core()
    else:
        _sleep(50)


@shared
def _work(run: Pointer, worker: int) -> None:
    """For each operation, take tasks from this worker's own share of them, and then from the others'."""
    workers, scratch = run[_WORKERS], run[_SCRATCH] + worker * run[_SCRATCH_BYTES]
    for index in range(run[_OPERATIONS]):
        operation, counters = _at(run[_TABLE]) + index * FIELDS, run + (1 + index * (workers + 1)) * _LINE
        tasks, finished = operation[TASKS], 0
        prefetch_to_write(counters + (workers + 1 + worker) * _LINE)  # These are for the next operation.
        for field in range(FIELDS, 2 * FIELDS + _LINE, _LINE):
            prefetch(operation + field)
        if tasks == RIDES:
            continue
        has_rider = index + 1 < run[_OPERATIONS] and operation[FIELDS + TASKS] == RIDES
        for turn in range(workers):
            owner = (worker + turn) % workers
            first, end, taken = tasks * owner // workers, tasks * (owner + 1) // workers, counters + owner * _LINE
            while first + _peek(taken) < end:
                task = first + _fetch_add(taken, 1)
                if task < end:
                    invoke(operation, task, scratch)
                    if has_rider:
                        invoke(operation + FIELDS, task, scratch)
                    finished += 1
        done, attempt = counters + workers * _LINE, 0
        _fetch_add(done, finished)
        while _peek(done) < tasks:
            _wait_a_little(attempt)
            attempt += 1


@compiler.njit(
    types.void(
        types.int64[::1], types.int64[::1], types.int64[:, ::1], types.int64, types.float32[:, ::1], types.int64
    ),
    nogil=True,
    error_model="numpy",
)
def _lead(
    shared_state: NDArray[np.int64],
    run: NDArray[np.int64],
    table: NDArray[np.int64],
    workers: int,
    scratch: NDArray[np.float32],
    bell: int,
) -> None:
    run[_TABLE], run[_OPERATIONS], run[_WORKERS] = table.ctypes.data, len(table), workers
    run[_SCRATCH], run[_SCRATCH_BYTES] = scratch.ctypes.data, scratch.strides[0]
    if workers > 1:
        state = _at(shared_state.ctypes.data)
        _exchange(state + _RUN, run.ctypes.data)
        _fetch_add(state + _NUMBER, 1)
        sleepers = _exchange(state + _ASLEEP, 0)
        if sleepers:
            _write(bell, run.ctypes.data, sleepers)  # Any bytes will do.
    _work(_at(run.ctypes.data), 0)


@compiler.njit(types.void(types.int64[::1], types.int64, types.int64), nogil=True, error_model="numpy")
def _help(shared_state: NDArray[np.int64], worker: int, alarm: int) -> None:
    state, byte = _at(shared_state.ctypes.data), np.empty(1, np.uint8)
    seen = attempt = 0
    while _peek(state + _NUMBER) >= 0:
        if _peek(state + _NUMBER) > seen:
            seen, attempt = _peek(state + _NUMBER), 0
            _fetch_add(state + _WORKING, 1)
            _work(_at(_peek(state + _RUN)), worker)
            _fetch_add(state + _WORKING, -1)
        elif attempt < _SPINS + _OFFERS:
            _wait_a_little(attempt)
            attempt += 1
        else:
            _fetch_add(state + _ASLEEP, 1)
            _read(alarm, byte.ctypes.data, 1)
