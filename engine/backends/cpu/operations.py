"""Compiles kernels, and binds them to their arguments.

A kernel is `kernel(task, scratch, *arguments)`, where tensors arrive as pointers and `scratch` is the worker's
own float32 memory. An operation is a kernel, its arguments and a number of independent tasks.
"""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types

from logitd.compiled import Compiler
from logitd.engine.backends.cpu.lowering import I64, primitive

ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.uint8: types.uint8,
    torch.int8: types.int8,
    torch.float8_e4m3fn: types.Integer("float8", 8, signed=False),
    torch.float4_e2m1fn_x2: types.Integer("float4", 8, signed=False),
    torch.int16: types.int16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
# An operation's fields are int64: the kernel's address, the task count, the floats' bits, then the other arguments.
_FLOATS, _INTEGERS = 3, 22
TASKS, FIELDS = 1, 2 + _FLOATS + _INTEGERS
RIDES = -1  # As a task count: each task of the operation before goes straight on to the same task of this one.
compiler = Compiler(Path(__file__).parent)


class Operation(NamedTuple):
    fields: list[int]
    scratch: int  # float32s per worker.


def operation(kernel: Callable[..., None], tasks: int, scratch: int, /, **arguments: Any) -> Operation:
    """Arguments go by the kernel's names. Tensors must be contiguous, and it is specialised on their types."""
    parameters = _parameters(kernel)
    if parameters.keys() != arguments.keys():
        raise TypeError(f"{kernel.__name__} lacks or does not take {sorted(parameters.keys() ^ arguments.keys())}")
    kinds: list[object] = []
    reals, integers = [0.0] * _FLOATS, []
    for name, kind in parameters.items():
        argument = arguments[name]
        if kind is float:
            reals[kinds.count(float)] = argument
        elif kind is int:
            integers.append(argument)
        else:
            assert argument.is_contiguous(), name
            kind = argument.dtype
            integers.append(argument.data_ptr())
        kinds.append(kind)
    assert len(integers) <= _INTEGERS
    address = _compile(kernel, *kinds).address
    bits = np.array(reals, np.float64).view(np.int64).tolist()
    return Operation([address, tasks, *bits, *integers, *[0] * (_INTEGERS - len(integers))], scratch)


@cache
def _parameters(kernel: Callable[..., None]) -> dict[str, object]:
    """Each one's annotation, after the task and the scratch memory."""
    return {name: entry.annotation for name, entry in list(inspect.signature(kernel).parameters.items())[2:]}


@cache
def _compile(kernel: Callable[..., None], *kinds: Any) -> Any:
    scalars = {int: types.int64, float: types.float64}
    arguments = [scalars.get(kind) or types.CPointer(ELEMENTS[kind]) for kind in kinds]
    signature = types.void(types.int64, types.CPointer(types.float32), *arguments)
    return compiler.cfunc(signature, error_model="numpy", _nrt=False)(kernel)


@primitive(types.void)
def invoke(builder: Any, operation: Any, task: Any, scratch: Any) -> None:
    """In the C conventions of x86-64 and Arm, floats travel apart from integers and surplus arguments do no harm."""
    fields = [builder.load(builder.gep(operation[0], [I64(index)])) for index in range(FIELDS)]
    reals = [builder.bitcast(field, ir.DoubleType()) for field in fields[2 : 2 + _FLOATS]]
    arguments = [task[0], scratch[0], *fields[2 + _FLOATS :], *reals]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(fields[0], kind.as_pointer()), arguments)
