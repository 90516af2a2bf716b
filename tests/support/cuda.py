"""The CUDA back end: on a card where there is one, and otherwise under Triton's interpreter."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

ON_CARD = torch.cuda.is_available()
DEVICE = "cuda" if ON_CARD else "cpu"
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
    """Make it behave more like a card."""
    import triton.language as tl
    from triton.runtime import interpreter

    load, cast = interpreter.InterpreterBuilder.create_masked_load, interpreter.InterpreterBuilder.cast_impl

    def widened(handle):
        """The interpreter holds bfloat16 as its bits."""
        is_bits = handle.dtype.scalar == tl.bfloat16
        return ((handle.data.astype(np.uint32) << 16).view(np.float32) if is_bits else handle.data).astype(np.float64)

    def rounding_cast(builder, source, target):
        """The interpreter would cut a bfloat16 short."""
        if target.scalar != tl.bfloat16:
            return cast(builder, source, target)
        bits = torch.tensor(widened(source)).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)

    def dot(_, a, b, total, *__):
        """Add 16 products at a time, as tensor cores do. NumPy's float32 order depends on a row's place."""
        a, b, data = widened(a), widened(b), total.data
        for start in range(0, len(b), 16):
            data = (a[:, start : start + 16] @ b[start : start + 16] + data).astype(np.float32)
        return interpreter.TensorHandle(data, total.dtype.scalar)

    def masked_load(builder, pointers, mask, other, *rest, **options):
        """Without `other`, a card leaves the masked lanes undefined, where the interpreter would give zeros."""
        if other is None and mask.data.size > 1 and not mask.data.all():  # A single `other=0` arrives as None too.
            dtype = interpreter._get_np_dtype(pointers.get_element_ty())
            garbage = np.nan if dtype.kind == "f" else np.iinfo(dtype).max
            other = interpreter.TensorHandle(np.full(pointers.data.shape, garbage, dtype), pointers.get_element_ty())
        return load(builder, pointers, mask, other, *rest, **options)

    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        """Triton 3.6 takes int() of a one-element array for a loop bound, which NumPy 2.4 refuses."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpreterBuilder.cast_impl = rounding_cast
    interpreter.InterpreterBuilder.create_masked_load = masked_load
    interpreter._patch_lang_tensor = patch_tensor
    # Overflow checks cost a quarter of the time, and only a debug build reads their results.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
