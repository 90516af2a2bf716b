"""Compiles kernels, and binds them to their arguments.

A kernel is `kernel(task, scratch, *arguments)`, where tensors arrive as pointers and `scratch` is the worker's
own float32 memory. An operation is a kernel, its arguments and a number of independent tasks.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types

from logitd.compiled import Compiler
from logitd.engine.backends.cpu.lowering import BFLOAT16, FLOAT16, I64, primitive

_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
}
# An operation's fields are int64: the kernel's address, the task count, the floats' bits, then the other arguments.
_FLOATS, _INTEGERS = 3, 18
TASKS, FIELDS = 1, 2 + _FLOATS + _INTEGERS
compiler = Compiler(Path(__file__).parent)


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
