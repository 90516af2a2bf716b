"""RMS normalisation, one program per row."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    x_stride: tl.int32,
    out_stride: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    real = column < WIDTH
    values = tl.load(x + row * x_stride + column, mask=real, other=0.0)
    weights = tl.load(weight + column, mask=real)
    squares = tl.sum(values * values)
    scale = tl.rsqrt(squares / WIDTH + eps) + 0.0 * squares  # NaN if they overflow, and not a plausible 0.
    tl.store(out + row * out_stride + column, values * scale * weights, mask=real)


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(rows,)](x, weight, out, eps, x.stride(0), out.stride(0), width, block, num_warps=warps)
