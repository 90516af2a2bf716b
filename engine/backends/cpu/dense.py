"""The matrix product, the rounding of its input, and the norm that feeds it."""

import math

import numpy as np

from logitd.engine.backends.cpu.integers import RUN, as_operand, dot_size, holds_integers, store_integers
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.panels import column_units, expand, holds_codes, step_of
from logitd.engine.backends.cpu.tiles import PANEL, TILE_ROWS, multiply_weights
from logitd.engine.backends.cpu.vectors import (
    LOG2_E,
    Pointer,
    Vector,
    exp2,
    fma,
    load,
    load_part,
    minimum,
    retype,
    splat,
    store,
    store_part,
    total,
)

ROWS_PER_TASK = 8  # Of the kernels that work row by row.


def round_inputs(
    task: int, _: Pointer, x: Pointer, words: Pointer, rows: int, depth: int, steps: int, block_steps: int, stride: int
) -> None:
    """Each row of `words` gets `steps` words, and then the unit of each block."""
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        target = words + row * stride
        store(retype(target + (steps - RUN // 2), np.float32), 0.0)  # An int8 panel's padding can be a whole run.
        for block, step in enumerate(range(0, steps, block_steps)):
            values, count = x + (row * depth + 2 * step), min(2 * block_steps, depth - 2 * step)
            unit = store_integers(target + step, values, count, dot_size(values, count))
            store_part(retype(target + (steps + block), np.float32), unit, 1)


@inlined
def linear_scratch(block_rows: int, block_steps: int) -> tuple[int, int]:
    """The sums come first. Return where an expanded block of weights starts, and the end."""
    return block_rows * PANEL, (block_rows + block_steps) * PANEL


def linear(
    task: int,
    sums: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: int,
    stride: int,
    steps: int,
    block_steps: int,
    width: int,
    panels: int,
    panel_size: int,
    block_rows: int,
    biased: int,
    gated: int,
    accumulate: int,
) -> None:
    """A task is one block of rows times one panel. `x` is float32, or what `round_inputs` wrote."""
    panel, first = task % panels, task // panels * block_rows
    count = min(block_rows, rows - first)
    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    matrix = weight + panel * panel_size
    for block, step in enumerate(range(0, steps, block_steps)):
        length, weights = min(block_steps, steps - step), step_of(matrix, step)
        # The next panel is fetched while this one is used, so that memory and arithmetic overlap.
        ahead, size = retype(weights + panel_size, np.int32), length * PANEL // (2 if holds_codes(weight) else 1)
        # Several tiles share one expansion of the codes.
        expanded = as_operand(sums + linear_scratch(block_rows, block_steps)[0], weight)
        if holds_codes(weight) and tiles > 2:
            expand(weights, length, expanded)
        for tile in range(tiles):
            start, end = count * tile // tiles, count * (tile + 1) // tiles
            inputs, share = x + (first + start) * stride, ahead + size * tile // tiles
            units, part = retype(inputs + (steps + block), np.float32), sums + start * PANEL
            if holds_codes(weight) and tiles > 2:
                multiply_weights(
                    end - start, inputs + step, stride, expanded, length, part, units, step, share, 2 * tiles
                )
            else:
                multiply_weights(end - start, inputs + step, stride, weights, length, part, units, step, share, tiles)

    columns = PANEL // 2 if gated else PANEL
    units, offsets = column_units(matrix, steps), bias + panel * columns
    for row in range(count):
        for column in range(0, min(columns, width - panel * columns), LANES):
            place, left = sums + (row * PANEL + column), width - panel * columns - column
            value = _output(weight, place, units + column, offsets + column, left if biased else 0)
            if gated:
                up = _output(
                    weight,
                    place + columns,
                    units + (columns + column),
                    offsets + (width + column),
                    left if biased else 0,
                )
                value = value / (1.0 + exp2(minimum(value * -LOG2_E, 126.0))) * up
            target = out + ((first + row) * width + panel * columns + column)
            store_part(target, value + load_part(target, left) if accumulate else value, left)


@inlined
def _output(weight: Pointer, sums: Pointer, units: Pointer, bias: Pointer, biases: int) -> Vector:
    value = load(sums) * load(units) if holds_integers(weight) else load(sums)
    return value + load_part(bias, biases) if biases else value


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


def rms_norm(
    task: int, _: Pointer, x: Pointer, weight: Pointer, out: Pointer, rows: int, width: int, eps: float
) -> None:
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        normalize(x + row * width, weight, out + row * width, width, eps)
