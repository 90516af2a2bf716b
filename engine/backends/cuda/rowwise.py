"""Norms, and products value by value. A program sees part of one row."""

import triton
import triton.language as tl
from torch import Tensor

from logitd.engine.backends.layers import Norm
from logitd.engine.sizes import ceildiv

COLUMNS = 1024  # For one program, where the columns are independent.


@triton.jit
def write(target: tl.tensor, values: tl.tensor, real: tl.tensor, ACCUMULATE: tl.constexpr) -> None:
    if ACCUMULATE:
        values += tl.load(target, mask=real)
    tl.store(target, values, mask=real)


@triton.jit
def inverse_rms(squares: tl.tensor, width: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares / width + eps) + 0.0 * squares  # NaN if they overflow, and not a plausible 0.


@triton.jit
def _norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    eps: tl.float32,
    x_stride: tl.int32,
    out_stride: tl.int32,
    WIDTH: tl.constexpr,
    OWN_WEIGHTS: tl.constexpr,
    CENTERED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real, column = within < WIDTH, tl.program_id(1) * WIDTH + within
    own = column if OWN_WEIGHTS else within
    values = tl.load(x + row * x_stride + column, mask=real, other=0.0)
    if CENTERED:
        values = tl.where(real, values - tl.sum(values) / WIDTH, 0.0)
    values = values * inverse_rms(tl.sum(values * values), WIDTH, eps) * tl.load(weight + own, mask=real)
    if bias is not None:
        values += tl.load(bias + own, mask=real)
    write(out + row * out_stride + column, values, real, ACCUMULATE)


def norm(x: Tensor, layer: Norm, out: Tensor, accumulate: bool) -> None:
    block = triton.next_power_of_2(layer.width)
    _norm[(x.shape[0], x.shape[1] // layer.width)](
        x,
        layer.weight,
        layer.bias,
        out,
        layer.eps,
        x.stride(0),
        out.stride(0),
        WIDTH=layer.width,
        OWN_WEIGHTS=len(layer.weight) > layer.width,
        CENTERED=layer.centered,
        ACCUMULATE=accumulate,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["by_stride"])
def _multiply(
    x: tl.tensor,
    by: tl.tensor | None,
    out: tl.tensor,
    number: tl.float32,
    width: tl.int32,
    x_stride: tl.int32,
    by_stride: tl.int32,
    out_stride: tl.int32,
    BY_COLUMN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = column < width
    values = tl.load(x + row * x_stride + column, mask=real).to(tl.float32)
    if by is None:
        values *= number
    elif BY_COLUMN:
        values *= tl.load(by + row * by_stride + column, mask=real)
    else:
        values *= tl.load(by + row * by_stride)
    write(out + row * out_stride + column, values, real, ACCUMULATE)


def multiply(x: Tensor, by: Tensor | float, out: Tensor, accumulate: bool) -> None:
    rows, width = x.shape
    factors, number = (by, 1.0) if isinstance(by, Tensor) else (None, float(by))
    _multiply[(rows, ceildiv(width, COLUMNS))](
        x,
        factors,
        out,
        number,
        width,
        x.stride(0),
        factors.stride(0) if factors is not None and len(factors) > 1 else 0,
        out.stride(0),
        BY_COLUMN=factors is not None and factors.shape[1] > 1,
        ACCUMULATE=accumulate,
        BLOCK=COLUMNS,
        enable_fp_fusion=False,
    )
