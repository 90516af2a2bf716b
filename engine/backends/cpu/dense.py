"""The matrix product, and the rounding of its input."""

import numpy as np

from logitd.engine.backends.cpu.activations import activate
from logitd.engine.backends.cpu.integers import RUN, as_operand, dot_size, holds_integers, store_integers
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.panels import column_units, expand, holds_codes, step_of, step_offset
from logitd.engine.backends.cpu.tiles import GROUP_STEPS, PANEL, TILE_ROWS, multiply_weights
from logitd.engine.backends.cpu.vectors import (
    Pointer,
    Vector,
    load,
    load_part,
    prefetch,
    retype,
    splat,
    store,
    store_part,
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
def linear_scratch(expanded_steps: int) -> tuple[int, int]:
    """A tile's sums come first. Return where an expanded panel starts, and the end."""
    return TILE_ROWS * PANEL, (TILE_ROWS + expanded_steps) * PANEL


def linear(
    task: int,
    sums: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    blocks: Pointer,
    order: Pointer,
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
    grouped: int,
    activation: int,
    scale: float,
    limit: float,
    slope: float,
) -> None:
    """A task is one block of rows times one panel. `x` is float32, or what `round_inputs` wrote.

    With a stack of matrices, `blocks` is what `list_blocks` wrote, and row i's result goes to row `order[i]`.
    """
    panel, first = task % panels, task // panels * block_rows
    count, onward = min(block_rows, rows - first), 1
    if grouped:
        entry = blocks + 3 * (task // panels)
        member, first, count = entry[0], entry[1], entry[2]
        if count == 0:
            return
        weight, bias = weight + member * panels * panel_size, bias + member * (1 + gated) * width
        if panel == panels - 1:
            onward += (entry[3] - member - 1) * panels
    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    matrix, columns = weight + panel * panel_size, PANEL // 2 if gated else PANEL
    units, offsets = column_units(matrix, steps), bias + panel * columns
    # The next panel is fetched while this one is used, so that memory and arithmetic overlap.
    following = matrix + onward * panel_size
    for column in range(0, PANEL, LANES):
        prefetch(column_units(following, steps) + column)
    expanded, shares_expansion = as_operand(sums + linear_scratch(steps)[0], weight), holds_codes(weight) and tiles > 2
    if shares_expansion:
        expand(matrix, steps, expanded)

    for tile in range(tiles):
        start, end = first + count * tile // tiles, first + count * (tile + 1) // tiles
        for block, step in enumerate(range(0, steps, block_steps)):
            length, inputs = min(block_steps, steps - step), x + (start * stride + step)
            block_units = retype(x + (start * stride + steps + block), np.float32)
            ahead = following + (panel_size * tile + step_offset(weight, step)) // tiles
            if shares_expansion:
                words = expanded + step * PANEL
                multiply_weights(end - start, inputs, stride, words, length, sums, block_units, step, ahead, 2 * tiles)
            else:
                weights = step_of(matrix, step)
                multiply_weights(end - start, inputs, stride, weights, length, sums, block_units, step, ahead, tiles)
            for rest in range(length * PANEL, length * PANEL + length // GROUP_STEPS * PANEL, 2 * LANES):
                if holds_codes(weight) and tiles == 1:  # The multipliers make a block a little longer.
                    prefetch(ahead + rest)
        for row in range(start, end):
            for column in range(0, min(columns, width - panel * columns), LANES):
                place, left = sums + ((row - start) * PANEL + column), width - panel * columns - column
                biases = left if biased else 0
                value = _output(weight, place, units + column, offsets + column, biases) * scale
                up = splat(1.0)
                if gated:
                    up = _output(
                        weight, place + columns, units + (columns + column), offsets + (width + column), biases
                    )
                    up = up * scale
                if activation or gated:
                    value = activate(activation, value, up, limit, slope)
                target = out + ((order[row] if grouped else row) * width + panel * columns + column)
                store_part(target, value + load_part(target, left) if accumulate else value, left)


@inlined
def _output(weight: Pointer, sums: Pointer, units: Pointer, bias: Pointer, biases: int) -> Vector:
    value = load(sums) * load(units) if holds_integers(weight) else load(sums)
    return value + load_part(bias, biases) if biases else value
