"""The functions that end a matrix product. Where one would flatten an infinity, it gives NaN."""

from logitd.engine.backends.cpu.lowering import inlined
from logitd.engine.backends.cpu.vectors import LOG2_E, Vector, exp2, fma, maximum, minimum, splat, where

_NAMES = ("none", "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "clip", "softcap", "clipped_swiglu")
CODES = {name: code for code, name in enumerate(_NAMES)}
_, _SILU, _GELU, _GELU_TANH, _RELU, _SIGMOID, _CLIP, _SOFTCAP, _CLIPPED_SWIGLU = CODES.values()


@inlined
def times_sigmoid(value: Vector, x: Vector) -> Vector:
    return value / (1.0 + exp2(minimum(x * -LOG2_E, 126.0)))


@inlined
def _clip(x: Vector, limit: float) -> Vector:
    return fma(x, 0.0, maximum(-limit, minimum(limit, x)))


@inlined
def _normal_below(x: Vector) -> Vector:
    """The normal distribution function, within 1e-7: formula 7.1.26 of Abramowitz and Stegun."""
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.3275911 * 0.5**0.5, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = 0.5 * series * t * exp2(x * x * (-0.5 * LOG2_E))
    return where(x > 0.0, 1.0 - tail, tail)


@inlined
def activate(code: int, x: Vector, up: Vector, limit: float, slope: float) -> Vector:
    if code == _SILU:
        x = times_sigmoid(x, x)
    elif code == _GELU:
        x = x * _normal_below(x)
    elif code == _GELU_TANH:
        x = times_sigmoid(x, x * fma(x * x, 0.044715 * 1.5957691216057308, 1.5957691216057308))  # sqrt(8 / pi)
    elif code == _RELU:
        x = fma(x, 0.0, maximum(0.0, x))
    elif code == _SIGMOID:
        x = fma(x, 0.0, times_sigmoid(splat(1.0), x))
    elif code == _CLIP:
        x = _clip(x, limit)
    elif code == _SOFTCAP:
        growth = exp2(minimum(100.0, x * (2.0 * LOG2_E / limit)))
        x = fma(x, 0.0, (growth - 1.0) / (growth + 1.0) * limit)
    elif code == _CLIPPED_SWIGLU:
        x, up = fma(x, 0.0, minimum(limit, x)), _clip(up, limit) + 1.0
        x = times_sigmoid(x, x * slope)
    return x * up
