"""Compiles kernels, and runs a list of them on all cores in one call that holds no GIL.

A kernel is `kernel(task, scratch, *arguments)`, where tensors arrive as pointers and `scratch` is the worker's
own float32 memory. An operation is a kernel, its arguments and a number of independent tasks.
"""

import threading
from collections.abc import Callable
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from logitd.engine.backends.cpu.vectors import BFLOAT16, FLOAT16, I32, I64, IS_X86, call, primitive

_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.int32: types.int32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
}
# An operation is one row of int64: the kernel's address, the task count, the floats' bits, then the rest.
_FLOATS, _INTEGERS = 3, 18
_LINE = 8  # int64s in a cache line: each counter has its own.
_SPINS_BEFORE_YIELD = 1000
# numba's disk cache notices a change to a kernel's own file, but not to these, which kernels include.
_SHARED = ("vectors.py", "tiles.py", "ranking.py", "dense.py")
_SOURCE_DIGEST = blake2b(b"".join(Path(__file__).with_name(name).read_bytes() for name in _SHARED), digest_size=4)
# numba's fallback thread pool, used where OpenMP is missing, does not survive two callers at once.
_POOL_LOCK = threading.Lock()


class Operation(NamedTuple):
    fields: list[int]
    scratch: int  # float32s per worker.


def operation(kernel: Callable[..., None], tasks: int, scratch: int, *arguments: Any) -> Operation:
    """Arguments are contiguous tensors, floats and integers. The kernel is specialised on their types."""
    kinds: list[object] = []
    reals, integers = [0.0] * _FLOATS, []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            assert argument.is_contiguous()
            kinds.append(argument.dtype)
            integers.append(argument.data_ptr())
        elif isinstance(argument, float):
            reals[kinds.count(float)] = argument
            kinds.append(float)
        else:
            kinds.append(int)
            integers.append(argument)
    assert len(integers) <= _INTEGERS
    address = _compile(kernel, *kinds).address
    bits = np.array(reals).view(np.int64).tolist()
    return Operation([address, tasks, *bits, *integers, *[0] * (_INTEGERS - len(integers))], scratch)


@cache
def _compile(kernel: Callable[..., None], *kinds: Any) -> Any:
    scalars = {int: types.int64, float: types.float64}
    arguments = [scalars.get(kind) or types.CPointer(_ELEMENTS[kind]) for kind in kinds]
    kernel.__qualname__ = f"{kernel.__name__}_{_SOURCE_DIGEST.hexdigest()}"
    signature = types.void(types.int64, types.CPointer(types.float32), *arguments)
    return numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(kernel)


class Workers:
    def __init__(self) -> None:
        self.count = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        self._scratch = np.empty((self.count, 0), np.float32)

    def program(self, operations: list[Operation]) -> Callable[[], None]:
        """The caller keeps the operations' tensors alive for as long as it runs the program."""
        table = np.array([operation.fields for operation in operations], np.int64)
        if (floats := max(operation.scratch for operation in operations)) > self._scratch.shape[1]:
            self._scratch = torch.zeros(self.count, -(-floats // 1024) * 1024, dtype=torch.float32).numpy()
        workers = min(self.count, int(table[:, 1].max()))

        def run() -> None:
            counters = np.zeros((len(table), workers + 1, _LINE), np.int64)
            if workers <= 1:
                _work(table, counters, self._scratch, 0)
            else:
                with _POOL_LOCK:
                    numba.set_num_threads(self.count)  # The size of torch's pool, which is the same pool.
                    _work_together(table, counters, self._scratch)

        return run


def _address(builder: Any, array: Any) -> Any:
    return builder.inttoptr(array[0], I64.as_pointer())


@primitive(types.int64)
def _fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", _address(builder, address), amount[0], "acq_rel")


@primitive(types.int64)
def _peek(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_address(builder, address), "acquire", 8)


@primitive(types.void)
def _relax(builder: Any, long_wait: Any) -> None:
    """After a long wait, the thread that we wait for may need this very core."""
    with builder.if_then(long_wait[0]):
        call(builder, "sched_yield", I32)
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def _invoke(builder: Any, row: Any, task: Any, scratch: Any) -> None:
    """In the C conventions of x86-64 and Arm, floats travel apart from integers and surplus arguments do no harm."""
    fields = [builder.load(builder.gep(_address(builder, row), [I64(i)])) for i in range(2 + _FLOATS + _INTEGERS)]
    reals = [builder.bitcast(field, ir.DoubleType()) for field in fields[2 : 2 + _FLOATS]]
    arguments = [task[0], scratch[0], *fields[2 + _FLOATS :], *reals]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(fields[0], kind.as_pointer()), arguments)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _work(table: NDArray[np.int64], counters: NDArray[np.int64], scratch: NDArray[np.float32], worker: int) -> None:
    """Take tasks from this worker's own run of them, then from the others'.

    Workers wait for tasks to end, never for each other to arrive, so one that has lost its core to the
    event loop holds nobody up between tasks.
    """
    workers = counters.shape[1] - 1
    for index in range(len(table)):
        tasks, finished = table[index, 1], 0
        for turn in range(workers):
            owner = (worker + turn) % workers
            first, end = tasks * owner // workers, tasks * (owner + 1) // workers
            taken = counters[index, owner].ctypes.data
            while first + _peek(taken) < end:
                task = first + _fetch_add(taken, 1)
                if task < end:
                    _invoke(table[index].ctypes.data, task, scratch[worker].ctypes.data)
                    finished += 1
        done, spins = counters[index, workers].ctypes.data, 0
        _fetch_add(done, finished)
        while _peek(done) < tasks:
            spins += 1
            _relax(spins > _SPINS_BEFORE_YIELD)


@numba.njit(nogil=True, cache=True, parallel=True)
def _work_together(table: NDArray[np.int64], counters: NDArray[np.int64], scratch: NDArray[np.float32]) -> None:
    for worker in numba.prange(counters.shape[1] - 1):
        _work(table, counters, scratch, np.int64(worker))
