"""The functions that end a matrix product. Where one would flatten an infinity, it gives NaN."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The exponential form cancels near zero, where most capped scores lie; the series is exact there."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def times_sigmoid(value: tl.tensor, x: tl.tensor) -> tl.tensor:
    return value / (1 + tl.exp(-x))


@triton.jit
def _clip(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -limit), limit) + 0.0 * x


@triton.jit
def activate(x: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x = times_sigmoid(x, x)
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = times_sigmoid(x, 1.5957691216057308 * (x + 0.044715 * x * x * x))  # sqrt(8 / pi)
    elif KIND == "relu":
        x = tl.maximum(x, 0.0) + 0.0 * x
    elif KIND == "sigmoid":
        x = times_sigmoid(1.0, x) + 0.0 * x
    elif KIND == "clip":
        x = _clip(x, LIMIT)
    elif KIND == "softcap":
        x = tanh(x * (1 / LIMIT)) * LIMIT + 0.0 * x
    elif KIND == "clipped_swiglu":
        x, up = tl.minimum(x, LIMIT) + 0.0 * x, _clip(up, LIMIT) + 1
        x = times_sigmoid(x, x * SLOPE)
    return x * up
