"""The matrix product, and the rounding of its input."""

from logitd.engine.backends.cpu.activations import activate
from logitd.engine.backends.cpu.integers import holds_integers
from logitd.engine.backends.cpu.lowering import LANES, inlined
from logitd.engine.backends.cpu.panels import column_units
from logitd.engine.backends.cpu.products import multiply_panel, round_row
from logitd.engine.backends.cpu.tiles import PANEL
from logitd.engine.backends.cpu.vectors import (
    Pointer,
    Vector,
    load,
    load_part,
    prefetch,
    prefetch_to_write,
    splat,
    store_part,
)

ROWS_PER_TASK = 4  # Of the kernels that work row by row.
_FEW_ROWS = 32  # Up to here, a task is so short that waiting for the other cores' cache lines shows.


def round_inputs(
    task: int,
    _: Pointer,
    x: Pointer,
    words: Pointer,
    rows: int,
    depth: int,
    steps: int,
    block_steps: int,
    stride: int,
    limit: float,
) -> None:
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        round_row(x + row * depth, words + row * stride, depth, steps, block_steps, limit)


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
    workers: int,
    panel_size: int,
    block_rows: int,
    biased: int,
    bias_stride: int,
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
    matrix, columns = weight + panel * panel_size, PANEL // 2 if gated else PANEL
    units = column_units(matrix, steps)
    following = matrix + onward * panel_size
    for column in range(0, PANEL, LANES):
        prefetch(column_units(following, steps) + column)
    if count <= _FEW_ROWS:
        is_workers_first = (panel * workers + workers - 1) % panels < workers
        for index in range(0, count * stride if is_workers_first else 0, LANES):
            prefetch(x + (first * stride + index))
        for row in range(first, first + count):
            for column in range(0, columns, LANES):
                prefetch_to_write(out + ((order[row] if grouped else row) * width + panel * columns + column))
                for half in range(1 + gated if bias_stride else 0):  # What `low_rank` has just written.
                    prefetch(bias + (row * bias_stride + half * width + panel * columns + column))
    multiply_panel(sums, x + first * stride, count, stride, matrix, following, steps, block_steps)

    for row in range(first, first + count):
        offsets = bias + (row * bias_stride + panel * columns)
        for column in range(0, min(columns, width - panel * columns), LANES):
            place, left = sums + ((row - first) * PANEL + column), width - panel * columns - column
            biases = left if biased else 0
            value = _output(weight, place, units + column, offsets + column, biases) * scale
            up = splat(1.0)
            if gated:
                up = _output(weight, place + columns, units + (columns + column), offsets + (width + column), biases)
                up = up * scale
            if activation or gated:
                value = activate(activation, value, up, limit, slope)
            target = out + ((order[row] if grouped else row) * width + panel * columns + column)
            store_part(target, value + load_part(target, left) if accumulate else value, left)


@inlined
def _output(weight: Pointer, sums: Pointer, units: Pointer, bias: Pointer, biases: int) -> Vector:
    value = load(sums) * load(units) if holds_integers(weight) else load(sums)
    return value + load_part(bias, biases) if biases else value
