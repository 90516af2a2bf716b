"""Norms, and products value by value."""

import math

from logitd.engine.backends.cpu.dense import ROWS_PER_TASK
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.vectors import Pointer, fma, load_part, splat, store_part, total


@inlined
def normalize(x: Pointer, weight: Pointer, out: Pointer, width: int, eps: float) -> None:
    sums = splat(0.0)
    for index in range(0, width, LANES):
        value = load_part(x + index, width - index)
        sums = fma(value, value, sums)
    squares = float(total(sums))
    # If the squares overflow, the last term gives NaN where the scale would be a plausible 0.
    scale = splat(1.0 / math.sqrt(squares / width + eps) + 0.0 * squares)
    for index in range(0, width, LANES):
        left = width - index
        store_part(out + index, load_part(x + index, left) * scale * load_part(weight + index, left), left)


@inlined
def _center(x: Pointer, out: Pointer, width: int) -> None:
    sums = splat(0.0)
    for index in range(0, width, LANES):
        sums = sums + load_part(x + index, width - index)
    mean = splat(total(sums) / width)
    for index in range(0, width, LANES):
        store_part(out + index, load_part(x + index, width - index) - mean, width - index)


def norm(
    task: int,
    scratch: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: int,
    width: int,
    run: int,
    weights: int,
    x_stride: int,
    out_stride: int,
    biased: int,
    centered: int,
    accumulate: int,
    eps: float,
) -> None:
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        for first in range(0, width, run):
            source, target, own = x + (row * x_stride + first), out + (row * out_stride + first), first % weights
            if centered:
                _center(source, scratch, run)
                source = scratch
            normalize(source, weight + own, scratch if biased or accumulate else target, run, eps)
            for index in range(0, run if biased or accumulate else 0, LANES):
                left = run - index
                value = load_part(scratch + index, left)
                if biased:
                    value = value + load_part(bias + (own + index), left)
                store_part(target + index, value + load_part(target + index, left) if accumulate else value, left)


def multiply(
    task: int,
    _: Pointer,
    x: Pointer,
    by: Pointer,
    out: Pointer,
    rows: int,
    width: int,
    by_width: int,
    x_stride: int,
    by_stride: int,
    out_stride: int,
    accumulate: int,
    number: float,
) -> None:
    """Where `by` has no columns, the factor is `number`."""
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        factor = splat(by[row * by_stride]) if by_width else splat(number)
        for index in range(0, width, LANES):
            left, target = width - index, out + (row * out_stride + index)
            if by_width > 1:
                factor = load_part(by + (row * by_stride + index), left)
            value = load_part(x + (row * x_stride + index), left) * factor
            store_part(target, value + load_part(target, left) if accumulate else value, left)
