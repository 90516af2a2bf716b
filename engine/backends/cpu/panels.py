"""The layout of a weight matrix, and the kernels that fill it and read a row back.

A panel holds PANEL output columns, or in a gated layer half as many gates and then their ups. In float32 it is
[depth, PANEL]. In whole numbers it is [depth / 2, PANEL] words, and then a unit for each column.

In an int8 panel, a word holds the four codes of two steps. Before each group's codes stand its PANEL multipliers,
which turn them into the 16-bit numbers that the product reads.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from logitd.engine.backends.cpu.dots import emit_expanded, emit_multipliers
from logitd.engine.backends.cpu.integers import RANGE, RUN, dot_size, holds_integers, store_integers
from logitd.engine.backends.cpu.lowering import I32, LANES, emit_store, inlined, primitive
from logitd.engine.backends.cpu.tiles import GROUP_STEPS, PANEL
from logitd.engine.backends.cpu.vectors import Pointer, largest, maximum, retype, splat
from logitd.engine.backends.quantization import GROUP
from logitd.engine.sizes import ceildiv, round_up

# Of the depth. Each block of an input row has its own unit, so that one large value costs only its block's precision.
_LONGEST_BLOCK = 576
ROWS_PER_FILL = 16


class Geometry(NamedTuple):
    """A step is one row of a panel: one float of depth, or one word."""

    steps: int
    block_steps: int
    panel_size: int  # In the panel's own elements.


def geometry(depth: int, *, integers: bool, codes: bool) -> Geometry:
    if not integers:
        return Geometry(depth, depth, depth * PANEL)
    unit = GROUP if codes else RUN
    steps = round_up(depth, unit) // 2
    block_steps = round_up(ceildiv(depth, ceildiv(depth, _LONGEST_BLOCK)), unit) // 2
    return Geometry(steps, block_steps, (steps + steps // GROUP_STEPS + 2 if codes else steps + 1) * PANEL)


@primitive(types.boolean)
def holds_codes(builder: Any, pointer: Any) -> Any:
    return cgutils.true_bit if pointer[1].dtype == types.int16 else cgutils.false_bit


@inlined
def step_offset(panel: Pointer, step: int) -> int:
    """Where a step starts. In an int8 panel, that of a group starts with its multipliers."""
    return (step + step // GROUP_STEPS if holds_codes(panel) else step) * PANEL


@inlined
def step_of(panel: Pointer, step: int) -> Pointer:
    return panel + step_offset(panel, step)


@inlined
def column_units(panel: Pointer, steps: int) -> Pointer:
    return retype(step_of(panel, steps), np.float32)


@primitive(types.void)
def _expand_two_steps(builder: Any, codes: Any, multipliers: Any, target: Any) -> None:
    for step, words in enumerate(emit_expanded(builder, codes[0], emit_multipliers(builder, multipliers[0]))):
        emit_store(builder, builder.gep(target[0], [I32(step * PANEL)]), words)


@inlined
def expand(codes: Pointer, steps: int, words: Pointer) -> None:
    """Write whole groups of an int8 panel as words."""
    for first in range(0, steps, GROUP_STEPS):
        group = retype(step_of(codes, first), np.int16)
        for column in range(0, PANEL, LANES):
            for step in range(0, GROUP_STEPS, 2):
                source, target = group + ((1 + step) * PANEL + 2 * column), words + ((first + step) * PANEL + column)
                _expand_two_steps(source, group + column, retype(target, np.int32))


@inlined
def _code_of(panel: Pointer, column: int, index: int) -> Pointer:
    """Where an int8 panel holds a column's code at this depth."""
    step, half = index // RUN * LANES + index % LANES, index // LANES % 2
    two_steps = retype(step_of(panel, step - step % 2) + PANEL, np.int8)
    return two_steps + (4 * column + 2 * half + 1 - step % 2)


@inlined
def _multiplier_of(panel: Pointer, column: int, index: int) -> Pointer:
    return retype(step_of(panel, index // GROUP * GROUP_STEPS), np.int16) + column


@inlined
def _place(row: int, width: int, gated: int) -> tuple[int, int]:
    """The panel and the column of one of the checkpoint's rows."""
    columns = PANEL // 2 if gated else PANEL
    return row % width // columns, row // width * columns + row % width % columns


def fill(
    task: int,
    scratch: Pointer,
    source: Pointer,
    codes: Pointer,
    scales: Pointer,
    weight: Pointer,
    first_row: int,
    rows: int,
    depth: int,
    width: int,
    gated: int,
    steps: int,
    block_steps: int,
    panel_size: int,
) -> None:
    """`source` is float32 [rows, depth]. For an int8 panel it is what `codes` and `scales` stand for."""
    for row in range(task * ROWS_PER_FILL, min(rows, (task + 1) * ROWS_PER_FILL)):
        panel, column = _place(first_row + row, width, gated)
        values, target = source + row * depth, weight + panel * panel_size
        if holds_integers(weight):
            size = splat(1e-30)
            for start in range(0, depth, 2 * block_steps):
                size = maximum(size, dot_size(values + start, min(2 * block_steps, depth - start)))
            column_units(target, steps)[column] = unit = largest(size * (1.0 / RANGE))
            if holds_codes(weight):
                for index in range(0, 2 * steps, GROUP):
                    _multiplier_of(target, column, index)[0] = int(
                        128.0 * scales[(row * 2 * steps + index) // GROUP] / unit + 0.5
                    )
                for index in range(2 * steps):
                    _code_of(target, column, index)[0] = codes[row * 2 * steps + index]
                continue
            store_integers(scratch, values, depth, size)
            values = scratch
        for step in range(steps):
            retype(target, np.int32)[step * PANEL + column] = retype(values, np.int32)[step]


def embed(
    row: int, _: Pointer, weight: Pointer, token_ids: Pointer, out: Pointer, depth: int, steps: int, panel_size: int
) -> None:
    panel, column = weight + token_ids[row] // PANEL * panel_size, token_ids[row] % PANEL
    for index in range(depth):
        step, half = index // RUN * LANES + index % LANES, index // LANES % 2
        if holds_codes(weight):
            number = _code_of(panel, column, index)[0] * _multiplier_of(panel, column, index)[0] + 64 >> 7
            out[row * depth + index] = number * column_units(panel, steps)[column]
        elif holds_integers(weight):
            number = retype(panel + (step * PANEL + column), np.int16)[half]
            out[row * depth + index] = number * column_units(panel, steps)[column]
        else:
            out[row * depth + index] = retype(panel, np.float32)[index * PANEL + column]
