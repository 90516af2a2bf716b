"""The CUDA back end: on a card where there is one, and otherwise under Triton's interpreter."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

ON_CARD = torch.cuda.is_available()
DEVICE = "cuda" if ON_CARD else "cpu"
# The interpreter cannot multiply bfloat16.
DTYPES = ["float32", "float16", *(["bfloat16"] if ON_CARD else [])]
# NumPy warns of the infinities that kernels compute in lanes whose results they then discard.
INTERPRETER_WARNINGS = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning:triton", "ignore::RuntimeWarning:tests.support.cuda"
)


def interpreted(backend):
    return hasattr(backend, "card") and backend.card.interpreted


def cuda_backend(device, dtype):
    pytest.importorskip("triton")
    from logitd.engine.backends.cuda.backend import CudaBackend

    if not ON_CARD:
        _adapt_interpreter()
    return CudaBackend(device, dtype)


@cache
def _adapt_interpreter():
    from triton.runtime import interpreter

    def dot(_, a, b, total, *__):
        """Add 16 products at a time, as tensor cores do. NumPy's float32 order depends on a row's place."""
        data = total.data
        for start in range(0, len(b.data), 16):
            part = slice(start, start + 16)
            data = (a.data[:, part].astype(np.float64) @ b.data[part].astype(np.float64) + data).astype(np.float32)
        return interpreter.TensorHandle(data, total.dtype.scalar)

    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        """Triton 3.6 takes int() of a one-element array for a loop bound, which NumPy 2.4 refuses."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter.InterpreterBuilder.create_dot = dot
    interpreter._patch_lang_tensor = patch_tensor
    # Overflow checks cost a quarter of the time, and only a debug build reads their results.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
